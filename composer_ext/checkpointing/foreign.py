"""Other libraries' checkpointing and caches, which must not meet ours."""

import sys
from typing import Any

from torch import nn

from composer_ext.checkpointing.call import Arguments
from composer_ext.errors import ComposerExtError

_WRAPPERS = {"CheckpointWrapper", "OffloadWrapper"}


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
        )


def without_cache(module: nn.Module, arguments: Arguments) -> Arguments:
    """Withhold a Hugging Face KV cache, to which a recompute would append a second time."""
    if (caches := sys.modules.get("transformers.cache_utils")) is None:
        return arguments

    def withheld(value: Any) -> Any:
        if not isinstance(value, caches.Cache):
            return value
        index = next((inner.layer_idx for inner in module.modules() if hasattr(inner, "layer_idx")), None)
        if index is not None and value.get_seq_length(index) > 0:
            raise ComposerExtError(
                "A block that fp8_ckpt checkpoints or compiles was given a filled KV cache during training.",
                "A cache changes with every call, so the block's recompute would not see what its forward saw.",
                "Pass no `past_key_values`, or set `checkpoint.targets: none` and `compile: false`.",
            )
        return None

    args, kwargs = arguments
    return tuple(map(withheld, args)), {name: withheld(value) for name, value in kwargs.items()}
