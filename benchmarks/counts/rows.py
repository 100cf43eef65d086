"""The table's rows, and how each is counted."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, Literal
from unittest import mock

import torch

from benchmarks.counts import blocks
from benchmarks.counts.as_on_cuda import dispatch_as_on_cuda
from benchmarks.counts.inductor import counting_compiler
from benchmarks.counts.ledger import LEDGER, Counts, Kernel
from benchmarks.counts.te_kernels import install_te
from benchmarks.peer_blocks import SHAPES
from composer_ext.core.fp8.abilities import BACKENDS

Builder = Literal["ours", "te-by-hand", "torchtitan", "llm-foundry"]
Layout = Literal["bf16", "fsdp2", "fp32"]

FOUNDRY_PYTHON = "COMPOSER_EXT_FOUNDRY_PYTHON"
# It casts with kernels that torchao declares only on a Blackwell GPU.
_NOT_COUNTED = {("torchao", "mxfp8")}
_ROOT = Path(__file__).resolve().parents[2]


@dataclass(frozen=True)
class Row:
    model: str
    checkpointed: bool
    builder: Builder
    backend: str
    recipe: str
    unfused: bool = False
    # More of `fp8_ckpt`'s options, for our rows.
    settings: dict[str, Any] = field(default_factory=dict)

    @property
    def words(self) -> list[str]:
        """What a filter can select it by."""
        words = [self.model, "checkpointed" if self.checkpointed else "kept", self.builder, self.backend, self.recipe]
        return [*words, "unfused" if self.unfused else "default"]

    @property
    def needs_te(self) -> bool:
        return self.backend == "te"


def all_rows(settings: dict[str, Any]) -> Iterator[Row]:
    for model, shape in SHAPES.items():
        for builder, backend, recipe, unfused in _blocks():
            if not (builder == "llm-foundry" and shape.llama):  # For Llama it has only transformers' own block.
                for checkpointed in (False, True):
                    yield Row(model, checkpointed, builder, backend, recipe, unfused, settings)


def _blocks() -> Iterator[tuple[Builder, str, str, bool]]:
    yield "ours", "none", "bf16", False
    yield "llm-foundry", "none", "bf16", False
    for backend, peer in (("te", "te-by-hand"), ("torchao", "torchtitan")):
        for recipe in BACKENDS[backend].recipes:
            if (backend, recipe) in _NOT_COUNTED:
                continue
            yield "ours", backend, recipe, False
            if BACKENDS[backend].fuses:
                yield "ours", backend, recipe, True
            yield peer, backend, recipe, False
            if recipe == "delayed":
                yield "llm-foundry", backend, recipe, False


def count_rows(rows: Sequence[Row], te_version: str, layout: Layout) -> Iterator[Counts]:
    if any(row.needs_te for row in rows if row.builder != "llm-foundry"):
        install_te(te_version)
    theirs = _count_in_foundry([row for row in rows if row.builder == "llm-foundry"], te_version)
    for row in rows:
        yield next(theirs) if row.builder == "llm-foundry" else _count(row, layout)


def _count(row: Row, layout: Layout) -> Counts:
    dispatch_as_on_cuda()
    if row.needs_te:
        # TE would go on updating the scales of earlier rows' layers.
        sys.modules["transformer_engine.pytorch.quantization"].FP8GlobalStateManager.reset()
    shape, fsdp2 = SHAPES[row.model], layout == "fsdp2"
    with counting_compiler(), LEDGER:
        if row.builder == "ours":
            return blocks.ours(shape, _our_settings(row), fsdp2, torch.float32 if layout == "fp32" else torch.bfloat16)
        if row.builder == "te-by-hand":
            return blocks.te_by_hand(shape, row.recipe, row.checkpointed, fsdp2)
        if row.builder == "torchtitan":
            return blocks.torchtitan(shape, row.recipe, row.checkpointed)
        from benchmarks.counts.foundry import foundry

        return foundry(shape, row.needs_te, row.checkpointed)


def _our_settings(row: Row) -> dict[str, Any]:
    fp8: dict[str, Any] = {"backend": row.backend}
    if row.recipe != "bf16":
        fp8["recipe"] = row.recipe
    if row.unfused:
        fp8["fuse"] = False
    checkpoint = row.settings.get("checkpoint", {}) if row.checkpointed else {"targets": "none"}
    return row.settings | {"fp8": row.settings.get("fp8", {}) | fp8, "checkpoint": checkpoint}


def _count_in_foundry(rows: Sequence[Row], te_version: str) -> Iterator[Counts]:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "counts.json")
        file.write_text(json.dumps([asdict(row) for row in rows]))
        command = [os.environ[FOUNDRY_PYTHON], "-W", "ignore:pkg_resources", "-m", __name__, file, te_version]
        subprocess.run(command, cwd=_ROOT, check=True)
        results = json.loads(file.read_text())
    for result in results:
        yield Counts([Kernel(**kernel) for kernel in result["kernels"]], result["casts"])


def _in_foundry(file: Path, te_version: str) -> None:
    rows = [Row(**row) for row in json.loads(file.read_text())]
    if any(row.needs_te for row in rows):
        # llm-foundry's environment lacks onnxscript, which TE imports only to export models.
        sys.modules["transformer_engine.pytorch.onnx_extensions"] = mock.MagicMock()
        install_te(te_version)
    import llmfoundry  # noqa: F401

    file.write_text(json.dumps([asdict(_count(row, "bf16")) for row in rows]))


if __name__ == "__main__":
    _in_foundry(Path(sys.argv[1]), sys.argv[2])
