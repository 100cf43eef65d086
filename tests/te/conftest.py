import pytest
from transformer_engine.common import recipe as recipes
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

from tests.te_harness import CALLS

_CLASSES = {
    "delayed": "DelayedScaling",
    "tensorwise": "Float8CurrentScaling",
    "blockwise": "Float8BlockScaling",
    "mxfp8": "MXFP8BlockScaling",
}
EVERY_RECIPE = [name for name, kind in _CLASSES.items() if hasattr(recipes, kind)]
RECIPES = EVERY_RECIPE[:2]


@pytest.fixture(params=RECIPES)
def recipe(request):
    """The recipe with a state and, where this release of TE has it, one without."""
    return request.param


@pytest.fixture(params=[True, False], ids=["fused", "unfused"])
def fuse(request):
    return request.param


@pytest.fixture(autouse=True)
def fresh_te():
    """TE would go on updating the scales of every earlier test's layers."""
    FP8GlobalStateManager.reset()
    CALLS.clear()
