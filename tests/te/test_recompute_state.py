"""Blocks that keep state, under TE's checkpoint, and the guard there."""

import pytest
import torch

from composer_ext.core import transform
from tests.expect import raises
from tests.stateful import CASES, Hidden, model, non_deterministic, train, with_hidden_state
from tests.tiny import algorithm, assert_identical, tokens

MODES = pytest.mark.parametrize("reentrant", [False, True])


@pytest.mark.parametrize("name", CASES)
def test_checkpointing_changes_no_bit(name, recipe, fuse):
    def run(**settings):
        return CASES[name](algorithm("te", recipe, {"fuse": "auto" if fuse else False}, **settings))

    expected = run(targets="none")
    for reentrant in (False, True):
        assert_identical(run(reentrant=reentrant), expected)


@MODES
def test_a_recompute_that_differs_is_caught_even_if_it_ends_before_the_last_layer(recipe, fuse, reentrant):
    built = with_hidden_state()
    scales, built.model.blocks[1].scales = built.model.blocks[1].scales, Hidden.scales
    applied = transform.transform(built, algorithm("te", recipe, {"fuse": fuse}, reentrant=reentrant).options)
    assert bool(applied.fusions.fused()) == fuse
    built.model.blocks[1].scales = scales
    applied.guard.arm()
    applied.forward_backward(lambda: built(tokens(2)).sum())
    assert applied.guard.mismatches("cpu").tolist() == [0, 1]


def test_the_run_stops_before_the_update(recipe):
    built = with_hidden_state()
    with raises("recompute-mismatch", naming="`model.blocks.1`"):
        train(algorithm("te", recipe, {"fuse": False}), built)
    assert_identical(built.state_dict(), model(Hidden).state_dict())


def test_a_kernel_that_adds_in_any_order_is_let_through(recipe, monkeypatch):
    monkeypatch.setattr(transform, "autocast_dtype", lambda _: torch.bfloat16)
    built = non_deterministic(torch.bfloat16)
    applied = transform.transform(built, algorithm("te", recipe, {"fuse": False}).options)
    applied.guard.arm()
    applied.forward_backward(lambda: built(tokens(4)).float().square().mean())
    assert not applied.guard.mismatches("cpu").any()
