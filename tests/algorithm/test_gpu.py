"""Real FP8 kernels. TE's are tried where it is installed."""

import pytest
import torch

from composer_ext import FP8Monitor
from tests.resuming import InFP8
from tests.tiny import Tiny, algorithm, assert_identical, loader, train

pytestmark = pytest.mark.gpu
NUMERICS = [("torchao", "tensorwise"), ("torchao", "rowwise"), ("te", "tensorwise"), ("te", "delayed")]


def run(backend, recipe, callbacks=(), **settings):
    # 2 x 13 tokens, so that padding is needed. At this length attention's backward is deterministic.
    keywords = {"device": "gpu", "train_dataloader": loader(length=13), "callbacks": list(callbacks)}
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


@pytest.mark.parametrize(("backend", "recipe"), NUMERICS)
def test_compiled_blocks_stay_close_to_eager_ones(backend, recipe):
    torch.testing.assert_close(run(backend, recipe, compile=True), run(backend, recipe), rtol=0, atol=0.05)
