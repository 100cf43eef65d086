"""Each private name of TE exists in this release, and does what we rely on."""

import pytest
import torch
import transformer_engine.pytorch as te
from transformer_engine.common.recipe import DelayedScaling

from composer_ext.compat import te as compat
from tests.te_harness import CALLS
from tests.te_harness.extension import VERSION


@pytest.fixture
def layer():
    return te.Linear(16, 16, device="cpu")


def test_what_this_release_can_do(layer):
    assert (VERSION >= (2, 19)) == compat.MLP_RECOMPUTES_ITSELF
    assert not compat.requantizes(layer)
    compat.set_requantizes(layer, True)
    assert compat.requantizes(layer) == (VERSION >= (2, 19))


def test_scales_are_made_and_updated(layer):
    assert compat.scale_states(layer) == {}
    with compat.autocast(True, DelayedScaling()):
        assert compat.fp8_is_on()
        compat.start_scales(layer, 1)
        compat.claim_gradient_scale_update()
        states = compat.scale_states(layer)
        output = layer(torch.randn(16, 16))
    output.sum().backward()
    assert states["forward"].scale[0] != 1 and states["backward"].scale[0] == 1
    compat.update_gradient_scales()
    assert states["backward"].scale[0] != 1


def test_a_checkpoint_queues_the_scales_and_its_recompute_sets_the_newer_ones_aside(layer):
    seen, opened = [], compat.checkpoints_opened()

    def function(x):
        seen.append((compat.in_checkpoint(), compat.in_recompute(), compat.fp8_is_on()))
        return layer(x)

    with compat.autocast(True, DelayedScaling()):
        output = te.checkpoint(function, torch.randn(16, 16, requires_grad=True), use_reentrant=True)
    assert len(compat.recompute_queue(layer)) == 1 and compat.checkpoints_opened() == opened + 1
    output.sum().backward()
    assert seen == [(True, False, True), (True, True, compat.RECOMPUTES_IN_AUTOCAST)]
    assert not compat.recompute_queue(layer) and CALLS["fp8_gemm"] == 4

    keys = set(layer.fp8_meta)
    compat.forget_scales_set_aside(layer)
    assert len(layer.fp8_meta) == len(keys) - 1
