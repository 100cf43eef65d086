from functools import partial

import pytest
import torch
from composer import Callback
from composer.loggers import InMemoryLogger

from composer_ext import FP8Monitor
from composer_ext.core.fp8.range_loss import count_lost
from tests.te.fusing import loss_of, prepared
from tests.tiny import Tiny, algorithm, assert_identical, train


class Grows(Callback):
    def batch_start(self, state, logger):
        if state.timestamp.batch == 2:
            state.model.model.blocks[1].norm_2.weight.data.mul_(100)


@pytest.mark.parametrize("reentrant", [False, True])
def test_only_the_delayed_recipe_clips_a_sudden_growth_and_watching_changes_no_bit(recipe, fuse, reentrant):
    log = InMemoryLogger()
    weights = train(
        algorithm("te", recipe, {"fuse": fuse}, reentrant=reentrant), loggers=log, callbacks=[Grows(), FP8Monitor(1)]
    )
    shares = [share for _, share in log.data["fp8/clipped/model.blocks.1.ffn.0"]]
    assert shares[1] < 0.01
    assert shares[2] > 0.9 if recipe == "delayed" else shares[2] == 0
    assert_identical(weights, train(algorithm("te", recipe, {"fuse": fuse}, targets="none"), callbacks=Grows()))


@pytest.mark.parametrize("checkpoint", [{"targets": "none"}, {}, {"reentrant": True}], ids=str)
def test_a_fused_feed_forward_is_shown_the_tensors_that_plain_torch_has(recipe, checkpoint):
    plain, expected = Tiny(dropout=0), {}
    for name in ("0", "2"):
        layer = plain.model.blocks[1].ffn.get_submodule(name)
        expected[name, "weight"] = layer.weight
        layer.register_forward_hook(lambda _, args, output, name=name: expected.update({(name, "input"): args[0]}))
        layer.register_full_backward_pre_hook(lambda _, out, name=name: expected.update({(name, "gradient"): out[0]}))
    loss_of(plain).backward()

    model, seen = Tiny(dropout=0), {}
    applied = prepared(model, recipe, **checkpoint)
    applied.forward_backward(partial(loss_of, model))
    applied.backend.observe = lambda layer, role, values: seen.update({(layer, role): values})
    applied.forward_backward(partial(loss_of, model))
    for (name, role), values in expected.items():
        actual = seen[model.model.blocks[1].ffn.get_submodule(name), role]
        assert (actual - values).norm() < 0.2 * values.norm(), (name, role)


def test_a_blockwise_weight_has_one_scale_for_each_square_tile():
    weight = torch.ones(256, 128)
    weight[0, 0] = 1e9
    flushed = [count_lost(weight, "blockwise", torch.float8_e4m3fn, None, is_weight)[0] for is_weight in (True, False)]
    assert flushed == [128 * 128 - 1, 127]
