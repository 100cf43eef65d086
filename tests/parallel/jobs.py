"""Tiny runs through the real train path, several to a set of ranks, since starting ranks costs the most."""

import os
import warnings
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

import torch
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict

from composer_ext.errors import ComposerExtError
from composer_ext.train.build import build_trainer
from composer_ext.train.config.load import parse_config
from tests.ranks import run_ranks

# 257 rows divide among no number of ranks.
MPT = {"name": "mpt_causal_lm", "d_model": 32, "n_heads": 2, "n_layers": 2, "max_seq_len": 16, "vocab_size": 257}
TEXT = {"name": "text", "dataset": {"local": "builtin", "split": "train", "shuffle": True}}
EVAL = {
    "eval_loader": {"name": "text", "dataset": {"local": "builtin", "split": "val"}},
    "eval_interval": "1ba",
    "eval_subset_num_batches": 1,
}
DROPOUT = {"resid_pdrop": 0.1}


def settings(*, model=None, fp8_ckpt=None, algorithms=None, **keys):
    """SGD, since Adam would hide gradients that are all wrong by one factor."""
    return {
        "run_name": "tiny",
        "max_seq_len": 16,
        "model": model if model and "name" in model else {**MPT, "init_device": "meta", **(model or {})},
        "tokenizer": {"name": "bytes"},
        "train_loader": TEXT,
        "optimizer": {"name": "decoupled_sgdw", "lr": 0.1, "momentum": 0.9},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
        "algorithms": {**(algorithms or {}), **({"fp8_ckpt": {"check": False, **fp8_ckpt}} if fp8_ckpt else {})},
        "max_duration": "3ba",
        "global_train_batch_size": 8,
        "device_train_microbatch_size": 2,
        "precision": "fp32",
        "log_to_console": False,
        **keys,
    }


@dataclass
class Result:
    weights: dict
    eval_loss: float | None
    warnings: list[str]


@contextmanager
def _leaving_no_process_group():
    """Sharding on one device starts a group, which would outlive the test."""
    had_one = torch.distributed.is_initialized()
    try:
        with patch.dict(os.environ):
            yield
    finally:
        if torch.distributed.is_initialized() and not had_one:
            torch.distributed.destroy_process_group()


@_leaving_no_process_group()
def train(yaml, callbacks=()):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer = build_trainer(parse_config(yaml), callbacks=callbacks)
        try:
            trainer.fit()
        finally:
            trainer.engine.close()  # `trainer.close` would wait for ranks that have not failed.
    metric = trainer.state.eval_metrics.get("eval", {}).get("LanguageCrossEntropy")
    return Result(weights_of(trainer), metric and metric.compute().item(), [str(item.message) for item in caught])


def weights_of(trainer):
    return get_model_state_dict(trainer.state.model, options=StateDictOptions(full_state_dict=True))


def outcomes(jobs):
    """Each job's result, or our error. A job is a YAML, or a function and arguments."""
    results = {}
    for name, job in jobs.items():
        try:
            results[name] = train(job) if isinstance(job, dict) else job[0](*job[1:])
        except ComposerExtError as error:
            results[name] = error
        except Exception as error:
            error.add_note(f"In the job {name}.")
            raise
    return results


def on_ranks(world_size, jobs):
    return run_ranks(world_size, outcomes, jobs)[0]


def gap(first, second):
    """The largest difference between two runs' weights."""
    for result in (first, second):
        assert isinstance(result, Result), result
    assert first.weights.keys() == second.weights.keys()
    return torch.stack([(first.weights[key] - second.weights[key]).abs().max() for key in first.weights]).max().item()
