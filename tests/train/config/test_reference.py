"""What scripts/make_reference.py writes is current, and editors accept what the loader accepts."""

import json
import runpy
from pathlib import Path

import pytest
import yaml
from jsonschema import Draft202012Validator

from composer_ext.train.config.load import SHIPPED

ROOT = Path(__file__).parents[3]


@pytest.fixture(scope="module")
def editor():
    schema = json.loads((SHIPPED / "schema.json").read_text(encoding="utf-8"))
    Draft202012Validator.check_schema(schema)
    return Draft202012Validator(schema)


def test_generated_files_are_current():
    generated = runpy.run_path(str(ROOT / "scripts/make_reference.py"))["generated"]()
    stale = [file.name for file, text in generated.items() if file.read_text(encoding="utf-8") != text]
    assert not stale, "Run: python scripts/make_reference.py"


@pytest.mark.parametrize("file", sorted(SHIPPED.glob("*.yaml")), ids=lambda file: file.stem)
def test_editors_accept_the_shipped_yamls(editor, file):
    editor.validate(yaml.safe_load(file.read_text(encoding="utf-8")))


@pytest.mark.parametrize(
    ("line", "valid"),
    [
        ("algorithms: [fp8_ckpt, {ema: {smoothing: 0.9}}]", True),
        ("algorithms: {fp8_ckpt: }", True),
        ("algorithms: {fp8_ckpt: {checkpoint: {targets: false}, fp8: {exclude: out_proj}}}", True),
        ("callbacks: {lr_monitor: , speed_monitor: {window_size: '${seed}'}}", True),
        ("fsdp_config: {sharding_strategy: full_shard}", True),
        ("algorithms: [fp8_ckp]", False),
        ("algorithms: {fp8_ckpt: {fp8: {backend: ta}}}", False),
        ("callbacks: {speed_monitor: {window: 1}}", False),
        ("scheduler: {name: cosine_with_warmup}", False),
        ("model: {name: mpt_causal_lm, d_modle: 8}", False),
        ("sead: 1", False),
    ],
)
def test_editors_tell_right_from_wrong(editor, line, valid):
    settings = yaml.safe_load((SHIPPED / "quickstart.yaml").read_text(encoding="utf-8"))
    assert editor.is_valid(settings | yaml.safe_load(line)) == valid
