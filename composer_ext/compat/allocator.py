"""Settings of torch's CUDA allocator, whose environment variable and setter depend on the release."""

import os
from collections.abc import Sequence

import torch

# Newer releases share one configuration among all kinds of accelerator.
_SHARED = hasattr(torch._C, "_accelerator_setAllocatorSettings")
_CUDA_VARIABLE, _SHARED_VARIABLE = "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_ALLOC_CONF"


def configure_allocator(settings: Sequence[str]) -> None:
    """Put `settings` before those in the user's environment, which therefore win."""
    variables = [_CUDA_VARIABLE]
    if _SHARED and _SHARED_VARIABLE in os.environ:
        variables.insert(0, _SHARED_VARIABLE)  # torch reads only one of the two, so each must have everything.
    text = ",".join(dict.fromkeys(filter(None, [*settings, *map(os.environ.get, variables)])))
    os.environ.update(dict.fromkeys(variables, text))
    # torch reads the environment once, and may have done so: importing TE beside flash-attn starts CUDA. No public
    # call makes it read again.
    if _SHARED:
        vars(torch._C)["_accelerator_setAllocatorSettings"](text)
    elif torch.cuda.is_initialized():
        torch.cuda.memory._set_allocator_settings(text)
