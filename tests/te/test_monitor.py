import pytest
from composer import Callback
from composer.loggers import InMemoryLogger

from composer_ext import FP8Monitor
from tests.tiny import algorithm, assert_identical, train


class Grows(Callback):
    def batch_start(self, state, logger):
        if state.timestamp.batch == 2:
            state.model.model.blocks[1].norm_2.weight.data.mul_(100)


@pytest.mark.parametrize("reentrant", [False, True])
def test_only_the_delayed_recipe_clips_a_sudden_growth_and_watching_changes_no_bit(recipe, reentrant):
    log = InMemoryLogger()
    weights = train(algorithm("te", recipe, reentrant=reentrant), loggers=log, callbacks=[Grows(), FP8Monitor(1)])
    shares = [share for _, share in log.data["fp8/clipped/model.blocks.1.ffn.0"]]
    assert shares[1] < 0.01
    assert shares[2] > 0.9 if recipe == "delayed" else shares[2] == 0
    assert_identical(weights, train(algorithm("te", recipe, targets="none"), callbacks=Grows()))
