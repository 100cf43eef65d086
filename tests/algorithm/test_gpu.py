"""Real FP8 kernels. TE's are tried where it is installed."""

import pytest

from composer_ext import FP8Monitor
from tests.algorithm.updates import assert_moves_alike, updates
from tests.resuming import InFP8
from tests.tiny import Tiny, algorithm, assert_identical, loader, train

pytestmark = pytest.mark.gpu
ON_GPU = {"device": "gpu", "precision": "amp_bf16"}
NUMERICS = [("torchao", "tensorwise"), ("torchao", "rowwise"), ("te", "tensorwise"), ("te", "delayed")]


def run(backend, recipe, callbacks=(), **settings):
    # 2 x 13 tokens, so that padding is needed. At this length attention's backward is deterministic.
    keywords = {"train_dataloader": loader(length=13), "callbacks": list(callbacks), **ON_GPU}
    return train(algorithm(backend, recipe, **settings), Tiny(width=128), **keywords)


@pytest.mark.parametrize(("backend", "recipe"), NUMERICS)
def test_checkpointing_changes_no_bit(backend, recipe):
    spy = InFP8()
    expected = run(backend, recipe, [spy], targets="none")
    assert spy.train == [True] * 4
    for reentrant in (False, True):
        assert_identical(run(backend, recipe, reentrant=reentrant), expected)
        assert_identical(
            run(backend, recipe, [FP8Monitor()], reentrant=reentrant, keep="attention", offload=True), expected
        )


@pytest.mark.parametrize("compile", [False, True])
@pytest.mark.parametrize(("backend", "recipe"), NUMERICS)
def test_each_weight_moves_as_it_does_in_bf16(backend, recipe, compile):
    assert_moves_alike(updates(backend, recipe, compile, **ON_GPU), updates("none", **ON_GPU))
