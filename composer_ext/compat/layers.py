"""The private names of torch by which one layer takes another's place."""

from torch import nn
from torch.distributed.fsdp._common_utils import FSDP_PREFIX
from torch.nn.modules.module import _EXTRA_STATE_KEY_SUFFIX


def carry_over(old: nn.Module, new: nn.Module) -> nn.Module:
    """Hooks, the training flag and marks such as llm-foundry's `_fused` belong to the layer, not to its class."""
    parameters, children = new._parameters, new._modules
    own = vars(new).keys() - vars(nn.Module()).keys()
    vars(new).update({key: value for key, value in vars(old).items() if key not in own})
    vars(new).update(_parameters=parameters, _modules=children)
    return new


def extra_state_key(module_name: str) -> str:
    """Where a state dict has this module's extra state. FSDP1's wrappers are in module names, and not in keys."""
    return f"{module_name}.{_EXTRA_STATE_KEY_SUFFIX}".replace(FSDP_PREFIX, "")
