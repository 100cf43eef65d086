"""Other libraries' checkpointing and caches, which must not meet ours."""

from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from composer_ext.compat.other_checkpoints import (
    ActivationWrapper,
    checkpoints_itself,
    is_filled_for,
    is_kv_cache,
    is_split_by_stack,
    returns_cache,
    stop_checkpointing_itself,
)
from composer_ext.core.recompute.call import Arguments
from composer_ext.errors import ComposerExtError

_WITHHELD_FROM = "fp8_ckpt_withheld_from"


def take_over_gradient_checkpointing(model: nn.Module) -> bool:
    """Turn Hugging Face's own checkpointing off, and say whether it was on."""
    flagged = [module for module in model.modules() if checkpoints_itself(module)]
    for module in flagged:
        stop_checkpointing_itself(module)
    return bool(flagged)


def refuse_other_checkpoints(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if isinstance(module, ActivationWrapper):
            cause = f"`{name}` is inside torch's {type(module).__name__}."
        elif checkpoints_itself(module):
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
    cache = next(filter(is_kv_cache, (*arguments[0], *arguments[1].values())), None)
    if id(module) in getattr(cache, _WITHHELD_FROM, ()):
        raise _cache_needed()
    return cache


def withhold(cache: Any, module: nn.Module, arguments: Arguments, shared: bool) -> Arguments | None:
    """The arguments without the cache, which would hold what the checkpoint frees.

    None where blocks read each other's entries. The cache is then state like any other, and put back for a recompute.
    """
    if shared and not is_split_by_stack(cache):
        return None
    if is_filled_for(cache, module):
        raise _cache_needed()
    vars(cache).setdefault(_WITHHELD_FROM, set()).add(id(module))
    args, kwargs = arguments
    return (
        tuple(None if value is cache else value for value in args),
        {name: None if value is cache else value for name, value in kwargs.items()},
    )


def hand_back(cache: Any, forward: Callable[..., Any], arguments: Arguments, result: Any) -> Any:
    """A block that returns its cache has returned None, on which the model would fail."""
    if type(result) is not tuple or not returns_cache(forward, arguments, cache):
        return result
    index = next((index for index, value in enumerate(result) if value is None), None)
    return result if index is None else (*result[:index], _Withheld(), *result[index + 1 :])


class _Withheld:
    """The model returns this as its cache. It fails when it is used, where an empty cache would lose the context."""

    def to_legacy_cache(self) -> "_Withheld":
        return self

    def __getitem__(self, index: Any) -> NoReturn:
        raise _cache_needed()

    def __len__(self) -> int:
        raise _cache_needed()

    def __bool__(self) -> bool:
        return True


def _cache_needed() -> ComposerExtError:
    return ComposerExtError(
        "In training, a block that fp8_ckpt checkpoints or compiles can't fill or read a KV cache.",
        "A cache changes with every call, so the block's recompute would not see what its forward saw.",
        "Set the model's `use_cache` to false and pass no `past_key_values`, or set "
        "`checkpoint.targets: none` and `compile: false`.",
        id="kv-cache",
    )
