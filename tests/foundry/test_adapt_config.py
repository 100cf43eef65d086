"""The plug-in's own logic, which needs no llm-foundry."""

import copy
import tomllib
from importlib.metadata import EntryPoint
from pathlib import Path

import pytest
import torch

from composer_ext.foundry import adapt_config
from composer_ext.optim.bare_parameters import AdamMini
from tests.expect import raises, warns

GPU_YAML = {
    "precision": "amp_fp8",
    "compile_config": {"mode": "default"},
    "model": {"name": "mpt_causal_lm", "fc_type": "te", "activation_checkpointing_target": {"mptblock": "last-2"}},
    "fsdp_config": {"activation_checkpointing": True, "activation_checkpointing_reentrant": True},
    "optimizer": {"name": "decoupled_adamw"},
}


@pytest.mark.parametrize("algorithms", [None, {"gradient_clipping": {}}, ["gradient_clipping", 3, ["x"]], "x"])
def test_a_config_without_our_names_is_untouched(algorithms):
    config = GPU_YAML | {"algorithms": algorithms, "callbacks": ["lr_monitor"]}
    before = copy.deepcopy(config)
    assert adapt_config(config) is config and config == before


@pytest.mark.parametrize("algorithms", ["fp8_ckpt", ["fp8_ckpt"], [{"fp8_ckpt": {}}], {"fp8_ckpt": None}])
@pytest.mark.parametrize(("gpu", "precision"), [(True, "amp_bf16"), (False, "fp32")])
def test_fp8_ckpt_takes_over_what_the_script_would_do(algorithms, gpu, precision, monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: gpu)
    adapted = adapt_config(GPU_YAML | {"algorithms": algorithms, "precision_config": {"amax_history_len": 4}})
    assert adapted["algorithms"]["fp8_ckpt"] == {
        "fp8": {"recipe": "delayed"},
        "checkpoint": {"reentrant": True, "targets": {"block": "last-2"}},
        "compile": {"mode": "default"},
    }
    assert adapted["precision"] == precision and adapted["model"]["fc_type"] == {"name": "torch"}
    assert not {"compile_config", "precision_config"} & adapted.keys()
    assert adapted["callbacks"] == {"composer_ext_handover": {"precision_config": {"amax_history_len": 4}}}


def test_adapting_twice_changes_nothing():
    """The script logs the adapted config, and people launch from that."""
    once = adapt_config(GPU_YAML | {"algorithms": ["fp8_ckpt"], "precision_config": {"amax_history_len": 4}})
    assert adapt_config(once) == once


def test_false_turns_fp8_ckpt_off():
    assert adapt_config(GPU_YAML | {"algorithms": {"fp8_ckpt": False}}) == GPU_YAML | {"algorithms": {}}


@pytest.mark.parametrize(
    ("options", "model", "id", "naming"),
    [
        ({"chekpoint": {}}, {}, "settings", "algorithms.fp8_ckpt.chekpoint"),
        (
            {},
            {"fc_type": {"name": "te", "fuse_wgrad_accumulation": True}},
            "fc-type-keywords",
            "fuse_wgrad_accumulation",
        ),
        ({"fp8": {"backend": "torchao"}}, {"ffn_config": {"ffn_type": "te_ln_mlp"}}, "te-layers-need-te", "te_ln_mlp"),
        (
            {"fp8": {"fallback": "emulated"}},
            {"ffn_config": {"ffn_type": "te_ln_mlp"}},
            "te-layers-need-te",
            "te_ln_mlp",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused(options, model, id, naming):
    with raises(id, naming):
        adapt_config({"algorithms": {"fp8_ckpt": options}, "model": model})


def test_tensor_parallelism_is_refused():
    with raises("tensor-parallel"):
        adapt_config({"algorithms": ["fp8_ckpt"], "tp_config": {"strategy": "ffn", "tensor_parallel_degree": 2}})


@pytest.mark.parametrize(
    ("key", "value"), [("cp_config", {"context_parallel_degree": 2}), ("save_in_background", True)]
)
def test_a_key_of_our_own_script_is_refused_unless_it_is_off(key, value):
    with raises("needs-our-script", naming=key):
        adapt_config({"algorithms": ["fp8_ckpt"], key: value})
    assert key not in adapt_config({"algorithms": ["fp8_ckpt"], key: None})


def test_adam_mini_from_bare_parameters():
    layer = torch.nn.Linear(2, 2)
    with raises("adam-mini-needs-model"):
        AdamMini(layer.parameters()).step()
    with raises("settings", naming="`betas`"):
        AdamMini(layer.parameters(), beta=0.9)
    with raises("adam-mini-group-keys", naming="whole_v"):
        AdamMini([{"params": layer.parameters(), "whole_v": True}])
    with warns("adam-mini-decay-unused"):
        AdamMini([{"params": layer.parameters(), "weight_decay": 0.5}])


def test_every_entry_point_loads():
    groups = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]["entry-points"]
    points = [EntryPoint(name, value, group) for group, names in groups.items() for name, value in names.items()]
    assert {"fp8_ckpt", "fp8_monitor", "environment_check", "adam_mini"} <= {p.name for p in points if p.load()}
