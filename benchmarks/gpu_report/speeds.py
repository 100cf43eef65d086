"""MPT-3B's speed on one device: ours and the peers', each at several microbatch sizes."""

import json
import math
import os
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.gpu_report import markdown
from benchmarks.gpu_report.children import run_module
from composer_ext.core.fp8.abilities import BACKENDS
from composer_ext.core.sizes import format_size

_FOUNDRY_PYTHON = "COMPOSER_EXT_FOUNDRY_PYTHON"
# No child may take more, so that one that hangs leaves time for the next.
_MOST_SECONDS = 240
_GOAL = (
    "The goal on one H100 is 36,700: 1.5 times the 24,142 that llm-foundry publishes for bf16, and 1.2 times its "
    "30,586 for FP8."
)
_COLUMNS = ("Run", "Microbatch", "Tokens/s", "Spread", "Peak memory", "Predicted peak", "Predicted / measured", "Loss")


@dataclass(frozen=True)
class Size:
    width: int
    heads: int
    layers: int
    length: int
    vocabulary: int
    batch: int
    microbatches: tuple[int, ...]
    """The first is the YAML's."""

    @property
    def overrides(self) -> list[str]:
        model = {"d_model": self.width, "n_heads": self.heads, "n_layers": self.layers, "vocab_size": self.vocabulary}
        run = [f"max_seq_len={self.length}", f"global_train_batch_size={self.batch}"]
        return [*(f"model.{key}={value}" for key, value in model.items()), *run]


# A step is one GPU's share of the YAML's batch on eight.
FULL_SIZE = Size(2560, 20, 32, 2048, 50368, batch=64, microbatches=(8, 4, 16))
MINIATURE = Size(64, 2, 2, 32, 256, batch=4, microbatches=(2, 4))


@dataclass
class Speeds:
    size: Size
    recipes: Sequence[tuple[str, str]]
    """Each backend and recipe that runs here."""
    overrides: Sequence[str]
    hide_te: bool
    rows: list[dict[str, Any]] = field(default_factory=list)
    profile: dict[str, Any] | None = None
    logs: dict[str, str] = field(default_factory=dict)

    def measure_ours(self, end: float, only_as_shipped: bool = False) -> Iterator[None]:
        """The YAML as it ships comes first. This yields after each child."""
        backends = [backend for backend, recipe in self.recipes if recipe == "tensorwise"]
        if self.size is not MINIATURE:  # Emulation's speed says nothing of FP8's.
            backends = [backend for backend in backends if not BACKENDS[backend].is_emulation]
        if not backends:
            self.rows.append({"name": "ours", "status": "not run: no FP8 backend runs here"})
            yield
        shipped, *other_sizes = self.size.microbatches
        for backend in backends:  # If the first one's kernels fail, go on with the next.
            works = self._ours(backend, "tensorwise", shipped, end)
            yield
            if works:
                break
        else:
            return
        if only_as_shipped:
            return
        runs = [(backend, "delayed", shipped)] if (backend, "delayed") in self.recipes else []
        runs += [(backend, "tensorwise", microbatch) for microbatch in other_sizes]
        runs += [(other, "tensorwise", shipped) for other in backends[backends.index(backend) + 1 :]]
        for run in runs:
            self._ours(*run, end)
            yield

    def measure_peers(self, end: float) -> Iterator[None]:
        real = {backend for backend, _ in self.recipes if not BACKENDS[backend].is_emulation}
        no_te = None if "te" in real else "Transformer Engine does not run here"
        no_torchao = None if "torchao" in real or self.size is MINIATURE else "torchao's FP8 does not run here"
        foundry = os.environ.get(_FOUNDRY_PYTHON, "")
        no_foundry = None if foundry else f"{_FOUNDRY_PYTHON} is not set"
        peers = [
            ("TE by hand, delayed", "te-by-hand", "delayed", no_te),
            ("TE by hand, tensorwise", "te-by-hand", "tensorwise", no_te),
            ("torchao as in torchtitan, tensorwise", "torchtitan", "tensorwise", no_torchao),
            ("llm-foundry, `te_ln_mlp`, delayed", "llm-foundry", "delayed", no_foundry or no_te),
            ("llm-foundry, bf16", "llm-foundry", "bf16", no_foundry),
        ]
        sizes = [f"--{key}={value}" for key, value in vars(self.size).items() if key != "microbatches"]
        for name, peer, recipe, obstacle in peers:
            if obstacle:
                self.rows.append({"name": name, "status": f"not run: {obstacle}"})
            else:
                arguments = [peer, recipe, *sizes, "--microbatches", *self.size.microbatches]
                self._child(name, "peer_training", arguments, end, foundry if peer == "llm-foundry" else sys.executable)
            yield

    def _ours(self, backend: str, recipe: str, microbatch: int, end: float) -> bool:
        fp8 = [f"algorithms.fp8_ckpt.fp8.backend={backend}", f"algorithms.fp8_ckpt.fp8.recipe={recipe}"]
        overrides = [*self.size.overrides, *fp8, f"device_train_microbatch_size={microbatch}", *self.overrides]
        arguments = ["mpt-3b", *overrides, *([] if self.profile else ["--profile"])]
        before = len(self.rows)
        self._child(f"ours, {backend}, {recipe}", "our_training", arguments, end, sys.executable, microbatch=microbatch)
        return self.rows[before]["status"] == "ok"

    def _child(self, name: str, module: str, arguments: list[Any], end: float, python: str, **known: Any) -> None:
        known["name"], seconds = name, min(end - time.monotonic(), _MOST_SECONDS)
        if seconds < 10:
            self.rows.append(known | {"status": "not run: the time was up"})
            return
        print(f"Measuring {name}", file=sys.stderr)
        with tempfile.TemporaryDirectory() as folder:
            (results := Path(folder, "results.jsonl")).touch()
            ending = run_module(f"{__package__}.{module}", [results, *arguments], seconds, self.hide_te, python)
            found = [known | json.loads(line) for line in results.read_text(encoding="utf-8").splitlines()]
        for line in found:
            if "profile" in line:
                self.profile = line
                self.logs[f"What {name} printed"] = ending.output[-8000:]
            else:
                self.rows.append(line if math.isfinite(line.get("loss", 0)) else line | {"status": "FAILED"})
        if ending.status != 0 or not found:
            status = f"stopped after {seconds:.0f} s" if ending.status is None else "FAILED"
            self.rows.append(known | {"status": status})
            self.logs[f"Row {len(self.rows)}, {name}: {status}"] = ending.output[-5000:]

    @property
    def fine(self) -> bool:
        return bool(self._best(ours=True)) and all(row["status"] != "FAILED" for row in self.rows)

    def _best(self, ours: bool) -> dict[str, Any] | None:
        rows = [row for row in self.rows if row["status"] == "ok" and row["name"].startswith("ours") == ours]
        return max(rows, key=lambda row: row["tokens_per_second"], default=None)

    def lines(self) -> list[str]:
        size = self.size
        lines = [f"Width {size.width}, {size.layers} blocks, {size.batch} × {size.length} tokens a step.", ""]
        lines += markdown.table(_COLUMNS, map(_cells, self.rows))
        if ours := self._best(ours=True):
            speed = ours["tokens_per_second"]
            verdict = [f"Our best is {speed:,.0f} tokens a second ({ours['name']}, microbatch {ours['microbatch']})."]
            if peer := self._best(ours=False):
                verdict.append(f"That is {speed / peer['tokens_per_second']:.2f}× the best peer's ({peer['name']}).")
            lines += [" ".join([*verdict, _GOAL] if size is FULL_SIZE else verdict), ""]
        if self.profile:
            lines += _profile(self.profile)
        for title, log in self.logs.items():
            lines += [f"### {title}", "", *markdown.fenced(log)]
        return [*lines, *markdown.fenced(json.dumps({"speeds": self.rows}), "json")]


def _cells(row: dict[str, Any]) -> list[object]:
    name = f"{row['name']}, checkpointed" if row.get("checkpointed") else row["name"]
    if row["status"] != "ok":
        return [name, row.get("microbatch", "-"), row["status"], *["-"] * 5]
    # On a CPU there is only the train script's own measure, which is resident memory.
    peak, predicted = row["peak_bytes"] or row.get("measured"), row.get("predicted")
    sizes = [format_size(size) if size else "-" for size in (peak, predicted)]
    speed = [f"{row['tokens_per_second']:,.0f}", f"{row['spread']:.1%}"]
    ratio = f"{predicted / peak:.3f}" if peak and predicted else "-"
    return [name, row["microbatch"], *speed, *sizes, ratio, f"{row['loss']:.3f}"]


def _profile(found: dict[str, Any]) -> list[str]:
    step, seconds, launches = found["seconds"], Counter[str](), Counter[str]()
    for kind, _, count, spent in found["profile"]:
        seconds[kind] += spent
        launches[kind] += count
    kinds = [*seconds.most_common(), ("no kernel running", step - seconds.total())]
    longest = [[f"`{name[:110]}`", kind, count, f"{1000 * spent:.1f}"] for kind, name, count, spent in found["profile"]]
    return [
        *(f"### One step of {found['name']}, by kind of kernel", ""),
        *(f"Under the profiler it took {1000 * step:,.0f} ms. The kinds go by the kernels' names.", ""),
        *markdown.table(
            ("Kind", "Launches", "ms", "Share"),
            [[kind, launches[kind] or "-", f"{1000 * spent:.1f}", f"{spent / step:.1%}"] for kind, spent in kinds],
        ),
        *markdown.table(("The longest kernels", "Kind", "Launches", "ms"), longest[:30]),
    ]
