"""Other libraries' checkpointing and caches, which must not meet ours."""

import sys
from typing import Any

from torch import nn

from composer_ext.core.recompute.call import Arguments
from composer_ext.errors import ComposerExtError

_WRAPPERS = {"CheckpointWrapper", "OffloadWrapper"}
_WITHHELD_FROM = "fp8_ckpt_withheld_from"


def take_over_gradient_checkpointing(model: nn.Module) -> bool:
    """Turn Hugging Face's own checkpointing off, and say whether it was on."""
    flagged = [module for module in model.modules() if getattr(module, "gradient_checkpointing", None) is True]
    for module in flagged:
        vars(module)["gradient_checkpointing"] = False
    return bool(flagged)


def refuse_other_checkpoints(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if type(module).__name__ in _WRAPPERS:
            cause = f"`{name}` is inside torch's {type(module).__name__}."
        elif getattr(module, "gradient_checkpointing", None) is True:
            cause = f"`gradient_checkpointing` was turned on for `{name}` after the Trainer was built."
        else:
            continue
        raise ComposerExtError(
            "A block would be checkpointed twice.",
            cause,
            "Remove that, and choose what to recompute with fp8_ckpt's `checkpoint.targets`.",
            id="checkpointed-twice",
        )


def find_cache(module: nn.Module, arguments: Arguments) -> Any:
    """The Hugging Face KV cache among the arguments, if any. One that lacks this module's entries is an error."""
    caches = sys.modules.get("transformers.cache_utils")
    values = (*arguments[0], *arguments[1].values()) if caches else ()
    cache = next((value for value in values if caches and isinstance(value, caches.Cache)), None)
    if id(module) in getattr(cache, _WITHHELD_FROM, ()):
        raise _cache_needed()
    return cache


def withhold(cache: Any, module: nn.Module, arguments: Arguments) -> Arguments:
    """A recompute would append to the cache a second time, and the cache would hold what the checkpoint frees."""
    index = next((inner.layer_idx for inner in module.modules() if hasattr(inner, "layer_idx")), None)
    if index is not None and cache.get_seq_length(index) > 0:
        raise _cache_needed()
    vars(cache).setdefault(_WITHHELD_FROM, set()).add(id(module))
    args, kwargs = arguments
    return (
        tuple(None if value is cache else value for value in args),
        {name: None if value is cache else value for name, value in kwargs.items()},
    )


def _cache_needed() -> ComposerExtError:
    return ComposerExtError(
        "In training, a block that fp8_ckpt checkpoints or compiles can't fill or read a KV cache.",
        "A cache changes with every call, so the block's recompute would not see what its forward saw.",
        "Pass no `past_key_values`, or set `checkpoint.targets: none` and `compile: false`.",
        id="kv-cache",
    )
