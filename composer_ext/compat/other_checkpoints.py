"""How to recognise torch's checkpoint wrappers, and transformers' checkpointing and KV caches."""

import sys
from collections.abc import Callable
from functools import lru_cache
from inspect import signature
from typing import Any

from torch import Tensor, nn

# The base of torch's checkpoint and offload wrappers, in a private package.
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import ActivationWrapper
from torch.utils._pytree import tree_leaves

__all__ = [
    "ActivationWrapper",
    "checkpoints_itself",
    "is_filled_for",
    "is_kv_cache",
    "is_split_by_stack",
    "returns_cache",
    "shares_cache",
    "stop_checkpointing_itself",
]

_CACHE_ARGUMENTS = {"past_key_value", "past_key_values", "cache"}


def checkpoints_itself(module: nn.Module) -> bool:
    """transformers sets this flag on the model, and on each layer too in later releases."""
    return getattr(module, "gradient_checkpointing", None) is True


def stop_checkpointing_itself(module: nn.Module) -> None:
    vars(module)["gradient_checkpointing"] = False


def is_kv_cache(value: Any) -> bool:
    """transformers is optional and slow to import. Until it has been imported, no cache can exist."""
    caches = sys.modules.get("transformers.cache_utils")
    return caches is not None and isinstance(value, caches.Cache)


def is_split_by_stack(cache: Any) -> bool:
    """An encoder-decoder's cache, in which no block reads another's entries."""
    return isinstance(cache, sys.modules["transformers.cache_utils"].EncoderDecoderCache)


def shares_cache(model: nn.Module) -> bool:
    """Whether a block reads what another has put into the cache, so that without one the result would change.

    Gemma 3n's last blocks do before transformers 5. So does DiffusionGemma's decoder, of the encoder's entries.
    """
    classes_by_index: dict[Any, dict[nn.Module, set[type]]] = {}
    for stack in (module for module in model.modules() if isinstance(module, nn.ModuleList)):
        for inner in stack.modules():
            if "layer_idx" in vars(inner) and _CACHE_ARGUMENTS & set(names := _arguments_of(type(inner).forward)):
                if vars(inner).get("is_kv_shared_layer") and "shared_kv_states" not in names:
                    return True
                classes_by_index.setdefault(inner.layer_idx, {}).setdefault(stack, set()).add(type(inner))
    return any(
        one.isdisjoint(other)
        for stacks in classes_by_index.values()
        for one in stacks.values()
        for other in stacks.values()
    )


def returns_cache(forward: Callable[..., Any], arguments: tuple[Any, Any], cache: Any) -> bool:
    """Before transformers 5, many blocks return the cache if `use_cache` is set, and the model converts it."""
    if not hasattr(cache, "to_legacy_cache"):
        return False
    given = dict(zip(_arguments_of(forward)[1:], arguments[0], strict=False)) | arguments[1]
    return bool(given.get("use_cache"))


@lru_cache(maxsize=1024)
def _arguments_of(forward: Callable[..., Any]) -> tuple[str, ...]:
    return tuple(signature(forward).parameters)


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
