"""The machine that this process runs on."""

import resource
import sys
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import psutil
import torch

from composer_ext.environment.gpus import GPU, find_gpu, match_gpu
from composer_ext.parallel.layout import RankLayout
from composer_ext.planner.hardware import CPU, Hardware, for_gpu

# What NCCL, cuDNN and lazily loaded kernels will allocate outside torch's allocator once training starts.
_OUTSIDE_TORCH = 2 * 2**30
# What CUDA's context and the first process group are assumed to hold by the time that a run plans.
_CONTEXT = 2**30
_GROUPS, _CGROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def hardware_here(cuda: bool, ranks: RankLayout, host_memory: int) -> Hardware:
    return for_gpu(gpu_here(), ranks, host_memory) if cuda else CPU


def gpu_here() -> GPU:
    """With its own memory, as some come in two sizes. Rates only rank plans, so an H100's serve for an unknown one."""
    device = torch.cuda.get_device_properties(torch.cuda.current_device())
    return replace(match_gpu(device.name) or find_gpu("h100"), memory_bytes=device.total_memory)


def host_memory(ranks_per_node: int) -> int:
    """One rank's share of this node's memory, or of the job's where a scheduler or a container sets a limit."""
    return min([psutil.virtual_memory().total, *_cgroup_limits()]) // ranks_per_node


def assumed_host_memory(gpu: GPU) -> int:
    """A rank's share on another machine. Training nodes commonly have at least twice their GPUs' memory."""
    return 2 * gpu.memory_bytes


def _cgroup_limits() -> Iterator[int]:
    """Of this process's control group and those around it, in either version of the interface."""
    for line in _GROUPS.read_text().splitlines() if _GROUPS.exists() else ():
        _, controllers, group = line.split(":", 2)
        if controllers in ("", "memory"):
            for folder in (Path(group), *Path(group).parents):
                file = _CGROUPS / controllers / folder.relative_to("/")
                with suppress(OSError, ValueError):  # The latter is for `max`.
                    yield int((file / ("memory.limit_in_bytes" if controllers else "memory.max")).read_text())


def available_memory(cuda: bool, ranks_per_node: int) -> int:
    """What `auto` stands for."""
    if cuda:
        available = torch.cuda.mem_get_info()[0] + torch.cuda.memory_reserved() - _OUTSIDE_TORCH
    else:
        available = psutil.virtual_memory().available // ranks_per_node
    return _rounded(available)


def available_on(gpu: GPU) -> int:
    """What `auto` would come to in a run that has this GPU to itself."""
    return _rounded(gpu.memory_bytes - _CONTEXT - _OUTSIDE_TORCH)


def _rounded(size: int) -> int:
    """Down to half a GiB, so that the same machine gives the same plan from run to run."""
    return max(size // 2**29, 1) * 2**29


def resident_bytes() -> int:
    return psutil.Process().memory_info().rss


def peak_resident_bytes() -> int:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
