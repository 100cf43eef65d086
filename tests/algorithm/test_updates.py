"""The bounds of the GPU's tests admit FP8's own rounding, and no fault."""

import pytest
from composer import Callback

from tests.algorithm.updates import assert_moves_alike, updates


class Fault(Callback):
    def __init__(self, parameter, change):
        self.parameter, self.change = parameter, change

    def fit_start(self, state, logger):
        state.model.model.get_parameter(self.parameter).register_hook(self.change)


@pytest.fixture(scope="module")
def expected():
    return updates("none")


@pytest.mark.parametrize("recipe", ["tensorwise", "rowwise"])
def test_emulated_fp8_passes(recipe, expected):
    assert_moves_alike(updates("emulated", recipe), expected)


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(Fault("blocks.1.ffn.0.weight", lambda gradient: 1.3 * gradient), id="a wrong scale"),
        pytest.param(Fault("blocks.2.attn.out.weight", lambda gradient: gradient.T), id="a wrong layout"),
        pytest.param(Fault("blocks.0.norm_2.weight", lambda gradient: 0 * gradient), id="a lost gradient"),
    ],
)
def test_a_fault_in_one_tensor_fails(fault, expected):
    faulty = updates("emulated", callbacks=[fault])
    with pytest.raises(AssertionError):
        assert_moves_alike(faulty, expected)


def test_a_run_that_never_reached_fp8_fails(expected):
    with pytest.raises(AssertionError):
        assert_moves_alike(updates("none"), expected)
