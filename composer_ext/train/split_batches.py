"""Composer's counts under context parallelism.

Ranks that split a sequence all load the same rows, and Composer adds up what every rank reports. So the first of them
reports the samples and tokens, and the others none. Only a microbatch's weight in the loss is reported by them all,
since Composer divides it by the mean over the ranks.
"""

from collections.abc import Iterator
from typing import Any
from zlib import crc32

from composer import DataSpec
from composer.devices import Device
from composer.utils import dist
from torch.utils.data import DataLoader, DistributedSampler

from composer_ext.compat.composer import device_type_of
from composer_ext.console import notice
from composer_ext.errors import ComposerExtError
from composer_ext.parallel.layout import RankLayout
from composer_ext.parallel.sequence_split import connect
from composer_ext.train.data.collate import Batch
from composer_ext.train.models.loss_kernel import IGNORED

# For each row of an evaluation's last batch, whether it is a sample and not a repeat that evens out the ranks.
_IS_SAMPLE = "is_sample"


def start_splitting(ranks: RankLayout, device: Device) -> dict[str, Any]:
    """Connect the ranks that share sequences. Gives the Trainer's keywords that `counted_once` relies on."""
    if ranks.context_parallel_size == 1:
        return {}
    connect(ranks, device_type_of(device))
    sizes = f"{ranks.data_parallel_size} × {ranks.context_parallel_size}"
    notice(f"Context parallelism: {sizes} ranks (parts of the batch × parts of each sequence).")
    return {"accumulate_train_batch_on_tokens": True}


def counted_once(spec: DataSpec, ranks: RankLayout, *, train: bool, by_tokens: bool) -> DataSpec:
    """Without `by_tokens`, a microbatch's weight is its samples."""
    if ranks.context_parallel_size == 1:
        return spec
    reports, compared = ranks.context_parallel_rank == 0, False

    def transform(batch: Batch) -> Batch:
        nonlocal compared
        batch = spec.batch_transforms(batch)
        if not compared:
            _require_same_rows(batch, ranks)
            compared = True
        return batch

    def samples(batch: Batch) -> int:
        count = sum(batch[_IS_SAMPLE]) if _IS_SAMPLE in batch else len(batch["input_ids"])
        return count if reports else 0

    def tokens(batch: Batch) -> dict[str, int]:
        weight = spec.get_num_tokens_in_batch(batch, "loss_generating") if by_tokens else len(batch["input_ids"])
        return {"total": spec.get_num_tokens_in_batch(batch) if reports else 0, "loss_generating": weight}

    loader: Any = spec.dataloader
    if not train and isinstance(loader.sampler, DistributedSampler) and not loader.drop_last:
        loader = _IgnoringRepeats(loader, loader.sampler)
    return DataSpec(
        loader,
        batch_transforms=transform,
        microbatch_transforms=spec.microbatch_transforms,
        split_batch=spec.split_batch,
        get_num_samples_in_batch=samples,
        get_num_tokens_in_batch=tokens,
    )


class _IgnoringRepeats:
    """An evaluation loader whose last row has no targets where the sampler added it to even out the ranks.

    Composer would drop that row itself, but it takes every rank for a loader of its own, and so picks the wrong ones.
    It leaves the rows alone if it gets no DataLoader.
    """

    def __init__(self, loader: DataLoader, sampler: DistributedSampler) -> None:
        self._loader, self.batch_size = loader, loader.batch_size
        repeats = sampler.total_size - len(loader.dataset)  # type: ignore[arg-type]
        self._ends_in_repeat = sampler.rank >= sampler.num_replicas - repeats

    def __len__(self) -> int:
        return len(self._loader)

    def __iter__(self) -> Iterator[Any]:
        for number, batch in enumerate(self._loader, 1):
            # An error may travel in a batch's place.
            if self._ends_in_repeat and number == len(self) and isinstance(batch, dict):
                batch["labels"][-1] = IGNORED
                batch[_IS_SAMPLE] = [True] * (len(batch["labels"]) - 1) + [False]
            yield batch


def _require_same_rows(batch: Batch, ranks: RankLayout) -> None:
    checksums = dist.all_gather_object(crc32(batch["input_ids"].numpy().tobytes()))
    for rank, checksum in enumerate(checksums):
        first = rank - rank % ranks.context_parallel_size
        if checksum != checksums[first]:
            raise ComposerExtError(
                f"Ranks {first} and {rank} split the same sequences, but have loaded different ones.",
                "Their copies of the data differ, or the loader gave each rank its own samples.",
                "Give every node the same files and settings, or set cp_config=null.",
                id="ranks-data-differ",
            )
