"""Small models and batches."""

import torch

from composer_ext.train.config.model import MPTConfig
from composer_ext.train.models.build import build_model

SIZES = {"d_model": 48, "n_heads": 6, "n_layers": 2, "max_seq_len": 24, "vocab_size": 64}
GROUPED = {"attn_type": "grouped_query_attention", "kv_n_heads": 2}


def mpt(seed=17, **keys):
    return build_model(MPTConfig(**SIZES | keys), meta=False, seed=seed)


def tokens(samples=2, length=24, seed=0):
    ids = torch.randint(1, 64, (samples, length), generator=torch.Generator().manual_seed(seed))
    return {"input_ids": ids, "labels": ids.clone()}


def with_documents(batch):
    samples, length = batch["input_ids"].shape
    return batch | {"sequence_id": torch.arange(length) // (5 + 4 * torch.arange(samples)[:, None])}


def each_alone(logits_of, batch):
    """The batch's logits, from one call for each document."""
    rows = []
    for ids, documents in zip(batch["input_ids"], batch["sequence_id"], strict=True):
        rows.append(torch.cat([logits_of(ids[documents == number][None])[0] for number in documents.unique()]))
    return torch.stack(rows)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: parameter.grad.clone() for name, parameter in model.named_parameters() if parameter.grad is not None}
