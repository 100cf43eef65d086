import pytest
from transformer_engine.common import recipe as recipes
from transformer_engine.pytorch.fp8 import FP8GlobalStateManager

from tests.te_harness import CALLS

RECIPES = ["delayed", "tensorwise"] if hasattr(recipes, "Float8CurrentScaling") else ["delayed"]


@pytest.fixture(params=RECIPES)
def recipe(request):
    """Each recipe that this release of TE has and the harness can run."""
    return request.param


@pytest.fixture(autouse=True)
def fresh_te():
    """TE would go on updating the scales of every earlier test's layers."""
    FP8GlobalStateManager.reset()
    CALLS.clear()
