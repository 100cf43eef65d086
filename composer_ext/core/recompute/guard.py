"""Compare recomputes with their forwards, to catch the state that no snapshot reaches.

While the guard is armed, a sample of each output is kept from the forward, and so is one of each FP8 layer's input:
a recompute may end before it has an output. Verdicts stay on the device until `mismatches` is read.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar

import torch
from torch import Tensor

from composer_ext.core.dtensors import local
from composer_ext.errors import ComposerExtError

# A sample is one value in 1,024, within these limits, so that it adds nothing to speak of to the planned memory.
_ONE_IN, _FEWEST, _MOST = 1024, 32, 4096
# A prime, so that its multiples fall on every row and column alike.
_STRIDE = 2654435761
# Kernels that add in a varying order leave a few roundings of difference, and may send the odd token to another expert.
_ROUNDINGS, _LEAST_TOLERANCE, _TOLERATED_SHARE = 4, 1e-4, 0.02
# An FP8 layer whose input differs at all may round every value the other way.
_TOLERANCE_AFTER_FP8 = 0.25

_samples: ContextVar[list[Tensor] | None] = ContextVar("samples", default=None)


def witness(tensor: Tensor) -> None:
    """Have `tensor` compared, if this is a forward or a recompute that is guarded. Not for compiled code."""
    samples = _samples.get()
    if samples is not None and tensor.numel() and not tensor.is_complex():
        samples.append(_sample(local(tensor.detach())))


def _sample(tensor: Tensor) -> Tensor:
    if tensor.is_floating_point() and tensor.itemsize == 1:
        tensor = tensor.bfloat16()  # FP8 has no kernels for what follows.
    count = tensor.numel()
    indices = torch.arange(min(count, max(count // _ONE_IN, _FEWEST), _MOST), device=tensor.device) * _STRIDE % count
    # The extremes set an FP8 layer's scale, so a difference in them must be seen.
    return torch.cat([tensor.take(indices), tensor.amin().view(1), tensor.amax().view(1)])


class Guard:
    def __init__(self, names: Sequence[str], in_fp8: bool) -> None:
        """`names` are the blocks'."""
        self._names, self.in_fp8 = list(names), in_fp8
        self.armed = False
        # Counts the times that it has been armed, for what is done once each time.
        self.round = 0
        self._verdicts: dict[int, Tensor] = {}

    def arm(self, armed: bool = True) -> None:
        self.armed, self._verdicts = armed, {}
        self.round += armed

    def note(self, block: int, differs: Tensor) -> None:
        self._verdicts[block] = self._verdicts[block] | differs if block in self._verdicts else differs

    def mismatches(self, device: torch.device) -> Tensor:
        """For each block, 1 if a recompute has differed since the guard was armed. Ranks can take the maximum."""
        flags = torch.zeros(len(self._names), dtype=torch.int32, device=device)
        for block, differs in self._verdicts.items():
            flags[block] = differs
        return flags

    def require_none(self, mismatches: Tensor) -> None:
        if names := [name for name, differs in zip(self._names, mismatches.tolist(), strict=True) if differs]:
            others = f", as did those of {len(names) - 1} more blocks" if len(names) > 1 else ""
            raise ComposerExtError(
                f"The recompute of `{names[0]}` gave other values than its forward{others}. No update was made.",
                "The block depends on something that changed in between and that can't be put back, such as an "
                "iterator, a library's own random numbers, a weight that it overwrites, or a hook that was removed.",
                "Keep that state in an attribute or a buffer, or leave the block out of `checkpoint.targets`.",
                id="recompute-mismatch",
            )


class Comparison:
    """Of one call's forward with its recompute."""

    def __init__(self, guard: Guard, block: int) -> None:
        self._guard, self._block = guard, block
        self._expected: list[Tensor] = []
        self._layer_inputs = 0
        self._roundoff = 0.0

    @contextmanager
    def forward(self, outputs: list[Tensor]) -> Iterator[None]:
        """The caller fills `outputs` before the context closes."""
        with _collecting(self._expected):
            yield
            self._layer_inputs = len(self._expected)
            for output in outputs:
                witness(output)
        device = self._expected[0].device.type if self._expected else "cpu"
        if torch.is_autocast_enabled(device):
            self._roundoff = torch.finfo(torch.get_autocast_dtype(device)).eps

    @contextmanager
    def recompute(self, outputs: list[Tensor]) -> Iterator[None]:
        actual: list[Tensor] = []
        try:
            with _collecting(actual):
                yield
                for output in outputs:
                    witness(output)
        finally:
            if actual and self._expected:
                self._guard.note(self._block, self._differs(actual, ended_early=not outputs))
            self._expected = []  # A graph outlives its backward for as long as the loss is held.

    def _differs(self, actual: list[Tensor], ended_early: bool) -> Tensor:
        expected = self._expected[: len(actual)] if ended_early else self._expected
        differs = torch.zeros((), dtype=torch.bool, device=actual[0].device)
        if [(it.shape, it.dtype) for it in actual] != [(it.shape, it.dtype) for it in expected]:
            return ~differs
        # Compiled layers show no input, so there the first difference can't be seen before FP8 has enlarged it.
        enlarged = ~differs if self._guard.in_fp8 and not self._layer_inputs else differs
        for index, (one, other) in enumerate(zip(actual, expected, strict=True)):
            roundoff = max(self._roundoff, torch.finfo(one.dtype).eps if one.is_floating_point() else 0)
            one, other = (it.to(differs.device, torch.float32).nan_to_num(0, 0, 0) for it in (one, other))
            tolerance = torch.where(enlarged, _TOLERANCE_AFTER_FP8, max(_ROUNDINGS * roundoff, _LEAST_TOLERANCE))
            size = other.abs().maximum(other[:-2].square().mean().sqrt())
            differs = differs | (((one - other).abs() > tolerance * size).float().mean() > _TOLERATED_SHARE)
            if index < self._layer_inputs:
                enlarged = enlarged | (one != other).any()
        return differs


@contextmanager
def _collecting(samples: list[Tensor]) -> Iterator[None]:
    token = _samples.set(samples)
    try:
        yield
    finally:
        _samples.reset(token)
