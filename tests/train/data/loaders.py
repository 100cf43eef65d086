"""Small loaders and data for the tests."""

import json
from pathlib import Path

import numpy as np
import tokenizers
from composer.utils import dist

from composer_ext.core.validation import validate
from composer_ext.parallel.layout import RankLayout
from composer_ext.train.config.data import LoaderConfig, TokenizerConfig
from composer_ext.train.data.build import build_loader
from composer_ext.train.data.tokenizer import build_tokenizer

KEPT = Path(__file__).parent
PROSE = "The café opened at nine.\n\nZoë ordered thé, and then more thé.  It rained.\n" * 4


def loader(
    local=None,
    *,
    batch=2,
    length=8,
    train=True,
    tokenizer="bytes",
    vocab_size=1000,
    outer=None,
    subset=-1,
    ranks=None,
    **dataset,
):
    # A loader that the garbage collector finds in a cycle waits five seconds for each worker that it has kept.
    settings = {"dataset": {"local": local and str(local), **dataset}, "persistent_workers": False, **(outer or {})}
    return build_loader(
        validate(LoaderConfig, settings),
        build_tokenizer(TokenizerConfig(name=str(tokenizer))),
        device_batch_size=batch,
        max_seq_len=length,
        vocab_size=vocab_size,
        seed=1,
        ranks=ranks or RankLayout(dist.get_world_size(), rank=dist.get_global_rank()),
        train=train,
        subset_batches=subset,
    )


def batches(spec):
    return [spec.batch_transforms(batch) for batch in spec.dataloader]


def rows(spec):
    return [[label for label in row if label >= 0] for batch in batches(spec) for row in batch["labels"].tolist()]


def all_ids(local, **settings):
    return rows(loader(local, length=2**19, train=False, **settings))[0]


def numbered_text(path, count):
    """With bytes and a length of 8, sample i reads as the number i."""
    path.write_text("".join(f"{index:07d}," for index in range(count)))
    return path


def numbers(ids):
    return [int(bytes(row[:7])) for row in ids]


def write_jsonl(path, texts):
    path.write_text("".join(json.dumps({"text": text}, ensure_ascii=False) + "\n" for text in texts), encoding="utf-8")
    return path


def write_mds(folder, samples, columns=None, **options):
    from streaming import MDSWriter

    with MDSWriter(
        out=str(folder), columns=columns or {"tokens": "ndarray:int32"}, size_limit=800, **options
    ) as writer:
        for sample in samples:
            writer.write(sample)
    return folder


def numbered_mds(folder, count, first=0, **options):
    """The same samples as `numbered_text`."""
    ids = (np.array(list(f"{index:07d},".encode()), np.int32) for index in range(first, first + count))
    return write_mds(folder, ({"tokens": row} for row in ids), **options)


def save_tokenizer(folder, vocab_size=300, bos=False):
    """A byte-level BPE, saved as transformers would."""
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator([PROSE], vocab_size, special_tokens=["<s>", "</s>"], show_progress=False)
    if bos:
        tokenizer.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 0)])
    tokenizer.enable_truncation(16)
    folder.mkdir(exist_ok=True)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder
