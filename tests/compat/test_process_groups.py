"""Further groups of ranks wait as long as the job's own."""

from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

from composer_ext.compat.process_groups import timeout_of
from composer_ext.parallel.mesh import own_group


@pytest.mark.parametrize("level", [dist.DebugLevel.OFF, dist.DebugLevel.DETAIL], ids=str)
def test_a_new_group_has_the_jobs_timeout(monkeypatch, level):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    dist.set_debug_level(level)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1, timeout=timedelta(seconds=7))
    try:
        assert timeout_of(own_group(torch.tensor([[0]]), "cpu"), "cpu") == timedelta(seconds=7)
    finally:
        dist.destroy_process_group()
        dist.set_debug_level(dist.DebugLevel.OFF)
