"""At start-up, compare each kind of fused block with the original, on the backend's real kernels with FP8 off."""

from collections.abc import Hashable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.core.fp8.backend import Backend
from composer_ext.core.fusion.match import REJECTED, block_kind
from composer_ext.core.fusion.replica import leaving_no_trace, replicate, reseed, sample_arguments
from composer_ext.core.fusion.route import Fusions
from composer_ext.core.fusion.spec import Match
from composer_ext.core.recompute.tensors import take_tensors
from composer_ext.errors import first_line

# TE multiplies fp32 matrices in TF32, which flips some of a ReLU's signs. The match has caught finer differences.
_TOLERANCE = 0.05


def reject_what_differs(
    blocks: Mapping[str, nn.Module], matches: Mapping[str, Match], backend: Backend, device: torch.device
) -> None:
    """Mark each block that must stay unfused, with the reason."""
    reasons: dict[Hashable, str] = {}
    for name, block in blocks.items():
        if name in matches and matches[name].fusions:
            if (kind := (block_kind(block, matches[name]), matches[name])) not in reasons:
                reasons[kind] = _difference(block, matches[name], backend, device)
            if reasons[kind]:
                vars(block)[REJECTED] = reasons[kind]


def _difference(block: nn.Module, match: Match, backend: Backend, device: torch.device) -> str:
    with leaving_no_trace(device):
        try:
            replica = replicate(block, device, matrices=True)
            arguments = sample_arguments(replica, device)
            expected = _results(replica, *arguments)
            fusions = Fusions({"": replica}, {"": match}, backend, in_fp8=False)
            actual = _results(replica, *arguments)
        except Exception as error:  # The user's block, or a kernel that refuses its shapes.
            return f"the fused block fails on a sample input ({first_line(error)})"
    for parameter in replica.parameters():  # The replica is in a reference cycle, and would wait for the collector.
        parameter.data = parameter.new_empty(0)
    if unfused := [group.unfused_because for group in fusions if group.unfused_because]:
        return unfused[0]
    # A gradient that is zero in theory, as that of the keys' bias, is only noise.
    floor = max(map(_size, expected.values())) / 1000
    for name in sorted(expected.keys() | actual.keys(), key=[*expected, *actual].index):
        if name not in expected or name not in actual:
            return f"only one of the fused block and the original has {name}"
        gap = _size(actual[name] - expected[name]) / max(_size(expected[name]), floor)
        if not gap <= _TOLERANCE:
            return f"the fused block differs from the original by {gap:.0%} in {name}"
    return ""


def _results(replica: nn.Module, hidden: Tensor, keywords: Mapping[str, Any]) -> dict[str, Tensor]:
    reseed(hidden.device)
    outputs = [tensor for tensor in take_tensors(replica(hidden.clone(), **keywords))[0] if tensor.requires_grad]
    torch.autograd.backward(outputs, [torch.randn(output.shape, device=output.device) for output in outputs])
    results = {f"output {index}": output.detach() for index, output in enumerate(outputs)}
    for name, tensor in [("its input", hidden), *replica.named_parameters()]:
        if (gradient := tensor.grad) is not None:
            # A random combination of the columns stands for a matrix, and takes no memory.
            mixture = torch.randn(gradient.shape[-1:], device=gradient.device) * gradient.shape[-1:].numel() ** -0.5
            results[f"the gradient of {name}"] = gradient @ mixture if gradient.dim() > 1 else gradient
            tensor.grad = None
    return results


def _size(tensor: Tensor) -> float:
    return float(tensor.float().square().mean().sqrt())
