"""From a chunk of logits to its losses and, in the same memory, its gradient.

The maths is plain torch. On a GPU, inductor makes one kernel of it, which keeps every fp32 value in registers.
It is a custom operation, so that a trace, be it the planner's or a whole-model compile, sees what that kernel
allocates: nothing of the logits' size.
"""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from composer_ext.compat.loss_compiler import CompilerError
from composer_ext.errors import warn

IGNORED = -100
# Without the compiler, each step of the maths makes an fp32 copy of its rows. So few are taken at a time.
_EAGER_SLICES, _FEWEST_EAGER_LOGITS = 64, 4096


class LogitShape(NamedTuple):
    """What a model does to its logits after the output layer: multiply by `scale`, then bound by `cap` with tanh."""

    scale: float = 1.0
    cap: float | None = None

    def apply(self, logits: Tensor) -> Tensor:
        logits = logits if self.scale == 1 else logits * self.scale
        return self.cap * torch.tanh(logits / self.cap) if self.cap else logits


def softmax_pass(logits: Tensor, targets: Tensor, scale: float, cap: float | None, to_gradient: bool) -> Tensor:
    """Each row's log of the sum of exponentials. If asked, the logits become the loss's gradient, less `scale`."""
    scores = LogitShape(scale, cap).apply(logits.to(torch.promote_types(logits.dtype, torch.float32)))
    # Inductor knows these three lines as a softmax, and finds the largest score and the sum in one read.
    largest = scores.amax(-1, keepdim=True)
    powers = (scores - largest).exp()
    total = powers.sum(-1, keepdim=True)
    if to_gradient:
        is_target = torch.arange(logits.shape[1], device=logits.device) == targets
        gradient = powers / total - is_target.to(total.dtype)
        if cap:
            gradient = gradient * (1 - (scores / cap).square())
        logits.copy_(gradient.where(targets != IGNORED, 0))
    return largest + total.log()


def eager_pass(logits: Tensor, targets: Tensor, scale: float, cap: float | None, to_gradient: bool) -> Tensor:
    rows = max(len(logits) // _EAGER_SLICES, _FEWEST_EAGER_LOGITS // logits.shape[1], 1)
    slices = zip(logits.split(rows), targets.split(rows), strict=True)
    return torch.cat([softmax_pass(*pair, scale, cap, to_gradient) for pair in slices])


class CompiledPass:
    """`softmax_pass` as one kernel, or with a warning as `eager_pass` where it does not compile."""

    def __init__(self) -> None:
        self._run: Callable[..., Tensor] | None = None

    def __call__(self, logits: Tensor, targets: Tensor, scale: float, cap: float | None, to_gradient: bool) -> Tensor:
        self._run = self._run or torch.compile(softmax_pass, fullgraph=True)
        try:
            return self._run(logits, targets, scale, cap, to_gradient)
        except CompilerError as error:
            cause = str(error).strip().partition("\n")[0]
            warn(
                f"The loss's kernel did not compile, so the loss runs in many small steps, which is slower. {cause} "
                "torch.compile needs Triton, a C compiler and Python's headers.",
                id="loss-not-compiled",
            )
        self._run = eager_pass
        return eager_pass(logits, targets, scale, cap, to_gradient)


def summed_losses(
    run_pass: Callable[..., Tensor], logits: Tensor, targets: Tensor, scale: float, cap: float | None, to_gradient: bool
) -> Tensor:
    targets = targets[:, None]
    counted = targets != IGNORED
    # Read before the kernel, which can work in place only if it reads each logit where it writes it. And read inside
    # the operation: compiling a whole model, torch 2.7 would move this after it, and so read the gradient.
    picked = logits.gather(1, targets.where(counted, 0))
    normalisers = run_pass(logits, targets, scale, cap, to_gradient)
    return (normalisers - LogitShape(scale, cap).apply(picked.to(normalisers.dtype))).where(counted, 0).sum()


@torch.library.custom_op("composer_ext::chunk_loss", mutates_args=("logits",))
def chunk_loss(logits: Tensor, targets: Tensor, scale: float, cap: float | None, to_gradient: bool) -> Tensor:
    """The summed loss of [rows, vocabulary] logits, which become their gradient if asked."""
    return summed_losses(eager_pass, logits, targets, scale, cap, to_gradient)


chunk_loss.register_kernel("cuda", partial(summed_losses, CompiledPass()))


@chunk_loss.register_fake
def _(logits: Tensor, targets: Tensor, scale: float, cap: float | None, to_gradient: bool) -> Tensor:
    return logits.new_empty((), dtype=torch.promote_types(logits.dtype, torch.float32))
