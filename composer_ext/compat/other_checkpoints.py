"""How to recognise torch's checkpoint wrappers, and transformers' checkpointing and KV caches."""

import sys
from typing import Any

from torch import Tensor, nn

# The base of torch's checkpoint and offload wrappers, in a private package.
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.utils._pytree import tree_leaves

__all__ = ["ActivationWrapper", "checkpoints_itself", "is_filled_for", "is_kv_cache", "stop_checkpointing_itself"]


def checkpoints_itself(module: nn.Module) -> bool:
    """transformers sets this flag on the model, and on each layer too in later releases."""
    return getattr(module, "gradient_checkpointing", None) is True


def stop_checkpointing_itself(module: nn.Module) -> None:
    vars(module)["gradient_checkpointing"] = False


def is_kv_cache(value: Any) -> bool:
    """transformers is optional and slow to import. Until it has been imported, no cache can exist."""
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(value, caches.Cache)


def is_filled_for(cache: Any, block: nn.Module) -> bool:
    """Whether the cache holds keys and values of this block from an earlier call."""
    index: Any = next((inner.layer_idx for inner in block.modules() if hasattr(inner, "layer_idx")), None)
    if index is None:
        return False
    # transformers 5 has an object for each layer. One for a recurrent state, or for shared keys, may have no length.
    for layer in vars(cache).get("layers", [])[index : index + 1]:
        if not hasattr(layer, "get_seq_length"):
            return any(isinstance(leaf, Tensor) and leaf.is_floating_point() for leaf in tree_leaves(vars(layer)))
    return cache.get_seq_length(index) > 0
