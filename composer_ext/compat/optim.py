"""torch's private names that an optimizer needs."""

from collections.abc import Callable
from functools import partial

import torch

# FSDP1's wrapper may be outside the model, where no public test could see it. It marks the parameters that it flattens.
from torch.distributed.fsdp._common_utils import _is_fsdp_flattened

is_fsdp1_flattened = _is_fsdp_flattened

# torch's own optimizers use these, and they have no public names. On a GPU each covers many tensors with one kernel.
foreach_add_ = torch._foreach_add_
foreach_div = torch._foreach_div
foreach_lerp_ = torch._foreach_lerp_
foreach_mul_ = torch._foreach_mul_
foreach_sqrt_ = torch._foreach_sqrt_


def newton_schulz() -> Callable[[torch.Tensor], torch.Tensor]:
    """How torch's Muon orthogonalises a matrix. Its public step takes only whole 2-D parameters."""
    from torch.optim import _muon  # type: ignore[attr-defined]

    coefficients = (_muon.DEFAULT_A, _muon.DEFAULT_B, _muon.DEFAULT_C)
    iterate = _muon._zeropower_via_newtonschulz
    return partial(iterate, ns_coefficients=coefficients, ns_steps=_muon.DEFAULT_NS_STEPS, eps=_muon.EPS)
