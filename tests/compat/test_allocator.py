import os
from unittest.mock import patch

import pytest
import torch

from composer_ext.compat.allocator import configure_allocator

SHARED = hasattr(torch._C, "_accelerator_setAllocatorSettings")
OURS, THEIRS = "max_split_size_mb:64", "garbage_collection_threshold:0.8"


@pytest.fixture(autouse=True)
def no_settings():
    with patch.dict(os.environ, PYTORCH_CUDA_ALLOC_CONF=""):
        os.environ.pop("PYTORCH_ALLOC_CONF", None)
        yield


def test_torch_has_the_settings_although_it_has_read_the_environment_already(monkeypatch):
    os.environ["PYTORCH_CUDA_ALLOC_CONF"] = THEIRS
    told = []
    if not SHARED:  # The old setter needs a GPU.
        monkeypatch.setattr(torch.cuda, "is_initialized", lambda: True)
        monkeypatch.setattr(torch.cuda.memory, "_set_allocator_settings", told.append)
    configure_allocator([OURS])
    if SHARED:
        told.append(torch._C._accelerator_getAllocatorSettings())
    assert told == [f"{OURS},{THEIRS}"] == [os.environ["PYTORCH_CUDA_ALLOC_CONF"]]


@pytest.mark.skipif(not SHARED, reason="this torch has no PYTORCH_ALLOC_CONF")
def test_neither_variable_hides_the_other():
    os.environ["PYTORCH_ALLOC_CONF"] = THEIRS
    configure_allocator([OURS])
    assert os.environ["PYTORCH_ALLOC_CONF"] == os.environ["PYTORCH_CUDA_ALLOC_CONF"] == f"{OURS},{THEIRS}"
