"""torch's private names that an optimizer needs."""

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
