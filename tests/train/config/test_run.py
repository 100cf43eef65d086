"""The top-level keys: each is honoured, refused or warned about."""

import subprocess
import sys

import pytest

from composer_ext.core.validation import SettingsError
from composer_ext.train.config.load import SHIPPED, load_config
from tests.expect import raises

NO_FP8 = "algorithms.fp8_ckpt=false"
CLIPPING, STOPPER = "algorithms.gradient_clipping", "callbacks.early_stopper"


def problems(*overrides):
    with pytest.raises(SettingsError) as caught:
        load_config("quickstart", overrides)
    return dict(caught.value.problems)


def test_every_mistake_is_reported_at_once_with_its_path_and_nearest_name():
    expected = {
        "max_durtion=1ba": "`max_duration`",
        "model.d_modle=8": "`d_model`",
        "optimizer.lr=fast": "'fast'",
        "max_seq_len=true": "whole number",
        "scheduler.t_warmup=100": "not a time",
        "scheduler.alpha=1": "`alpha_f`",
        "algorithms.fp8_ckpt.checkpoint.reentrant=maybe": "'maybe'",
        "algorithms.fp8_ckpt.fp8.exclud=x": "`exclude`",
        "algorithms.fp8_ckpt.fp8.recipe=rowwise": "no rowwise recipe",
        "algorithms.gradient_clipping.clipping_type=nrom": "`norm`",
        "callbacks.sped_monitor={}": "`speed_monitor`",
        "callbacks.speed_monitor.window_size=ten": "whole number",
        "callbacks.lr_monitor.interval=1": "takes none",
        "callbacks.fp8_monitor.on_nonfinite=skp": "`skip`",
        "callbacks.fp8_ckpt={}": "belongs under `algorithms`",
        "loggers.wandb.projet=x": "`project`",
        "profiler.schedule.activ=1": "`active`",
        "autoresume=true": "`save_folder`",
    }
    found = problems(*expected)
    for override, text in expected.items():
        assert text in found[override.partition("=")[0]]


@pytest.mark.parametrize(
    ("overrides", "key", "text"),
    [
        ([NO_FP8, "precision=amp_fp8"], "precision", "Add fp8_ckpt"),
        ([NO_FP8, "model.fc_type=te"], "model.fc_type", "Add fp8_ckpt"),
        ([NO_FP8, "precision_config.margin=1"], "precision_config", "Add fp8_ckpt"),
        ([NO_FP8, "callbacks=[fp8_monitor]"], "callbacks.fp8_monitor", "Add fp8_ckpt"),
        (["precision_config.margin=1"], "algorithms.fp8_ckpt.fp8.recipe", "precision_config"),
        (["icl_tasks=tasks.yaml"], "icl_tasks", "docs/llm-foundry.md"),
        (["eval_gauntlet=gauntlet.yaml"], "eval_gauntlet", "docs/llm-foundry.md"),
        (["code_paths=[mine.py]"], "code_paths", "never runs code"),
        (["tp_config.strategy=ffn"], "tp_config", "docs/llm-foundry.md"),
        (["only_hf_checkpoint=true"], "only_hf_checkpoint", "hf_checkpointer"),
        (["callbacks=[async_eval]"], "callbacks.async_eval", "docs/llm-foundry.md"),
        (["train_loader.name=text_denoising"], "train_loader.name", "docs/llm-foundry.md"),
        (["scheduler.name=inv_sqrt_with_warmup"], "scheduler.name", "docs/llm-foundry.md"),
        (["scheduler.name=cosine_warmup"], "scheduler.name", "`cosine_with_warmup`"),
        (["algorithms.gradient_clipping=null"], "algorithms.gradient_clipping.clipping_type", "required"),
        (["eval_loader=[{dataset: {local: a}}, {dataset: {local: b}}]"], "eval_loader", "`label`"),
        (["eval_loader=[{dataset: {local: a, shufle: true}}]"], "eval_loader.0.dataset.shufle", "`shuffle`"),
        (["max_duration=0ba"], "max_duration", "more than 0"),
        (["max_duration=1.5ba"], "max_duration", "whole number"),
        (["max_duration=1dur"], "max_duration", "not a time in"),
        (["device_train_microbatch_size=0.5"], "device_train_microbatch_size", "`auto`"),
        (["autoresume=true", "save_folder=a", "run_name=null"], "autoresume", "`run_name`"),
        (["autoresume=true", "save_folder=a", "save_weights_only=true"], "autoresume", "can't resume"),
        (["save_folder=runs/{runname}"], "save_folder", "`run_name`"),
        (["save_filename={batch:06d}.pt"], "save_filename", "Write `{batch}`"),
        (["save_filename={btch}.pt"], "save_filename", "`batch`"),
        ([NO_FP8, "compile_config.mdoe=default"], "compile_config", "`mode`"),
        ([NO_FP8, "compile_config.mode=max-autotun"], "compile_config", "`max-autotune`"),
        ([f"{CLIPPING}.clipping_threshold=-1"], f"{CLIPPING}.clipping_threshold", "more than 0"),
        ([f"{STOPPER}={{monitor: loss, dataloader_label: eval}}"], f"{STOPPER}.monitor", "LanguageCrossEntropy"),
        (
            [f"{STOPPER}={{monitor: LanguagePerplexity, dataloader_label: val}}"],
            f"{STOPPER}.dataloader_label",
            "`eval`",
        ),
        (["metadata.seed=1"], "metadata.seed", "flatten_metadata"),
        (["model.max_seq_len=32"], "max_seq_len", "model.max_seq_len"),
    ],
)
def test_refusals(overrides, key, text):
    found = problems(*overrides)
    assert list(found) == [key] or key.endswith("clipping_type")
    assert text in found[key]


@pytest.mark.parametrize(
    ("override", "text"),
    [
        ("icl_seq_len=8", "icl_seq_len has no effect"),
        ("device_train_batch_size=8", "device_train_batch_size has no effect"),
        ("load_weights_only=true", "without load_path"),
        ("save_interval=5ba", "No checkpoint is saved"),
        ("callbacks=[lr_monitor]", "lr_monitor go nowhere"),
        ("save_folder=runs/try#2", "`runs/try`"),
    ],
)
def test_a_key_that_cannot_take_effect_gets_a_warning(override, text):
    (warning,) = load_config("quickstart", [override]).ignored()
    assert text in warning


@pytest.mark.parametrize("name", ["quickstart", "mpt-125m", "mpt-1b", "mpt-3b", "mpt-7b"])
def test_shipped_yamls_have_fp8_on_and_take_real_data(name):
    config = load_config(SHIPPED / f"{name}.yaml")
    assert (config.fp8_ckpt.fp8.backend, config.fp8_ckpt.checkpoint.targets) == ("te", "all")
    assert config.train_loader.dataset.local == "builtin"
    assert not list(config.ignored())
    config = load_config(name, ["variables.data_local=my corpus"])
    assert config.train_loader.dataset.local == config.eval_loader.dataset.local == "my corpus"


def test_times_and_paths_as_people_type_them(monkeypatch):
    monkeypatch.setenv("HOME", "/home/me")
    typed = ["max_duration=2.5e9 tok", "eval_interval=2", "save_folder=~/runs", "load_path=s3://b/c", "run_name=7"]
    config = load_config("quickstart", typed)
    assert (config.max_duration, config.eval_interval, config.run_name) == ("2500000000tok", "2ep", "7")
    assert (config.save_folder, config.load_path) == ("/home/me/runs", "s3://b/c")


def test_fp8_ckpt_follows_the_rest_of_the_yaml():
    config = load_config("mpt-3b", ["fsdp_config.activation_checkpointing_reentrant=true", "compile_config={}"])
    assert (config.fp8_ckpt.checkpoint.reentrant, config.fp8_ckpt.compile) == (True, True)
    assert load_config("mpt-3b").fp8_ckpt.checkpoint.reentrant is False


def test_fsdp_config_alone_asks_for_checkpointing():
    assert load_config("mpt-3b", [NO_FP8]).block_options is None
    config = load_config("mpt-3b", [NO_FP8, "fsdp_config.activation_checkpointing=true"])
    assert config.fp8_ckpt is None
    assert (config.block_options.fp8.backend, config.block_options.checkpoint.targets) == ("none", "all")


def test_batch_sizes():
    config = load_config("mpt-3b")
    assert (config.device_batch_size(8), config.microbatch_size(8), config.microbatch_size(128)) == (64, 8, 4)
    with raises("batch-size", naming="global_train_batch_size=513"):
        config.device_batch_size(3)


def test_help_and_loading_a_config_import_nothing_heavy():
    script = """
import sys
import composer_ext.cli.main
assert not {"torch", "numpy", "pydantic"} & set(sys.modules), "--help would be slow"
from composer_ext.train.config.load import load_config
load_config("mpt-3b").fp8_ckpt
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
