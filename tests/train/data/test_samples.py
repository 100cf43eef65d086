"""From samples to batches. The literal values are what the first release gave."""

import numpy as np
import pytest
import torch
from composer.core import DataSpec

from composer_ext.train.data.collate import collate, count_tokens
from composer_ext.train.data.corpus import digest
from composer_ext.train.data.source import SampleFormat
from tests.expect import warns
from tests.train.data.loaders import batches, loader, write_jsonl, write_mds

NO = -100


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("COMPOSER_EXT_CACHE", str(tmp_path / "cache"))
    (folder := tmp_path / "data").mkdir()
    (folder / "train-10.txt").write_text("abcdef")
    write_jsonl(folder / "train-2.jsonl", ["gh", "ijklm"])
    (folder / "train_3.txt").write_text("nopq")
    write_jsonl(folder / "val.jsonl", ["rs", "tuv"])
    return folder


def contents(spec):
    """Each key's rows over the epoch, and each batch's two token counts."""
    found = {"identity": spec.dataloader.dataset.identity, "counts": []}
    for batch in batches(spec):
        for key, value in batch.items():
            assert isinstance(value, list) or value.dtype == torch.int64
            found.setdefault(key, []).extend(value if isinstance(value, list) else value.tolist())
        found["counts"].append([spec.get_num_tokens_in_batch(batch, kind) for kind in ("total", "loss_generating")])
    return found


def test_shuffled_text_and_its_cache_are_as_released(folder):
    ids = [[105, 106, 107, 108, 109], [97, 98, 99, 100, 101], [0, 110, 111, 112, 113], [102, 0, 103, 104, 0]]
    assert contents(loader(folder, length=5, split="train", shuffle=True, eos_token_id=0)) == {
        "identity": "f1b4c0c3b4b132204de6e175b67fa8cf",
        "input_ids": ids,
        "labels": ids,
        "sequence_id": [[0, 0, 0, 0, 0], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1], [0, 0, 1, 1, 1]],
        "counts": [[10, 8], [10, 8]],
    }
    key = digest(["bytes", *(str(folder / name) for name in ("train-10.txt", "train-2.jsonl", "train_3.txt"))])
    assert (folder.parent / "cache" / "tokens" / f"{key}.tokens").exists()


@pytest.mark.parametrize(
    ("key", "sequence_id"),
    [("eos_token_id", [[0, 0, 0, 1, 1], [0, 0, 1, 1, 1]]), ("bos_token_id", [[0, 0, 1, 1, 1], [0, 1, 1, 1, 1]])],
)
def test_padded_text_is_as_released(folder, key, sequence_id):
    found = contents(loader(folder, length=5, split="val", train=False, **{key: 0}))
    assert found.pop("target_counts") == [4, 1]
    assert found == {
        "identity": "0afc23ab30eda26b1295c3a51d9c1ef6",
        "input_ids": [[114, 115, 0, 116, 117], [118, 0, 0, 0, 0]],
        "labels": [[114, 115, 0, 116, 117], [118, 0, NO, NO, NO]],
        "sequence_id": sequence_id,
        "lengths": [5, 2],
        "counts": [[7, 5]],
    }


def test_cut_and_padded_shards_are_as_released(tmp_path):
    rows = ([1, 2, 0, 3, 4, 5, 6], [7, 0], [8], [0, 9, 9])
    write_mds(tmp_path / "mds", ({"tokens": np.array(row, np.int32)} for row in rows))
    with warns("row-length-differs"):
        found = contents(loader(tmp_path / "mds", length=5, eos_token_id=0))
    assert found.pop("target_counts") == [4, 1, 0, 2]
    assert found == {
        "identity": "4de6621041594580d13d306a82be307c",
        "input_ids": [[1, 2, 0, 3, 4], [7, 0, 0, 0, 0], [8, 0, 0, 0, 0], [0, 9, 9, 0, 0]],
        "labels": [[1, 2, 0, 3, 4], [7, 0, NO, NO, NO], [8, NO, NO, NO, NO], [0, 9, 9, NO, NO]],
        "sequence_id": [[0, 0, 0, 1, 1], [0, 0, 1, 1, 1], [0, 0, 0, 0, 0], [0, 1, 1, 1, 1]],
        "lengths": [5, 2, 1, 3],
        "counts": [[7, 5], [4, 2]],
    }


def masked_samples():
    """Three tokens to learn, then none, then four, in rows of 6, 6 and 5 real tokens."""
    masks = ([0, 0, 0, 1, 1, 1], [1, 0, 0, 0, 0, 0], [1, 1, 1, 1, 1, 0])
    plain = [SampleFormat(6, None, None).sample(np.arange(first, 7)) for first in (0, 1, 2)]
    return [sample._replace(loss_mask=np.array(mask, bool)) for sample, mask in zip(plain, masks, strict=True)]


def test_token_counts_follow_the_mask_and_read_no_tensor():
    batch = collate(masked_samples())
    assert (batch["input_ids"][0].tolist(), batch["labels"][0].tolist()) == ([0, 1, 2, 3, 4, 5], [NO, NO, NO, 3, 4, 5])
    batch |= {key: batch[key].to("meta") for key in ("input_ids", "labels")}  # Reading one of these raises.
    counts = [tuple(count_tokens(part).values()) for part in (batch, *DataSpec([batch]).split_batch(batch, 1))]
    assert counts == [(17, 7), (6, 3), (6, pytest.approx(0, abs=1e-19)), (5, 4)]
