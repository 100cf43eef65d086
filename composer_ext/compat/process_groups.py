"""A process group's timeout, which has no public name."""

from datetime import timedelta
from typing import Any

import torch


def job_timeout(device_type: str) -> timedelta:
    """The default group's. Further groups, and those of `init_device_mesh`, get torch's own unless they are told."""
    world: Any = torch.distributed.group.WORLD
    return timeout_of(world, device_type)


def timeout_of(group: Any, device_type: str) -> timedelta:
    backend = group._get_backend(torch.device(device_type))
    # TORCH_DISTRIBUTED_DEBUG=DETAIL wraps the backend.
    return getattr(backend, "wrapped_pg", backend).options._timeout
