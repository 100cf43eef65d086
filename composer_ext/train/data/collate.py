"""Samples become a batch, and a batch gives its token counts."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from composer_ext.train.data.source import Sample

IGNORED_LABEL = -100
# Composer divides by a step's targets, and rows of one token or none have no target. Any real count absorbs this.
_WEIGHT_WITHOUT_TARGETS = 1e-20
Batch = dict[str, Any]


def collate(samples: Sequence[Sample]) -> Batch:
    ids = np.stack([sample.ids for sample in samples], dtype=np.int64)
    loss_mask = np.stack([sample.loss_mask for sample in samples])
    labels = np.where(loss_mask, ids, IGNORED_LABEL)
    batch: Batch = {"input_ids": torch.from_numpy(ids), "labels": torch.from_numpy(labels)}
    if starts := [sample.document_starts for sample in samples if sample.document_starts is not None]:
        batch["sequence_id"] = torch.from_numpy(np.stack(starts).cumsum(axis=1))
    if samples[0].positions_restart:
        places = np.arange(ids.shape[1])
        batch["position_ids"] = torch.from_numpy(places - np.maximum.accumulate(np.stack(starts) * places, axis=1))
    if not loss_mask.all():
        # Composer splits a list into microbatches as it does a tensor, but leaves it on the host.
        batch["lengths"] = [sample.length for sample in samples]
        batch["target_counts"] = loss_mask[:, 1:].sum(axis=1).tolist()  # Nothing predicts a row's first token.
    return batch


def with_sequence_id(batch: Any) -> Any:
    """A row that is not packed is one sequence. An error may be in the batch's place."""
    return {"sequence_id": torch.zeros_like(batch["input_ids"])} | batch if isinstance(batch, dict) else batch


def count_tokens(batch: Batch) -> dict[str, Any]:
    """From shapes and Python numbers: a microbatch is on the device by now, and reading it would synchronise."""
    if "target_counts" in batch:
        total, targets = sum(batch["lengths"]), sum(batch["target_counts"])
    else:
        rows, width = batch["input_ids"].shape
        total, targets = rows * width, rows * (width - 1)
    # Always a float, since the ranks add theirs up in one collective.
    return {"total": total, "loss_generating": float(targets or _WEIGHT_WITHOUT_TARGETS)}
