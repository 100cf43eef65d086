"""The rates from which times are estimated. They rank plans; none of them was measured on a GPU."""

from dataclasses import dataclass

from composer_ext.environment.gpus import GPU
from composer_ext.parallel.layout import RankLayout

# Shares of the data sheet's figures that we assume real kernels reach.
_MATMUL_SHARE, _MEMORY_SHARE, _LINK_SHARE = 0.65, 0.8, 0.75
# GB/s each way. Cards without NVLink are on PCIe 4; between nodes we assume InfiniBand on every second GPU or more.
_LINKS = {"a100": 300, "h100": 450, "h100-pcie": 64, "h200": 450, "b200": 900}
_PCIE, _BETWEEN_NODES = 32, 200
# GB/s to and from pinned host memory, while the node's other GPUs copy too.
_TO_HOST = 20
# torch rounds each pinned allocation up to a power of two, so this may pin twice as much.
_HOST_SHARE = 0.4
GPUS_A_NODE = 8


@dataclass(frozen=True)
class Hardware:
    title: str
    cuda: bool
    flops: float
    fp8_flops: float
    memory_rate: float
    link_rate: float
    link_latency: float
    operation_overhead: float
    reserve: float
    """What the allocator and kernels' scratch space need on top of the tensors, as a share of them."""
    exchange_rate: float = 1e9
    """Between the ranks that split a sequence."""
    host_bytes: int = 0
    """The most that one rank may offload."""
    host_rate: float = _TO_HOST * 1e9

    def seconds(self, flops: int, moved_bytes: int, element_size: int) -> float:
        rate = self.fp8_flops if element_size == 1 else self.flops
        return self.operation_overhead + max(flops / rate, moved_bytes / self.memory_rate)

    def collective_seconds(self, size: int, ranks: int) -> float:
        """To gather or scatter `size` bytes, of which each rank has its own share already."""
        return self.link_latency + size * (1 - 1 / ranks) / self.link_rate if size and ranks > 1 else 0.0

    def exchange_seconds(self, size: int, ranks: int) -> float:
        """For an all-to-all of `size` bytes a rank."""
        return self.link_latency + size * (1 - 1 / ranks) / self.exchange_rate

    def with_reserve(self, peak: int) -> int:
        return peak + int(peak * self.reserve)

    def without_reserve(self, budget: int) -> int:
        peak = int(budget / (1 + self.reserve)) + 1
        while self.with_reserve(peak) > budget:
            peak -= 1
        return peak


CPU = Hardware("CPU", False, 1e11, 1e11, 1e10, 1e9, 1e-4, 1e-5, reserve=0.02)


def for_gpu(gpu: GPU, ranks: RankLayout, host_memory: int) -> Hardware:
    """`host_memory` is one rank's share of its node's."""

    def link_rate(group_size: int) -> float:
        link = _LINKS.get(gpu.name, _PCIE)
        return (link if group_size <= GPUS_A_NODE else min(link, _BETWEEN_NODES)) * 1e9 * _LINK_SHARE

    return Hardware(
        gpu.title,
        cuda=True,
        flops=gpu.bf16_tflops * 1e12 * _MATMUL_SHARE,
        fp8_flops=(gpu.fp8_tflops or gpu.bf16_tflops) * 1e12 * _MATMUL_SHARE,
        memory_rate=gpu.bandwidth_gbs * 1e9 * _MEMORY_SHARE,
        link_rate=link_rate(ranks.ranks_in_a_collective),
        link_latency=5e-5,
        operation_overhead=3e-6,
        reserve=0.1,
        exchange_rate=link_rate(ranks.context_parallel_size),
        host_bytes=int(host_memory * _HOST_SHARE),
    )
