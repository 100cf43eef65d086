import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from composer_ext.errors import ComposerExtError, UsageError
from composer_ext.train.config.load import load_config, parse_override, read_yaml
from composer_ext.train.config.overrides import with_value
from tests.expect import raises

CLIPPING = {"clipping_type": "norm", "clipping_threshold": 1.0}


@pytest.mark.parametrize(
    ("text", "value"),
    [
        ("1e-4", 1e-4),
        ("12", 12),
        ("off", False),
        ("", None),
        ("null", None),
        ("'007'", "007"),
        ("[0.9,0.95]", [0.9, 0.95]),
        ("{ffn: all}", {"ffn": "all"}),
        ("s3://bucket/a=b", "s3://bucket/a=b"),
        ("my data/part #2: [é].txt", "my data/part #2: [é].txt"),
        ("{run_name}/checkpoints", "{run_name}/checkpoints"),
        ("*.out_proj", "*.out_proj"),
        ("[old] runs/a.txt", "[old] runs/a.txt"),
    ],
)
def test_values(text, value):
    assert parse_override(f"a.b[0]={text}") == (("a", "b", "0"), value)


@pytest.mark.parametrize("override", ["seed", "=1", "a..b=1", "a=[1", "a='b", "a={b:1}", "a=${b"])
def test_a_malformed_override_is_wrong_usage(override):
    with pytest.raises(UsageError) as caught:
        parse_override(override)
    assert override in str(caught.value)


@pytest.mark.parametrize(
    "written",
    [
        "[fp8_ckpt, {gradient_clipping: CLIPPING}]",
        "{fp8_ckpt: , gradient_clipping: CLIPPING}",
        "[{fp8_ckpt: {}, gradient_clipping: CLIPPING}]",
    ],
)
def test_an_override_reaches_into_every_form_of_algorithms(tmp_path, written):
    (tmp_path / "run.yaml").write_text(f"algorithms: {written.replace('CLIPPING', json.dumps(CLIPPING))}")
    settings = read_yaml(tmp_path / "run.yaml", ["algorithms.fp8_ckpt.checkpoint.reentrant=true"])
    assert settings["algorithms"] == {"fp8_ckpt": {"checkpoint": {"reentrant": True}}, "gradient_clipping": CLIPPING}


def test_a_list_of_algorithms_adds_and_false_removes():
    written = read_yaml("quickstart")["algorithms"]
    assert read_yaml("quickstart", ["algorithms=[fp8_ckpt,ema]"])["algorithms"] == {**written, "ema": {}}
    assert read_yaml("quickstart", ["algorithms.fp8_ckpt=false"])["algorithms"] == {"gradient_clipping": CLIPPING}
    assert read_yaml("quickstart", ["algorithms=[]"])["algorithms"] == {}


def test_overrides_apply_in_order_and_before_references():
    config = load_config("mpt-125m", ["variables.max_seq_len=64", "optimizer.betas.1=0.5", "seed=1", "seed=2"])
    assert (config.model.max_seq_len, config.optimizer.betas, config.seed) == (64, (0.9, 0.5), 2)


@pytest.mark.parametrize(
    ("override", "id", "naming"),
    [
        ("variables.data_locl=corpus", "settings", "`data_local`"),
        ("data_local=corpus", "settings", "`variables.data_local`"),
        ("optimizer.betas.2=0.5", "override-path", "optimizer.betas.2"),
        ("model.max_seq_len.x=1", "override-path", "model.max_seq_len.x"),
        ("algorithms=[ema,ema]", "settings", "algorithms.ema"),
    ],
)
def test_an_override_that_would_do_nothing_is_refused(override, id, naming):
    with raises(id, naming):
        load_config("quickstart", [override])


PIECES = [*"[]{},:='\"#&*!|>-.?\\ \t\n0a", "${", "oc.env:", "null", "seed", "!!int ", "<<: ", ": ", "1e3", "???"]
TYPED = st.text() | st.lists(st.sampled_from(PIECES)).map("".join)
KEYS = st.sampled_from(
    [
        *("seed", "model", "model.name", "algorithms", "algorithms.fp8_ckpt", "algorithms.fp8_ckpt.checkpoint.keep"),
        *("scheduler", "scheduler.name", "scheduler.t_warmup", "callbacks", "eval_loader", "variables", "profiler"),
        *("max_duration", "optimizer.betas[0]", "device_train_microbatch_size", "metadata", "fsdp_config"),
    ]
)
VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text("abc xyz#:[", max_size=8),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from(["a", "name", "ema"]), inner),
    max_leaves=6,
)


@given(TYPED, TYPED)
def test_any_text_gives_a_value_or_our_error(key, text):
    for override in (f"{key}={text}", f"key={text}", text):
        try:
            keys, _ = parse_override(override)
        except ComposerExtError as error:
            assert error.problem and error.fix
        else:
            assert keys and all(keys)


@given(KEYS, TYPED | VALUES.map(json.dumps))
def test_any_override_gives_a_config_or_our_error(key, text):
    try:
        assert load_config("quickstart", [f"{key}={text}"]).global_train_batch_size == 16
    except ComposerExtError as error:
        assert error.problem and error.fix


@given(VALUES)
def test_a_value_written_as_json_arrives_where_it_was_sent(value):
    keys, parsed = parse_override(f"a.b={json.dumps(value)}")
    assert with_value({"a": {"c": 1}}, keys, parsed) == {"a": {"c": 1, "b": value}}
