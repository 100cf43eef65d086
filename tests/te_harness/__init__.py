"""Transformer Engine's real, unmodified Python package, running on a CPU.

Two things are replaced: its compiled extension, by the kernels in this package, and, inside TE's own modules only,
the name `torch`, by a stand-in that shows them an H100. This proves TE's control flow, scale bookkeeping, recompute
and state dicts. It does not prove cuBLAS's numerics, speed, NCCL or the layout of scales that cuBLAS reads.
"""

from collections import Counter

# How often each kernel has run. `fp8_gemm` counts the matmuls whose operands were FP8.
CALLS = Counter()
