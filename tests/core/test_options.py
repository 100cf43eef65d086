"""The options of fp8_ckpt, and the validation that every section shares."""

import pickle

import pytest

from composer_ext.core.options import Options
from composer_ext.core.validation import SettingsError, validate
from tests.expect import refuses


def problems(given):
    with pytest.raises(SettingsError) as caught:
        validate(Options, given)
    return dict(caught.value.problems)


def test_defaults_and_empty_sections():
    options = validate(Options, {"fp8": None, "checkpoint": None})
    assert options.model_dump() == validate(Options, None).model_dump()
    assert (options.fp8.backend, options.fp8.recipe, options.checkpoint.targets) == ("te", "tensorwise", "all")


@pytest.mark.parametrize(
    ("written", "read"),
    [(False, "none"), ("off", "none"), ("First-2, 5", ["first-2", 5]), ({"ffn": True}, {"ffn": "all"}), ([], "none")],
)
def test_targets_as_people_write_them(written, read):
    assert validate(Options, {"checkpoint": {"targets": written}}).checkpoint.targets == read


@pytest.mark.parametrize(
    ("backend", "compile", "keywords"),
    [
        ("te", "auto", None),
        ("torchao", "auto", {}),
        ("torchao", False, None),
        ("te", {"dynamic": True}, {"dynamic": True}),
    ],
)
def test_compile(backend, compile, keywords):
    assert validate(Options, {"fp8": {"backend": backend}, "compile": compile}).compile_keywords == keywords


@pytest.mark.parametrize(
    ("given", "key", "naming"),
    [
        ({"fp8": {"backend": "torchoa"}}, "fp8.backend", "`torchao`"),
        ({"fp8": {"recipe": "delayed", "fallback": "emulated"}}, "fp8.recipe", "fallback: emulated"),
        ({"fp8": {"backend": "torchao", "cache_weights": True}}, "fp8.cache_weights", "backend: torchao"),
        ({"fp8": {"all_gather": True}}, "fp8.all_gather", "torchao"),
        ({"fp8": {"start": "5ba", "stop": "5ba"}}, "fp8.stop", "5ba"),
        ({"fp8": {"start": 5}}, "fp8.start", "`5`"),
        ({"fp8": "te"}, "fp8", "'te'"),
        ({"checkpoint": {"keep": "matmuls"}}, "checkpoint.keep", "matmuls"),
        ({"checkpoint": {"keep": "atention"}}, "checkpoint.keep", "`attention`"),
        ({"checkpoint": {"targets": "none", "offload": True}}, "checkpoint.offload", "none"),
        ({"checkpoint": {"targets": {"ffn": "lst-2"}}}, "checkpoint.targets", "`last-N`"),
        ({"compile": {"mdoe": "default"}}, "compile", "`mode`"),
        ({"budget": 70}, "budget", "70"),
        ({"check": {"wave": []}}, "check.wave", "`waive`"),
        ({"reentrant": True}, "reentrant", "`checkpoint.reentrant`"),
    ],
)
def test_each_mistake_has_its_path(given, key, naming):
    with refuses(key, naming=naming):
        validate(Options, given)


def test_a_conflict_is_reported_beside_a_wrong_type_and_an_unknown_key():
    given = {"fp8": {"exclude": 3, "recipe": "rowwise"}, "checkpoint": {"keep": "matmuls", "ofload": True}}
    assert set(problems(given)) == {"fp8.exclude", "fp8.recipe", "checkpoint.keep", "checkpoint.ofload"}


def test_a_wrong_value_causes_no_conflict_through_its_default():
    given = {"fp8": {"backend": "torchoa", "recipe": "rowwise"}, "checkpoint": {"keep": "matmuls"}}
    assert set(problems(given)) == {"fp8.backend"}


def test_updated_keeps_what_was_given_and_only_that():
    options = validate(Options, {"fp8": {"backend": "none", "exclude": "a"}}).updated({"fp8": {"backend": "emulated"}})
    assert options.given() == {"fp8": {"backend": "emulated", "exclude": ["a"]}}


def test_the_error_names_the_yaml_path_and_can_cross_processes():
    with pytest.raises(SettingsError) as caught:
        validate(Options, {"blocs": "Block"}, "algorithms.fp8_ckpt")
    copy = pickle.loads(pickle.dumps(caught.value))
    assert copy.id == "settings" and "algorithms.fp8_ckpt.blocs" in str(copy) and "`blocks`" in str(copy)
