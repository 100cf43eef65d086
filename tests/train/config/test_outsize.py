"""Input far past any real config is refused, without the slow work that it would cause."""

import pytest

from composer_ext.core import validation
from composer_ext.train.build import build_trainer
from composer_ext.train.config.load import SHIPPED, load_config
from tests.expect import raises, refuses
from tests.train.small import NO_FP8, small

CLEAN = (SHIPPED / "quickstart.yaml").read_text(encoding="utf-8")


@pytest.fixture
def load(tmp_path):
    def load(added, *overrides):
        (tmp_path / "run.yaml").write_text(CLEAN + added, encoding="utf-8")
        return load_config(tmp_path / "run.yaml", overrides)

    return load


@pytest.mark.parametrize(
    "value",
    [
        "${" * 100_000 + "a" + "}" * 100_000,
        "${oc.env:A," + "[" * 100_000 + "}",
        "${oc.env:A," + "a: 1 " * 100_000 + "}",
    ],
    ids=["nested", "brackets", "long"],
)
def test_references_that_are_slow_to_parse_never_reach_the_parser(load, monkeypatch, value):
    with raises("yaml-limits"):
        load("", f"metadata.a=#{value}")
    monkeypatch.delattr("composer_ext.train.config.syntax.OmegaConf")
    with raises("yaml-limits"):
        load(f"metadata: {{a: '{value}'}}\n")


@pytest.mark.parametrize(("section", "indent"), [("", ""), ("fsdp_config:\n", "  ")], ids=["top", "within"])
def test_only_the_first_of_many_unknown_keys_get_a_hint(load, monkeypatch, section, indent):
    hints = []
    monkeypatch.setattr(validation, "did_you_mean", lambda name, _: hints.append(name) or "")
    with raises("settings", naming="key0:"):
        load(section + "".join(f"{indent}key{index}: 1\n" for index in range(1000)))
    assert 0 < len(hints) < 500


def test_a_section_of_free_keys_may_have_many(load):
    assert len(load("metadata:\n" + "".join(f"  key{index}: 1\n" for index in range(300))).metadata) == 300


@pytest.mark.parametrize(
    ("override", "key"),
    [
        ("model.vocab_size=99999999999999", "model.vocab_size"),
        ("model.n_layers=1000000000", "model.n_layers"),
        ("model.d_model=8000000000000", "model.d_model"),
        ("model.expansion_ratio=.inf", "model"),
    ],
)
def test_a_size_that_no_cluster_holds_is_refused(load, override, key):
    with refuses(key):
        load("", override)


def test_a_model_too_large_for_this_host_is_refused():
    with raises("model-too-large", naming="wte.weight"):
        build_trainer(small(NO_FP8, "model.vocab_size=900000000", "model.d_model=65536"))


@pytest.mark.parametrize("override", ["loggers=null", "loggers.wandb=false", "loggers.wandb.project=other"])
def test_a_variable_outlives_its_last_use(load, override):
    config = load("project: mine\nloggers: {wandb: {project: '${project}'}}\n", override, "project=yours")
    assert config.variables["project"] == "yours"
