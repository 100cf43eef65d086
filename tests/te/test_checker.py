import pytest
import torch
import transformer_engine.pytorch as te
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

from composer_ext import EnvironmentCheck
from composer_ext.cli.trials.probe import probe
from composer_ext.core.fp8.te import TEBackend
from composer_ext.core.transform import transform
from composer_ext.environment.findings import errors
from composer_ext.train.config.load import load_config
from tests.expect import raises
from tests.te.test_exact import Stock
from tests.te_harness import CALLS
from tests.tiny import Block, Tiny, algorithm, loader, train

# The harness has no GPU, and only TE's Python.
HARNESS = ["gpu-missing", "te-packages", "cudnn-version"]


def probed(recipe, cache_weights=False, fuse="auto"):
    fp8 = f"algorithms.fp8_ckpt.fp8={{fallback: null, recipe: {recipe}, cache_weights: {cache_weights}}}"
    config = load_config(
        "quickstart", [fp8, f"algorithms.fp8_ckpt.fp8.fuse={fuse}", "model.d_model=64", "max_seq_len=32"]
    )
    return probe(config, config.fp8_ckpt)


@pytest.mark.parametrize(("cache_weights", "fuse"), [(False, "auto"), (True, "auto"), (True, False)])
def test_the_probe_passes_on_te(recipe, cache_weights, fuse):
    findings = probed(recipe, cache_weights, fuse)
    assert errors(findings) == []
    assert ("4 layers ran fused" in findings[0].message) == bool(fuse)
    assert sum("bit for bit" in finding.message for finding in findings) == 2
    assert CALLS["fp8_gemm"] > 0


@pytest.mark.parametrize("layers_notice", [True, False])
def test_the_probe_fails_when_torchs_checkpoint_is_planted(recipe, layers_notice, monkeypatch):
    def planted(function, *tensors, use_reentrant, **_):
        return checkpoint(function, *tensors, use_reentrant=use_reentrant)

    monkeypatch.setattr(te, "checkpoint", planted)
    if not layers_notice:  # Then the reentrant checkpoint raises nothing, and only the comparison can tell.
        monkeypatch.setattr(TEBackend, "runs_in_fp8", lambda *_: True)
        monkeypatch.setattr(
            "composer_ext.core.fp8.te_delayed.DelayedScaling.with_own_scales", lambda _, run, layers: run
        )
    non_reentrant, reentrant = errors(probed(recipe))
    assert non_reentrant.id == reentrant.id == "probe-checkpoint"
    assert ("recomputed without FP8" if layers_notice else "gradients differ by") in reentrant.message


def stock(model):
    return train(None, model, precision="amp_fp8", callbacks=EnvironmentCheck(waive=HARNESS))


def test_the_callback_stops_amp_fp8_with_no_te_layer():
    assert stock(Tiny(block=Stock))
    with raises("environment", "[fp8-unused]"):
        stock(Tiny())


def test_the_callback_stops_te_layers_of_the_wrong_width():
    with raises("environment", "[layer-shape]") as caught:
        stock(Tiny(width=40, block=Stock))
    assert "(40 → 160)" in caught.value.cause


def test_the_callback_stops_torchs_checkpoint_around_te_layers():
    model = Tiny(block=Stock)
    model.model.blocks[0] = checkpoint_wrapper(model.model.blocks[0])
    with raises("environment", "[torch-checkpoint]"):
        stock(model)


def test_24_tokens_fail_in_stock_tes_backward_and_train_when_padded(recipe):
    with pytest.raises((AssertionError, RuntimeError, ValueError), match="16"):
        train(None, Tiny(block=Stock), precision="amp_fp8", train_dataloader=loader(length=12))
    CALLS.clear()
    train(algorithm("te", recipe), train_dataloader=loader(length=12))
    assert CALLS["fp8_gemm"] == 4 * 12 * 8


@pytest.mark.parametrize("block", [Block, Stock])
def test_te_state_that_this_release_cannot_read_is_not_read(block):
    saved = Tiny(block=Stock).state_dict()
    saved |= {key: torch.arange(9, dtype=torch.uint8) for key in saved if key.endswith("_extra_state")}
    with pytest.raises(Exception, match=r"(?i)pickle|load key"):
        Tiny(block=Stock).load_state_dict(saved)
    model = Tiny(block=block)
    transform(model, algorithm("te", "delayed").options)
    model.load_state_dict(saved)
    assert all(torch.equal(weight, saved[name]) for name, weight in model.named_parameters())
