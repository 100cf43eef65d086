"""Shards that llm-foundry writes give the batches that its own loader gives."""

import json
import subprocess

import pytest

from tests.train.data.loaders import PROSE, batches, loader, save_tokenizer, write_jsonl

pytestmark = pytest.mark.slow

WRITE_AND_READ = """
import json, pathlib
from llmfoundry.command_utils import convert_dataset_json_from_args
from llmfoundry.data import build_text_dataloader
from transformers import AutoTokenizer

convert_dataset_json_from_args("a.jsonl", "mds", "zstd", 16, "train", "tokenizer", None, "</s>")
tokenizer = AutoTokenizer.from_pretrained("tokenizer", pad_token="<s>")
dataset = {"local": "mds", "max_seq_len": 16, "eos_token_id": 1}
spec = build_text_dataloader(tokenizer, 2, dataset, True, 0, prefetch_factor=None, persistent_workers=False)
keys = ("input_ids", "labels", "sequence_id")
found = [{key: batch[key].tolist() for key in keys} for batch in spec.dataloader]
pathlib.Path("batches.json").write_text(json.dumps(found))
"""


def test_the_same_batches_from_its_shards_and_from_the_jsonl(foundry_python, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    tokenizer = save_tokenizer(tmp_path / "tokenizer")
    text = write_jsonl(tmp_path / "a.jsonl", [PROSE[: 20 + 9 * index] for index in range(12)])
    result = subprocess.run([foundry_python, "-c", WRITE_AND_READ], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    expected = json.loads((tmp_path / "batches.json").read_text())
    assert len(expected) > 4
    for local in (tmp_path / "mds", text):
        ours = batches(loader(local, length=16, tokenizer=tokenizer, eos_token_id=1))
        assert [{key: value.tolist() for key, value in batch.items()} for batch in ours] == expected
