"""Opening a local checkpoint in any of the forms that Composer writes."""

import io
import shutil
import tarfile
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import torch.distributed.checkpoint as dcp
from composer.utils import dist, get_compressor, get_file, is_compressed_pt, is_tar

from composer_ext.train.saving.ranks import from_every_rank, from_first_rank


@contextmanager
def decompressed(checkpoint: Path | str) -> Iterator[Path | str]:
    """What Composer should load for a path or a URL. Left to itself, it decompresses on every rank, beside the file."""
    name = Path(checkpoint).name
    if not from_first_rank(lambda: _is_compressed(name) and not Path(checkpoint).is_dir()):
        yield checkpoint
        return
    with tempfile.TemporaryDirectory() as folder:
        packed = checkpoint if isinstance(checkpoint, Path) else Path(folder, name)
        plain = Path(folder, "checkpoint.pt")

        def write() -> None:
            if dist.get_local_rank() == 0:  # Composer hands this rank's file to the others on its node.
                if isinstance(checkpoint, str):
                    get_file(checkpoint, str(packed), progress_bar=False)
                with get_compressor(name).decompress(str(packed)) as source, plain.open("wb") as target:
                    shutil.copyfileobj(source, target)

        from_every_rank(write)
        yield plain


def saved_run_name(checkpoint: Path) -> str | None:
    """The name inside a checkpoint, read on this rank alone. The weights of an uncompressed one stay on the disk."""
    if checkpoint.is_dir():
        wanted = {"state": {"run_name": None}}
        with warnings.catch_warnings(action="ignore"):  # torch's, that it takes no process group.
            dcp.load(
                wanted, checkpoint_id=checkpoint, planner=dcp.DefaultLoadPlanner(allow_partial_load=True), no_dist=True
            )
        return wanted["state"]["run_name"]
    source: Path | io.BytesIO = checkpoint
    if is_tar(checkpoint.name):
        with tarfile.open(checkpoint) as archive:
            source = io.BytesIO(next(filter(None, map(archive.extractfile, archive))).read())
    elif _is_compressed(checkpoint.name):
        with get_compressor(checkpoint.name).decompress(str(checkpoint)) as stream:
            source = io.BytesIO(stream.read())
    return torch.load(source, "cpu", weights_only=False, mmap=source is checkpoint)["state"].get("run_name")


def _is_compressed(name: str) -> bool:
    return is_compressed_pt(name) and not is_tar(name)
