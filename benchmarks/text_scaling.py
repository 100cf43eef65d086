"""Time and memory for some data and for ten times as much: tokenizing it, then reading one shuffled epoch."""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from itertools import cycle, islice
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import datasets  # noqa: F401  Imported before the measurements, as everything else is.
import pyarrow
import pyarrow.parquet
import tokenizers

from composer_ext.parallel.layout import RankLayout
from composer_ext.train.config.data import LoaderConfig, TokenizerConfig
from composer_ext.train.data.build import build_loader
from composer_ext.train.data.tokenizer import Tokenizer, build_tokenizer

PARAGRAPHS = [part for text in topics.values() for part in text.split("\n\n") if part.strip()]
TEMPLATE = (
    "{% for m in messages %}{{ m.role }}\n{{ m.content }}</s>\n{% endfor %}{{ 'assistant\n' if add_generation_prompt }}"
)
# The file, its tokenizer, and its size as a share of --megabytes.
CASES = (
    ("a.txt", "bytes", 1),
    ("a.json", "bytes", 1),
    ("a.jsonl.zst", "bytes", 1),
    ("a.parquet", "bytes", 1),
    ("a.jsonl", "BPE", 0.5),
    ("chats.jsonl", "BPE", 0.1),
)


def records(megabytes: float, chats: bool) -> Iterator[dict[str, Any]]:
    paragraphs, size = cycle(PARAGRAPHS), 0
    while size < megabytes * 1e6:
        parts = list(islice(paragraphs, 4 if chats else 16))
        size += sum(map(len, parts))
        messages = [{"role": role, "content": part} for role, part in zip(cycle(("user", "assistant")), parts)]
        yield {"messages": messages} if chats else {"text": "\n\n".join(parts)}


def write_corpus(path: Path, megabytes: float) -> None:
    """The .txt and the .json are a single line and the .parquet one row group, the hardest cases for memory."""
    rows = list(records(megabytes, path.stem == "chats"))
    if path.suffix == ".parquet":
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), path, use_dictionary=False)
    elif path.suffix == ".txt":
        path.write_text(" ".join(row["text"].replace("\n", " ") for row in rows), encoding="utf-8")
    else:
        text = json.dumps(rows) if path.suffix == ".json" else "\n".join(map(json.dumps, rows))
        with pyarrow.output_stream(str(path)) as file:  # It compresses by the suffix.
            file.write(text.encode())


def save_tokenizer(folder: Path) -> None:
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(PARAGRAPHS, 8192, special_tokens=["</s>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"eos_token": "</s>", "chat_template": TEMPLATE, "tokenizer_class": "PreTrainedTokenizerFast"}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))


def measure(path: Path, tokenizer: Tokenizer) -> tuple[float, float, float]:
    """Seconds, the CPU seconds of this process and its workers, and the largest one's peak in MiB."""
    settings: dict[str, Any] = {"dataset": {"local": str(path), "shuffle": True}}
    if path.stem == "chats":
        settings["name"] = "finetuning"
        settings["dataset"] |= {"packing_ratio": "auto", "target_responses": "all"}
    start = time.perf_counter()
    sizes = {"device_batch_size": 8, "max_seq_len": 2048, "vocab_size": 8192}
    spec = build_loader(LoaderConfig(**settings), tokenizer, **sizes, seed=0, train=True, ranks=RankLayout())
    for batch in spec.dataloader:
        spec.batch_transforms(batch)
    used = [resource.getrusage(whose) for whose in (resource.RUSAGE_SELF, resource.RUSAGE_CHILDREN)]
    peak = max(it.ru_maxrss for it in used) / 1024
    return time.perf_counter() - start, sum(it.ru_utime + it.ru_stime for it in used), peak


def in_fresh_process(function: Any, *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as fresh:
        return fresh.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=10, help="of text in the smaller corpus; less for BPE")
    megabytes = parser.parse_args().megabytes
    print("| File | Tokenizer | Text, MB | Seconds | CPU seconds | Peak RSS, MiB |\n|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        in_fresh_process(save_tokenizer, Path(folder))
        for file, name, share in CASES:
            tokenizer = build_tokenizer(TokenizerConfig(name=folder if name == "BPE" else name))
            for size in (share * megabytes, 10 * share * megabytes):
                with tempfile.TemporaryDirectory() as scratch:
                    os.environ["COMPOSER_EXT_CACHE"] = scratch
                    in_fresh_process(write_corpus, path := Path(scratch, file), size)
                    seconds, cpu_seconds, peak = in_fresh_process(measure, path, tokenizer)
                print(f"| {file} | {name} | {size:g} | {seconds:.2f} | {cpu_seconds:.2f} | {peak:.0f} |", flush=True)


if __name__ == "__main__":
    main()
