"""Count the bytes that the fused loss moves for each logit on a GPU, outside its three matmuls. Needs no GPU.

    python -m benchmarks.loss_bytes

The loss runs, forward and backward, on tensors without memory. Every eager operation is charged for its arguments
and results. The compiled kernel is charged for each load and store in the Triton source that inductor writes for an
H100. These are counts, not timings: a second read of a row may well come from the cache.
"""

import argparse
import re
import sys
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache
from types import SimpleNamespace
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch._dynamo.device_interface import CudaInterface
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx
from torch._inductor.graph import GraphLowering
from torch._inductor.runtime.hints import DeviceProperties
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from composer_ext.train.models.loss import fused_cross_entropy, plain_cross_entropy
from composer_ext.train.models.loss_kernel import LogitShape, softmax_pass, summed_losses

MOST_BYTES = 10
# Tokens of a microbatch, width, vocabulary, and what is done to the logits.
CASES = {
    "MPT-3B, 8 × 2048": (16384, 2560, 50368, LogitShape()),
    "Llama 3 8B, 1 × 8192": (8192, 4096, 128256, LogitShape()),
    "Gemma 2 9B, 1 × 8192": (8192, 3584, 256000, LogitShape(cap=30.0)),
}
ITEM_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "i64": 8, "i32": 4, "i1": 1, "u1": 1}
aten = torch.ops.aten
Function = Callable[..., Tensor]


class Generated(BaseException):
    """Carries inductor's source out before inductor tries to load it."""


def pretend_h100() -> ExitStack:
    """Inductor asks about the GPU only to choose among its kinds of kernel."""
    gpu = SimpleNamespace(
        name="NVIDIA H100", gcnArchName="", major=9, minor=0, multi_processor_count=132, warp_size=32,
        regs_per_multiprocessor=65536, max_threads_per_multi_processor=2048, total_memory=80 * 2**30,
    )  # fmt: skip
    properties = DeviceProperties("cuda", 0, 132, 90, 9, 65536, 2048, warp_size=32)

    def stop(graph: GraphLowering) -> None:
        raise Generated(graph.codegen()[0].value)

    stack = ExitStack()
    for patch in (
        mock.patch("torch.cuda.get_device_properties", lambda device=None: gpu),
        mock.patch("torch.cuda.get_device_capability", lambda device=None: (9, 0)),
        mock.patch("torch.cuda.current_device", lambda: 0),
        mock.patch("torch._inductor.scheduler.has_triton", lambda: True),
        mock.patch("torch.utils._triton.triton_hash_with_backend", lambda: "none"),
        mock.patch.object(Tensor, "copy_", lambda tensor, source: aten.copy_.default(tensor, source)),
        mock.patch.object(CudaInterface, "is_bf16_supported", lambda including_emulation=False: True),
        mock.patch.object(DeviceProperties, "create", lambda device: properties),
        mock.patch.object(GraphLowering, "compile_to_module", stop),
        # Constant folding would compute on the GPU.
        config.patch(force_disable_caches=True, compile_threads=1, joint_graph_constant_folding=False),
    ):
        stack.enter_context(patch)
    return stack


def triton_source(function: Function, rows: int, vocabulary: int, shape: LogitShape) -> str:
    def tensors(device: str) -> list[Tensor]:
        kinds = ((vocabulary, torch.bfloat16), (1, torch.long))
        return [torch.empty(rows, width, dtype=dtype, device=device) for width, dtype in kinds]

    # Without a driver, a tensor's methods refuse even a fake CUDA tensor, and the operations behind them do not.
    graph = make_fx(lambda logits, targets: (function(logits, targets, *shape, True),))(*tensors("meta"))
    for node in graph.graph.nodes:
        node.meta.clear()
        if "device" in node.kwargs:
            node.update_kwarg("device", torch.device("cuda", 0))
    graph.recompile()
    with pretend_h100():
        with FakeTensorMode():
            inputs = tensors("cuda:0")
        try:
            compile_fx(graph, inputs)
        except Generated as generated:
            return generated.args[0]
    raise AssertionError("Inductor generated nothing.")


@cache
def kernel_bytes(function: Function, rows: int, vocabulary: int, shape: LogitShape) -> float:
    """Bytes a logit in the kernels that inductor makes of `function`."""
    kernels = triton_source(function, rows, vocabulary, shape).split("@triton_heuristics.")[1:]
    assert kernels, "No kernel was found."
    moved = 0
    for kernel in kernels:
        types = dict(re.findall(r"'(\w+_ptr\d+)': '\*(\w+)'", kernel))
        sizes = dict(re.findall(r"^    (x|y|r\d_)numel = (\d+)$", kernel, re.MULTILINE))
        accesses = re.findall(r"tl\.(?:load|store)\((\w+) \+ \((.*?)\), ", kernel)
        assert len(accesses) == len(re.findall(r"tl\.(load|store|atomic)", kernel)), "An access was not understood."
        for pointer, index in accesses:
            # An index that runs along the row touches every value of the kernel. Any other touches one a row.
            along_row = int(sizes["r0_"]) if "r0_" in index else 1
            moved += ITEM_BYTES[types[pointer]] * int(sizes["x"]) * int(sizes.get("y", 1)) * along_row
    return moved / (rows * vocabulary)


class Traffic(TorchDispatchMode):
    def __init__(self, function: Function) -> None:
        super().__init__()
        self.function = function
        self.eager = 0
        self.kernel_calls: Counter = Counter()

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        kind = operation.overloadpacket
        if kind is torch.ops.composer_ext.chunk_loss:
            with self:  # The operation's own steps round the kernel.
                summed_losses(lambda logits, targets, *_: logits.new_empty(targets.shape).float(), *args)
            self.kernel_calls[*args[0].shape, LogitShape(*args[2:4])] += 1
        elif kind in (aten.gather, aten.nll_loss_forward):
            self.eager += 32 * len(args[0])  # One sector for each row.
        elif not (operation.is_view or kind in (aten.mm, aten.addmm, aten.addmm_, aten.new_empty)):
            read = args[1:] if kind is aten.copy_ else args[:1] if kind is aten.nll_loss_backward else args
            self.eager += sum(leaf.nbytes for leaf in tree_leaves((read, result)) if isinstance(leaf, Tensor))
        return result

    def compiled(self) -> float:
        calls = self.kernel_calls.items()
        return sum(count * call[0] * call[1] * kernel_bytes(self.function, *call) for call, count in calls)


def unfused(hidden: Tensor, weight: Tensor, bias: None, targets: Tensor, shape: LogitShape) -> Tensor:
    return plain_cross_entropy(shape.apply(hidden @ weight.T), targets)


def with_a_copy(logits: Tensor, targets: Tensor, scale: float, cap: float | None, to_gradient: bool) -> Tensor:
    """It reads logits elsewhere than it writes them, so inductor can't run it in place. The count must notice."""
    flipped = logits.flip(-1)
    normalisers = softmax_pass(flipped, targets, scale, cap, to_gradient)
    logits.copy_(flipped)
    return normalisers


def count(
    loss: Function, case: tuple[int, int, int, LogitShape], function: Function = softmax_pass
) -> tuple[float, float]:
    """Bytes a logit in the compiled kernel and outside it, with weights in bf16 as FSDP gathers them."""
    tokens, width, vocabulary, shape = case
    hidden, weight = (
        torch.empty(rows, width, dtype=torch.bfloat16, device="meta", requires_grad=True)
        for rows in (tokens, vocabulary)
    )
    targets = torch.empty(tokens, dtype=torch.long, device="meta")
    with Traffic(function) as traffic:
        torch.autograd.grad(loss(hidden, weight, None, targets, shape), (hidden, weight))
    return traffic.compiled() / (tokens * vocabulary), traffic.eager / (tokens * vocabulary)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", action="store_true", help="print the Triton source instead")
    if parser.parse_args().source:
        print(triton_source(softmax_pass, 4096, 50368, LogitShape()))
        return 0
    print(f"Bytes a logit, counted on torch {torch.__version__}\n")
    print("| Case | Kernel | Around it | Total | torch's loss, eager |\n|---|---|---|---|---|")
    totals = []
    for name, case in CASES.items():
        kernel, around = count(fused_cross_entropy, case)
        totals.append(kernel + around)
        print(f"| {name} | {kernel:.1f} | {around:.1f} | {totals[-1]:.1f} | {sum(count(unfused, case)):.1f} |")
    control = sum(count(fused_cross_entropy, next(iter(CASES.values())), with_a_copy))
    print(f"\nThe limit is {MOST_BYTES}. A kernel written to need a copy counts {control:.1f}.")
    return 0 if max(totals) <= MOST_BYTES < control else 1


if __name__ == "__main__":
    sys.exit(main())
