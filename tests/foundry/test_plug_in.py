"""Our names in llm-foundry's unmodified train command, with its own model, tokenizer and loader."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file
from streaming import MDSWriter
from tokenizers import Tokenizer, models
from transformers import PreTrainedTokenizerFast

from composer_ext.train.config.overrides import merged
from tests.te_harness.wheel import fetch
from tests.tiny import assert_identical, differs

pytestmark = pytest.mark.slow

EMULATED = {"fp8": {"backend": "emulated"}}
ADAM_MINI = {"name": "adam_mini", "lr": 1e-3, "eps": 1e-6, "whole_v": True}
SHARDED = {"sharding_strategy": "FULL_SHARD", "mixed_precision": "FULL", "activation_checkpointing": True}
FSDP1_META = {"variables": {"ranks": 2, "fsdp": 1}, "model": {"init_device": "meta"}, "fsdp_config": SHARDED}


def base(folder):
    words = Tokenizer(models.WordLevel({str(index): index for index in range(64)}, "0"))
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="0", pad_token="1").save_pretrained(folder / "tokenizer")
    with MDSWriter(out=str(folder / "data"), columns={"tokens": "ndarray:int32"}) as writer:
        for row in np.random.default_rng(0).integers(2, 64, (32, 16), dtype=np.int32):
            writer.write({"tokens": row})
    sizes = {"d_model": 32, "n_heads": 2, "n_layers": 3, "max_seq_len": 16, "vocab_size": 64, "resid_pdrop": 0.1}
    on_a_cpu = {"attn_config": {"attn_impl": "torch"}, "loss_fn": "torch_crossentropy"}
    dataset = {"local": str(folder / "data"), "max_seq_len": 16, "shuffle": False, "num_canonical_nodes": 1}
    return {
        "variables": {},
        "max_seq_len": 16,
        "model": {"name": "mpt_causal_lm", "init_device": "cpu", **sizes, **on_a_cpu},
        "tokenizer": {"name": str(folder / "tokenizer")},
        "train_loader": {"name": "text", "dataset": dataset, "drop_last": True, "num_workers": 0}
        | {"prefetch_factor": None, "persistent_workers": False, "pin_memory": False},
        "optimizer": {"name": "decoupled_adamw", "lr": 1e-3},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
        "callbacks": {"witness": {}},
        "loggers": {"inmemory": {}},
        "max_duration": "4ba",
        "global_train_batch_size": 4,
        "device_train_microbatch_size": 4,
        "device_eval_batch_size": 4,
        "precision": "fp32",
        "python_log_level": None,
        "log_config": False,
        "log_to_console": False,
        "dist_timeout": 60,
    }


def launch(python, folder, jobs, *te_version):
    """Runs the jobs in order, and gives a function from a job's name to what was seen of it."""
    common = base(folder)
    paths = {name: folder / f"{index:02}.yaml" for index, name in enumerate(jobs)}
    for name, changes in jobs.items():
        paths[name].write_text(yaml.safe_dump(merged(common, changes), sort_keys=False))
    environment = os.environ | {"PYTHONPATH": str(Path(__file__).parents[2]), "HF_HUB_OFFLINE": "1"}
    command = [python, "-m", "tests.foundry.launch_train", str(folder), *te_version]
    subprocess.run(command, check=True, cwd=folder, env=environment)

    def seen(name, fails=False):
        result = torch.load(paths[name].with_suffix(".pt"), weights_only=False)
        assert ("error" in result) == fails, result.get("error")
        return result

    return seen


def fp8_ckpt(**options):
    return {"algorithms": {"fp8_ckpt": EMULATED | options}}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("foundry")


@pytest.fixture(scope="module")
def seen(foundry_python, folder):
    clipping = {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 1.0}}
    groups = {"param_groups": [{"param_str_match": "wpe", "lr": 0.0}]}
    # No dropout: Composer does not restore the random state in the middle of a streaming epoch.
    adam_mini = fp8_ckpt() | {"optimizer": ADAM_MINI | groups, "model": {"resid_pdrop": 0.0}}
    jobs = {
        "stock": {},
        "not checkpointed": fp8_ckpt(checkpoint={"targets": "none"}),
        "as for a GPU": {
            "algorithms": [{"fp8_ckpt": {"fp8": {"fallback": "emulated"}}}],
            "callbacks": ["witness", "environment_check", {"fp8_monitor": {"interval": "1ba"}}],
            "precision": "amp_fp8",
            "model": {"init_device": "meta", "fc_type": "te", "activation_checkpointing_target": {"mptblock": 2}},
            "fsdp_config": SHARDED | {"activation_checkpointing_reentrant": True},
        },
        "bare name": {"algorithms": ["fp8_ckpt", clipping]},
        "compiled": fp8_ckpt(fp8={"backend": "none"})
        | {"compile_config": {"backend": "eager"}, "variables": {"compiled": True}},
        "adam_mini": adam_mini | {"save_folder": str(folder / "saved"), "save_interval": "2ba"},
        "resumed": adam_mini | {"load_path": str(folder / "saved" / "ep0-ba2-rank0.pt")},
        "exported": fp8_ckpt() | {"callbacks": {"hf_checkpointer": {"save_folder": ".", "save_interval": "1dur"}}},
        "stock FSDP1": FSDP1_META,
        "FSDP1": FSDP1_META | fp8_ckpt(),
        "FSDP1, not checkpointed": FSDP1_META | fp8_ckpt(checkpoint={"targets": "none"}),
        "FSDP1, adam_mini": FSDP1_META | {"optimizer": ADAM_MINI},
        "FSDP2": adam_mini | {"variables": {"ranks": 2, "fsdp": 2}, "fsdp_config": SHARDED},
    }
    return launch(foundry_python, folder, jobs)


def test_its_own_hf_checkpointer_exports_plain_weights(seen, folder):
    run, exported = seen("exported"), load_file(folder / "huggingface/ba4/model.safetensors")
    assert run["fp8_ops"]
    assert_identical({f"model.{key}": tensor for key, tensor in exported.items()}, run["weights"])


def test_without_our_names_nothing_of_ours_runs(seen):
    stock = seen("stock")
    assert stock["block_runs"] == [1, 1, 1] and stock["fp8_ops"] == 0
    assert stock["modules"] == ["composer_ext.errors", "composer_ext.foundry"]
    assert "Handover" not in stock["callbacks"]


def test_a_gpu_yaml_trains_in_fp8_on_one_device_and_recomputes_what_it_names(seen):
    run, plain = seen("as for a GPU"), seen("not checkpointed")
    assert run["block_runs"] == [2, 2, 1] and plain["block_runs"] == [1, 1, 1]
    assert run["fp8_ops"] > plain["fp8_ops"] > 0
    assert_identical(run["weights"], plain["weights"])
    assert_identical(run["start"], seen("stock")["start"])
    assert differs(run["weights"], seen("stock")["weights"])


def test_our_callbacks_run(seen):
    run = seen("as for a GPU")
    assert "EnvironmentCheck" in run["callbacks"]
    assert any(key.startswith("fp8") for key in run["logged"])


def test_the_bare_name_reaches_the_environment_check(seen):
    error = seen("bare name", fails=True)["error"]
    assert "ComposerExtError" in error and "Transformer Engine" in error


def test_compile_config_compiles_the_blocks_and_not_the_model_again(seen):
    assert seen("compiled")["graphs"] > 0 and not seen("compiled")["whole_model_compiled"]


def test_adam_mini_takes_groups_and_resumes_exactly(seen):
    run = seen("adam_mini")
    assert (96, 1) in run["second_moments"] and not any("can't tell the role" in text for text in run["warnings"])
    unmoved = [name for name, weight in run["weights"].items() if torch.equal(weight, run["start"][name])]
    assert unmoved == ["model.transformer.wpe.weight"]
    assert differs(seen("resumed")["start"], run["start"])
    assert_identical(seen("resumed")["weights"], run["weights"])


def test_meta_init_and_fsdp1(seen):
    run, plain, stock = seen("FSDP1"), seen("FSDP1, not checkpointed"), seen("stock FSDP1")
    assert run["units"] == stock["units"] > 3
    assert run["block_runs"] == [2, 2, 2] and plain["block_runs"] == [1, 1, 1] and plain["fp8_ops"] > 0
    assert_identical(run["start"], stock["start"])
    assert_identical(run["weights"], plain["weights"])


def test_adam_mini_needs_fsdp2(seen):
    assert "FSDP_VERSION=2" in seen("FSDP1, adam_mini", fails=True)["error"]
    run = seen("FSDP2")
    assert run["units"] >= 4 and run["block_runs"] == [2, 2, 2] and run["fp8_ops"] > 0
    assert (96, 1) in run["second_moments"] and differs(run["weights"], run["start"])


def test_on_transformer_engine(foundry_python, tmp_path):
    fetch("1.13.0")  # llm-foundry's pin.
    common = {"precision": "amp_fp8", "precision_config": {"amax_history_len": 7}, "model": {"fc_type": "te"}}
    jobs = {
        targets: common | {"algorithms": {"fp8_ckpt": {"check": False, "checkpoint": {"targets": targets}}}}
        for targets in ("all", "none")
    }
    seen = launch(foundry_python, tmp_path, jobs, "1.13.0")
    run, plain = seen("all"), seen("none")
    assert run["block_runs"] == [2, 2, 2] and run["histories"] == {7}
    # Four steps of three blocks with four layers: three matmuls each, and one more to recompute.
    assert (plain["fp8_gemms"], run["fp8_gemms"]) == (4 * 3 * 4 * 3, 4 * 3 * 4 * 4)
    assert_identical(run["weights"], plain["weights"])
