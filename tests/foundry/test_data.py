"""Our loaders give the batches that llm-foundry's give."""

import json
import subprocess

import datasets
import pytest

from tests.train.data.chats import finetuning, write_rows
from tests.train.data.loaders import PROSE, batches, loader, save_tokenizer, write_jsonl

pytestmark = pytest.mark.slow

WRITE_AND_READ = """
import json, pathlib
from llmfoundry.command_utils import convert_dataset_json_from_args
from llmfoundry.data import build_finetuning_dataloader, build_text_dataloader
from transformers import AutoTokenizer

convert_dataset_json_from_args("a.jsonl", "mds", "zstd", 16, "train", "tokenizer", None, "</s>")
tokenizer = AutoTokenizer.from_pretrained("tokenizer", pad_token="<s>")
dataset = {"local": "mds", "max_seq_len": 16, "eos_token_id": 1}
spec = build_text_dataloader(tokenizer, 2, dataset, True, 0, prefetch_factor=None, persistent_workers=False)
keys = ("input_ids", "labels", "sequence_id")
found = [{key: batch[key].tolist() for key in keys} for batch in spec.dataloader]
pathlib.Path("batches.json").write_text(json.dumps(found))

dataset = json.loads(pathlib.Path("finetuning.json").read_text())
spec = build_finetuning_dataloader(tokenizer, 2, dataset, 0, prefetch_factor=None, persistent_workers=False)
pathlib.Path("labels.json").write_text(json.dumps([batch["labels"].tolist() for batch in spec.dataloader]))
"""


def test_the_same_batches_from_its_shards_from_text_and_from_prompts(foundry_python, tmp_path, monkeypatch):
    monkeypatch.setenv("HF_HOME", str(tmp_path / "hf"))
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("MAX_NUM_PROC", "1")
    tokenizer = save_tokenizer(tmp_path / "tokenizer")
    text = write_jsonl(tmp_path / "a.jsonl", [PROSE[: 20 + 9 * index] for index in range(12)])
    pairs = write_rows(tmp_path / "pairs.jsonl", [{"q": PROSE[:size], "a": PROSE[size:30]} for size in (4, 9, 12, 20)])
    examples = {"hf_name": "json", "hf_kwargs": {"data_files": str(pairs)}, "split": "train", "shuffle": False}
    examples |= {"max_seq_len": 32, "decoder_only_format": True, "preprocessing_fn": {"prompt": "q", "response": "a"}}
    (tmp_path / "finetuning.json").write_text(json.dumps(examples))
    result = subprocess.run([foundry_python, "-c", WRITE_AND_READ], cwd=tmp_path, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    expected = json.loads((tmp_path / "batches.json").read_text())
    assert len(expected) > 4
    for local in (tmp_path / "mds", text):
        ours = batches(loader(local, length=16, tokenizer=tokenizer, eos_token_id=1))
        assert [{key: value.tolist() for key, value in batch.items()} for batch in ours] == expected

    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "ours")
    ours = batches(finetuning(batch=2, length=32, tokenizer=tokenizer, **examples))
    assert [batch["labels"].tolist() for batch in ours] == json.loads((tmp_path / "labels.json").read_text())
