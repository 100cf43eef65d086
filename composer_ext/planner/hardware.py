"""The rates from which times are estimated. They rank plans; none of them was measured on a GPU."""

from dataclasses import dataclass

from composer_ext.environment.gpus import GPU

# Shares of the data sheet's figures that we assume real kernels reach.
_MATMUL_SHARE, _MEMORY_SHARE, _LINK_SHARE = 0.65, 0.8, 0.75
# GB/s each way. Cards without NVLink are on PCIe 4; between nodes we assume InfiniBand on every second GPU or more.
_LINKS = {"a100": 300, "h100": 450, "h100-pcie": 64, "h200": 450, "b200": 900}
_PCIE, _BETWEEN_NODES = 32, 200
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

    def seconds(self, flops: int, moved_bytes: int, element_size: int) -> float:
        rate = self.fp8_flops if element_size == 1 else self.flops
        return self.operation_overhead + max(flops / rate, moved_bytes / self.memory_rate)

    def collective_seconds(self, size: int, ranks: int) -> float:
        """To gather or scatter `size` bytes, of which each rank has its own share already."""
        return self.link_latency + size * (1 - 1 / ranks) / self.link_rate if size and ranks > 1 else 0.0

    def with_reserve(self, peak: int) -> int:
        return peak + int(peak * self.reserve)

    def without_reserve(self, budget: int) -> int:
        peak = int(budget / (1 + self.reserve)) + 1
        while self.with_reserve(peak) > budget:
            peak -= 1
        return peak


CPU = Hardware("CPU", False, 1e11, 1e11, 1e10, 1e9, 1e-4, 1e-5, reserve=0.02)


def for_gpu(gpu: GPU, ranks: int) -> Hardware:
    link = _LINKS.get(gpu.name, _PCIE)
    return Hardware(
        gpu.title,
        cuda=True,
        flops=gpu.bf16_tflops * 1e12 * _MATMUL_SHARE,
        fp8_flops=(gpu.fp8_tflops or gpu.bf16_tflops) * 1e12 * _MATMUL_SHARE,
        memory_rate=gpu.bandwidth_gbs * 1e9 * _MEMORY_SHARE,
        link_rate=(link if ranks <= GPUS_A_NODE else min(link, _BETWEEN_NODES)) * 1e9 * _LINK_SHARE,
        link_latency=5e-5,
        operation_overhead=3e-6,
        reserve=0.1,
    )
