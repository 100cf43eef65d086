"""The machine that this process runs on."""

import resource
import sys

import psutil
import torch

from composer_ext.environment.gpus import GPU, find_gpu, match_gpu
from composer_ext.planner.hardware import CPU, Hardware, for_gpu

# What NCCL, cuDNN and lazily loaded kernels will allocate outside torch's allocator once training starts.
_OUTSIDE_TORCH = 2 * 2**30
# What CUDA's context and the first process group are assumed to hold by the time that a run plans.
_CONTEXT = 2**30


def hardware_here(cuda: bool, ranks: int) -> Hardware:
    """Rates only rank the plans, so an H100's serve for a GPU that the table lacks."""
    return for_gpu(match_gpu(torch.cuda.get_device_name()) or find_gpu("h100"), ranks) if cuda else CPU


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
