"""The one file that imports flash-attn, and only once a model is on a GPU."""

from functools import cache
from importlib import metadata

import torch
from packaging.version import Version
from torch import Tensor

from composer_ext.errors import ComposerExtError

# The first release whose kernels are torch custom ops, which a compiled block needs.
_OLDEST = Version("2.7")
_WIDEST_HEAD = 256
_FEWEST_DOCUMENTS = 32


@cache
def obstacle(device: torch.device, head_width: int) -> str | None:
    """Why flash-attn can't run here, or None if it can. One that is installed but broken is an error."""
    if device.type != "cuda":
        return "flash-attn needs a GPU"
    try:
        version = metadata.version("flash-attn")
    except metadata.PackageNotFoundError:
        return "flash-attn is not installed"
    if Version(version) < _OLDEST:
        return f"flash-attn {version} is older than {_OLDEST}"
    if head_width > _WIDEST_HEAD:
        return f"flash-attn takes heads up to {_WIDEST_HEAD} wide"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "flash-attn needs an Ampere GPU or a later one"
    try:
        import flash_attn  # noqa: F401
    except (ImportError, OSError) as error:
        raise ComposerExtError(
            f"flash-attn {version} is installed but does not import.",
            str(error),
            "Run `composer-ext check` for the command that rebuilds it. To train without it, set "
            "model.attn_config.attn_impl=torch, or model.use_flash_attention_2=false for a Hugging Face model.",
            id="flash-import",
        ) from None
    return None


def document_starts(documents: Tensor) -> Tensor:
    """Where each document starts in the flattened batch, and where the last ends. Waits for the device once."""
    starts = torch.ones_like(documents, dtype=torch.bool)
    starts[:, 1:] = documents[:, 1:] != documents[:, :-1]
    offsets = starts.flatten().nonzero().flatten().int()
    # Empty documents fill the count up to a power of two, so that compiled blocks meet only a few shapes.
    count = max(_FEWEST_DOCUMENTS, 1 << (len(offsets) - 1).bit_length())
    return torch.nn.functional.pad(offsets, (0, count + 1 - len(offsets)), value=documents.numel())


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    starts: Tensor | None,
    *,
    dropout: float,
    scale: float,
    window: int,
    cap: float | None,
    slopes: Tensor | None,
) -> Tensor:
    """Causal attention on [batch, length, heads, width]. Keys and values may have fewer heads."""
    from flash_attn import flash_attn_func, flash_attn_varlen_func

    keywords = {
        "dropout_p": dropout,
        "softmax_scale": scale,
        "causal": True,
        "window_size": (window, 0 if window >= 0 else -1),
        "softcap": cap or 0.0,
        "alibi_slopes": slopes,
        "deterministic": torch.are_deterministic_algorithms_enabled(),
    }
    if starts is None:
        return flash_attn_func(query, key, value, **keywords)
    # The two lengths only size the launch, so the row's length will do and spares reading the true maximum.
    length = query.shape[1]
    packed = (query.flatten(0, 1), key.flatten(0, 1), value.flatten(0, 1))
    return flash_attn_varlen_func(*packed, starts, starts, length, length, **keywords).reshape(query.shape)
