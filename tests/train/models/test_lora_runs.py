"""LoRA with FP8, checkpointing, sharding, a plan and a resume."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from composer_ext import FP8Checkpointing
from composer_ext.compat.hf_peft import plain_name
from composer_ext.train.build import build_trainer
from composer_ext.train.config.load import parse_config
from tests.parallel.jobs import gap, on_ranks, train
from tests.train.export.runs import TOKENS, export, load
from tests.train.models.kept.write import last_logits
from tests.train.models.lora_runs import MODES, lora_run, save_llama

FP8 = {"backend": "emulated"}
DROPOUT = {"lora_dropout": 0.1}


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return folder, save_llama(folder, tie_word_embeddings=True).state_dict()


def changed(run, weights):
    """The names of the base model's tensors that the run has changed."""
    own = {name: plain_name(name).removeprefix("model.") for name in run.weights if ".lora_" not in name}
    return {name for name, plain in own.items() if not torch.equal(run.weights[name], weights[plain])}


def test_the_base_is_in_fp8_and_only_the_adapters_are_optimized(base):
    keys = {"fp8_ckpt": {"fp8": FP8, "budget": "1GiB"}, "optimizer": {"name": "decoupled_adamw", "lr": 1e-3}}
    trainer = build_trainer(parse_config(lora_run(base[0], {"r": 64}, max_duration="1ba", **keys)))
    trainer.fit()
    trainer.close()
    (algorithm,) = (it for it in trainer.state.algorithms if isinstance(it, FP8Checkpointing))
    assert [name.rpartition(".")[2] for name in algorithm.applied.layers] == ["base_layer"] * 14
    adapters = {parameter for name, parameter in trainer.state.model.named_parameters() if ".lora_" in name}
    optimizer = trainer.state.optimizers[0]
    assert set(optimizer.state) == {it for group in optimizer.param_groups for it in group["params"]} == adapters


def test_checkpointing_and_resuming_change_no_bit_though_no_block_input_needs_a_gradient(base, tmp_path):
    folder, weights = base
    short = {"global_train_batch_size": 2}
    jobs = {
        name: lora_run(folder, DROPOUT, fp8_ckpt={"fp8": FP8, "checkpoint": it}, **short) for name, it in MODES.items()
    }
    saving = {"save_folder": str(tmp_path), "autoresume": True}
    train(jobs["reentrant"] | saving | {"max_duration": "1ba"})
    plain, *others = map(train, (jobs["none"], jobs["non-reentrant"], jobs["reentrant"] | saving))
    assert [gap(run, plain) for run in others] == [0, 0]
    assert not changed(plain, weights)
    assert all(tensor.any() for name, tensor in plain.weights.items() if ".lora_B." in name)


@pytest.mark.filterwarnings("error:.*data-changed")
@pytest.mark.parametrize("kept", sorted(Path(__file__).parent.glob("kept/lora-*")), ids=lambda path: path.name)
def test_a_kept_checkpoint_resumes_and_exports(kept):
    shutil.copytree(kept, ".", dirs_exist_ok=True)
    expected = load_file("logits.safetensors")
    # With another seed, only the checkpoint can lead to those logits.
    torch.testing.assert_close(last_logits("load_path=2.pt", "seed=6"), expected["unbroken"], rtol=0, atol=1e-4)
    export("2.pt", "out")
    torch.testing.assert_close(load("out")(TOKENS).logits[:, -1], expected["saved"], rtol=0, atol=1e-4)
    assert (expected["saved"] - expected["unbroken"]).abs().max() > 0.01


@pytest.mark.slow
def test_on_two_ranks(base, tmp_path):
    folder, weights = base
    sharded, copies = {"fsdp_config": {"state_dict_type": "sharded"}}, {"modules_to_save": ["embed_tokens", "lm_head"]}
    jobs = {
        name: lora_run(folder, DROPOUT, fp8_ckpt={"fp8": FP8, "checkpoint": mode}, **sharded)
        for name, mode in MODES.items()
    }
    for kind in ("sharded", "full"):
        saving = {"save_folder": str(tmp_path / kind), "autoresume": True, "fsdp_config": {"state_dict_type": kind}}
        jobs["saved", kind] = jobs["non-reentrant"] | saving | {"max_duration": "1ba"}
        jobs["resumed", kind] = jobs["non-reentrant"] | saving
    jobs["gathered in FP8"] = lora_run(folder, DROPOUT, fp8_ckpt={"fp8": FP8 | {"all_gather": True}}, **sharded)
    jobs |= {
        "FSDP": lora_run(folder, **sharded),
        "DDP": lora_run(folder),
        "copies": lora_run(folder, copies, **sharded),
    }
    runs = on_ranks(2, jobs)

    for name in ("non-reentrant", "reentrant", ("resumed", "sharded"), ("resumed", "full"), "gathered in FP8"):
        assert gap(runs[name], runs["none"]) == 0, name
    assert not changed(runs["none"], weights)
    alone = train(lora_run(folder))
    assert gap(runs["FSDP"], alone) < 1e-6 and gap(runs["DDP"], alone) < 1e-6
    assert gap(runs["copies"], train(lora_run(folder, copies))) < 1e-6
    assert {"modules_to_save" in name for name in changed(runs["copies"], weights)} == {True}
