import os
from functools import partial

import pytest
import torch
import transformer_engine.pytorch as te
from composer import Callback
from torch import nn
from transformer_engine.common import recipe as recipes

from composer_ext import FP8Checkpointing
from composer_ext.core.fp8.convert import load_backend
from tests.expect import raises, warns
from tests.resuming import InFP8, assert_resumes_exactly, saved_state
from tests.te.test_exact import Stock
from tests.te_harness import CALLS
from tests.tiny import Block, Tiny, algorithm, assert_identical, loader, train, trainer


class Precisions(Callback):
    def __init__(self, changes=None):
        self.changes, self.seen = changes or {}, []

    def batch_start(self, state, logger):
        state.precision = self.changes.get(int(state.timestamp.batch), state.precision)
        self.seen.append(state.precision.value)


def test_amp_fp8_is_on_from_start_to_stop_and_eval_has_no_fp8(recipe):
    spy, precisions = InFP8(), Precisions()
    evaluating = {"eval_dataloader": loader(4, 7), "eval_interval": "2ba"}
    train(algorithm("te", recipe, {"start": "1ba", "stop": "3ba"}), callbacks=[spy, precisions], **evaluating)
    assert spy.train == [False, True, True, False] and spy.eval == [False, False]
    assert precisions.seen == ["amp_bf16", "amp_fp8", "amp_fp8", "amp_bf16"]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_users_callback_switches_through_state_precision(recipe, reentrant):
    def run(**settings):
        spy = InFP8()
        weights = train(algorithm("te", recipe, **settings), callbacks=[Precisions({1: "amp_bf16", 3: "amp_fp8"}), spy])
        assert spy.train == [True, False, False, True]
        return weights

    assert_identical(run(reentrant=reentrant), run(targets="none"))


@pytest.mark.parametrize("toggle", [{}, {"start": "3ba", "stop": "5ba"}, {"cache_weights": True}])
def test_a_resumed_run_equals_an_unbroken_one(recipe, toggle, tmp_path):
    assert_resumes_exactly(partial(algorithm, "te", recipe, toggle), tmp_path)


def test_a_resume_remembers_a_users_switch_and_the_idle_scales(recipe, tmp_path):
    callbacks = partial(Precisions, {1: "amp_bf16", 5: "amp_fp8"})
    assert_resumes_exactly(partial(algorithm, "te", recipe), tmp_path, callbacks=callbacks)


def test_a_model_with_its_own_te_layers_resumes_with_no_pickle(recipe, tmp_path):
    assert_resumes_exactly(partial(algorithm, "te", recipe), tmp_path, model=partial(Tiny, block=Stock))
    assert "NVTE_ALLOW_UNSAFE_PICKLE_EXTRA_STATE" not in os.environ
    assert list(saved_state(tmp_path / "2.pt")["model"]) == list(Tiny(block=Stock).state_dict())


def checkpoint(algorithms, folder, model=None, **keywords):
    train(algorithms, model, max_duration="2ba", save_folder=str(folder), save_filename="saved.pt", **keywords)
    return str(folder / "saved.pt")


def test_keys_are_plain_and_the_delayed_scales_are_tensors(tmp_path):
    state = saved_state(checkpoint(algorithm("te", "delayed"), tmp_path))
    assert list(state["model"]) == list(Tiny().state_dict())
    ours = dict(state["algorithms"])["FP8Checkpointing"]
    torch.save(ours, tmp_path / "ours.pt")
    scales = torch.load(tmp_path / "ours.pt", weights_only=True)["scales"]
    assert len(scales) == 12
    assert all(layer["forward_scale"][0] > 1 and layer["backward_scale"][0] > 1 for layer in scales.values())


@pytest.mark.parametrize("other", ["none", "emulated"])
def test_a_run_moves_to_te_and_back(recipe, other, tmp_path):
    path = checkpoint(algorithm(other), tmp_path / "other")
    with warns("numerics-changed", other):
        train(algorithm("te", recipe), load_path=path)
    assert CALLS["fp8_gemm"] > 0
    path = checkpoint(algorithm("te", recipe), tmp_path / "te")
    with warns("numerics-changed", other):
        train(algorithm(other), load_path=path)


@pytest.mark.parametrize("backend", ["te", "none"])
@pytest.mark.parametrize("block", [Block, Stock])
def test_a_checkpoint_from_stock_te_layers_loads_its_weights(backend, block, tmp_path):
    path = checkpoint(None, tmp_path, Tiny(block=Stock), precision="amp_fp8")
    saved = saved_state(path)["model"]
    assert any(key.endswith("_extra_state") for key in saved)
    run = trainer(
        algorithm(backend, "delayed"),
        Tiny(block=block if backend == "te" else Block),
        load_path=path,
        load_weights_only=True,
    )
    run.close()
    assert all(torch.equal(value, saved[name]) for name, value in run.state.model.named_parameters())


def test_conversion_keeps_the_parameters_and_what_initialisers_look_for(recipe):
    model = Tiny()
    before = dict(model.named_parameters())
    model.model.blocks[0].attn.qkv._fused = (0, (32, 64))
    trainer(algorithm("te", recipe), model).close()
    layer = model.model.blocks[0].attn.qkv
    assert isinstance(layer, te.Linear) and isinstance(layer, nn.Linear) and layer._fused == (0, (32, 64))
    for module in (layer, model.model.blocks[0].attn.out):
        module.reset_parameters()
    assert all(parameter is before[name] for name, parameter in model.named_parameters())


class Fused(Block):
    def __init__(self, width, dropout):
        super().__init__(width, dropout)
        self.ffn[0] = te.LayerNormLinear(width, 4 * width, device="cpu")


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_model_that_has_te_layers_is_taken_as_it_is_and_padded(recipe, reentrant, capsys):
    def run(**settings):
        model = Tiny(block=Fused)
        before = list(model.modules())
        weights = train(
            algorithm("te", recipe, {"bf16_blocks": 0}, **settings), model, train_dataloader=loader(length=5)
        )
        assert list(model.modules()) == before
        return weights

    expected = run(targets="none")
    assert CALLS["fp8_gemm"] == 2 * 3 * 8
    assert "TE layers, taken as they are" in capsys.readouterr().err
    assert_identical(run(reentrant=reentrant), expected)


@pytest.mark.parametrize(("name", "class_name"), [("blockwise", "Float8BlockScaling"), ("mxfp8", "MXFP8BlockScaling")])
def test_block_scaled_recipes_are_tes_own_and_resume_exactly(name, class_name, tmp_path):
    if not hasattr(recipes, class_name):
        with raises("recipe-unavailable", name):
            trainer(algorithm("te", name))
        return
    assert type(load_backend(algorithm("te", name).options).recipe) is getattr(recipes, class_name)
    assert_resumes_exactly(partial(algorithm, "te", name), tmp_path, model=partial(Tiny, width=128, depth=1))
    with raises("no-fp8-layer"):
        trainer(algorithm("te", name), Tiny(width=16))


def test_precision_config_means_the_delayed_recipe_with_its_settings():
    fp8_ckpt = FP8Checkpointing(check=False)
    train(fp8_ckpt, max_duration="1ba", precision_config={"fp8_format": "E4M3", "amax_history_len": 4, "margin": 1})
    recipe = fp8_ckpt.applied.backend.recipe
    assert (recipe.fp8_format, recipe.amax_history_len, recipe.margin) == (recipes.Format.E4M3, 4, 1)
    with raises("precision-config", "`amax_history_len`"):
        trainer(fp8_ckpt, precision_config={"amax_history_length": 4})


def test_a_precision_given_to_fit_is_reported(recipe):
    run = trainer(algorithm("te", recipe), max_duration="1ba")
    with warns("fp8-switched-off"):
        run.fit(precision="amp_bf16")
    run.close()
    assert CALLS["fp8_gemm"] == 0
