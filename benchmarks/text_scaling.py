"""Time and memory for some text and for ten times as much: tokenizing it, then reading one shuffled epoch."""

import argparse
import json
import multiprocessing
import os
import resource
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics

import tokenizers

PARAGRAPHS = [part for text in topics.values() for part in text.split("\n\n") if part.strip()]


def write_corpus(path: Path, megabytes: float) -> None:
    """The .txt is a single line, the hardest case for memory."""
    if path.suffix == ".txt":
        unit = " ".join(PARAGRAPHS).replace("\n", " ")
    else:
        documents = ("\n\n".join(PARAGRAPHS[at : at + 16]) for at in range(0, len(PARAGRAPHS), 16))
        unit = "".join(json.dumps({"text": text}) + "\n" for text in documents)
    with path.open("w", encoding="utf-8") as file:
        file.writelines([unit] * round(megabytes * 1e6 / 500_000))


def save_tokenizer(folder: Path) -> None:
    tokenizer = tokenizers.ByteLevelBPETokenizer()
    tokenizer.train_from_iterator(PARAGRAPHS, 8192, special_tokens=["</s>"], show_progress=False)
    tokenizer.save(str(folder / "tokenizer.json"))
    (folder / "tokenizer_config.json").write_text('{"eos_token": "</s>"}')


def measure(path: Path, tokenizer_name: str) -> tuple[float, float, float, float]:
    """Seconds to tokenize, to open the cache again and to read an epoch; then the process's peak in MiB."""
    from composer_ext.parallel.layout import RankLayout
    from composer_ext.train.config.data import DatasetConfig, LoaderConfig, TokenizerConfig
    from composer_ext.train.data.build import build_loader
    from composer_ext.train.data.tokenizer import build_tokenizer

    tokenizer = build_tokenizer(TokenizerConfig(name=tokenizer_name))
    config = LoaderConfig(dataset=DatasetConfig(local=str(path), shuffle=True))
    times = [time.perf_counter()]
    for _ in range(2):
        spec = build_loader(
            config,
            tokenizer,
            device_batch_size=8,
            max_seq_len=2048,
            vocab_size=8192,
            seed=0,
            train=True,
            ranks=RankLayout(),
        )
        times.append(time.perf_counter())
    for batch in spec.dataloader:
        spec.batch_transforms(batch)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    return times[1] - times[0], times[2] - times[1], time.perf_counter() - times[2], peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--megabytes", type=float, default=50, help="the smaller corpus; a tenth of it for BPE")
    megabytes = parser.parse_args().megabytes
    print(
        "| File | Tokenizer | MB | Tokenize, s | Reopen, s | Epoch, s | Whole process, s | Peak RSS, MiB | Growth, × |"
    )
    print("|---|---|---|---|---|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        save_tokenizer(Path(folder))
        for suffix, name, size in (
            (".txt", "bytes", megabytes),
            (".jsonl", "bytes", megabytes),
            (".jsonl", "BPE", megabytes / 10),
        ):
            totals = []
            for scale in (1, 10):
                with tempfile.TemporaryDirectory() as scratch:
                    os.environ["COMPOSER_EXT_CACHE"] = scratch
                    write_corpus(path := Path(scratch, "corpus" + suffix), size * scale)
                    start = time.perf_counter()
                    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
                        *times, peak = fresh.submit(measure, path, folder if name == "BPE" else name).result()
                    totals.append(time.perf_counter() - start)
                    times.append(totals[-1])
                    cells = [suffix, name, f"{path.stat().st_size / 1e6:.0f}", *(f"{value:.2f}" for value in times)]
                    print("|", " | ".join([*cells, f"{peak:.0f}", f"{totals[-1] / totals[0]:.1f}"]), "|", flush=True)


if __name__ == "__main__":
    main()
