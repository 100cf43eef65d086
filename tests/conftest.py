import os
from importlib.util import find_spec

# Before torch loads: tests run side by side on few cores, and their tensors are tiny.
os.environ.setdefault("OMP_NUM_THREADS", "1")

import pytest
from hypothesis import settings

from tests.gpus import HIDDEN, hide_gpus, selects_only_gpu_tests

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")

# The harness loads torch before pytest is configured, and the ranks' fork server imports this file without pytest.
if "TE_VERSION" in os.environ or HIDDEN in os.environ:
    hide_gpus()

# tests/te needs a process of its own for each release of TE, which test_te_releases.py starts.
if "TE_VERSION" in os.environ:
    from tests.te_harness.install import install

    install(os.environ["TE_VERSION"])
else:
    collect_ignore = ["te"]


def pytest_configure(config):
    if not selects_only_gpu_tests(config.option.markexpr):
        hide_gpus()


def pytest_collection_modifyitems(items):
    # Each of these takes minutes. Started last, it would leave the other core idle.
    items.sort(key=lambda item: item.path.name != "test_te_releases.py")


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not selects_only_gpu_tests(item.config.option.markexpr):
            pytest.skip("only `pytest -m gpu` lets tests see a GPU")
        if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 9):
            pytest.skip("needs a CUDA GPU with FP8 (compute capability 8.9 or later)")
        backend = item.callspec.params.get("backend") if hasattr(item, "callspec") else None
        if backend == "te" and not find_spec("transformer_engine"):
            pytest.skip("Transformer Engine is not installed")


@pytest.fixture(scope="session", autouse=True)
def _cache_outside_the_home_folder(tmp_path_factory):
    os.environ["COMPOSER_EXT_CACHE"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _same_random_numbers_in_any_order():
    import torch

    torch.manual_seed(0)
