"""Checkpointing against none on two ranks: under our sharding, and in Trainers that the user builds."""

from unittest.mock import patch

import torch
from composer.utils import FSDP2Config
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel
from torch.distributed.tensor import DTensor

from composer_ext import FP8Checkpointing
from tests import tiny
from tests.parallel.jobs import DROPOUT, Result, settings

MODES = {"non-reentrant": False, "reentrant": True}
PARTS = ["norm_1", "attn", "norm_2", "ffn"]


def ours(fp8, checkpoint, **options):
    """A job for our own train path. It has two microbatches, dropout and meta init."""
    keys = {"fsdp_config": {}, "model": DROPOUT, "max_duration": "2ba"}
    return settings(fp8_ckpt={"fp8": fp8, "checkpoint": checkpoint, "compile": False, **options}, **keys)


def theirs(wrapper, fsdp_keys, options, precision=None):
    """A run under DDP or one of Composer's FSDPs, with how often a block ran and which modules FSDP wrapped."""
    fsdp_keys = {"mixed_precision": "FULL", **fsdp_keys}
    model, runs = tiny.Tiny(depth=2), []
    # What makes Composer itself checkpoint the blocks.
    model.model.activation_checkpointing_fn = lambda module: isinstance(module, tiny.Block)
    model.model.blocks[0].norm_2.register_forward_hook(lambda *_: runs.append(1))
    fsdp = {"FSDP1": fsdp_keys, "FSDP2": wrapper == "FSDP2" and FSDP2Config(**fsdp_keys)}.get(wrapper)
    algorithm = FP8Checkpointing(check=False, **options)
    samples = torch.utils.data.DistributedSampler(tiny.tokens(), shuffle=False)
    loader = torch.utils.data.DataLoader(tiny.tokens(), batch_size=4, sampler=samples)
    keywords = {"train_dataloader": loader, "max_duration": "2ba", "parallelism_config": {"fsdp": fsdp}}
    # Composer names a GPU when it wraps with FSDP1, which otherwise trains on a CPU, but can't save there.
    with patch("torch.cuda.current_device", return_value=torch.device("cpu")):
        trainer = tiny.trainer([algorithm], model, **keywords)
    if precision:  # A Trainer on a CPU accepts only fp32 when it is built.
        trainer.state.precision = precision
    try:
        trainer.fit()
    finally:
        trainer.engine.close()
    weights = {
        name: (weight.to_local() if isinstance(weight, DTensor) else weight).detach().clone()
        for name, weight in model.named_parameters()
        if weight.numel()
    }
    wrapped = [
        name.replace("._fsdp_wrapped_module", "")
        for name, module in model.named_modules()
        if isinstance(module, FSDPModule | FullyShardedDataParallel)
    ]
    return {
        "result": Result(weights, None, []),
        "block runs": len(runs) // 4,
        "wrapped": wrapped,
        "reentrant": algorithm.options.checkpoint.reentrant,
    }


def jobs_in_their_trainers(fp8):
    """Under each wrapper: no checkpointing, and each mode, asked for as that wrapper's users ask."""
    none = {"fp8": fp8, "checkpoint": {"targets": "none"}}
    jobs = {}
    for wrapper in ("DDP", "FSDP2", "FSDP1"):
        jobs[wrapper, "none"] = (theirs, wrapper, {}, none)
    for mode, reentrant in MODES.items():
        explicit = {"fp8": fp8, "checkpoint": {"reentrant": reentrant}}
        fsdp1 = {
            "activation_checkpointing": True,
            "activation_checkpointing_reentrant": reentrant,
            "te_checkpoint_wrapper": True,
        }
        jobs["DDP", mode] = (theirs, "DDP", {}, explicit)
        jobs["FSDP2", mode] = (theirs, "FSDP2", {"activation_checkpointing": True}, explicit)
        jobs["FSDP1", mode] = (theirs, "FSDP1", fsdp1, {"fp8": fp8})
        for wrapper in ("FSDP2", "FSDP1"):
            jobs[wrapper, mode, "parts"] = (theirs, wrapper, {}, {**explicit, "fsdp_units": PARTS})
    jobs["FSDP1", "none", "parts"] = (theirs, "FSDP1", {}, {**none, "fsdp_units": PARTS})
    ffn = {"fp8": fp8, "checkpoint": {"targets": {"ffn": "all"}}}
    jobs["FSDP1", "ffn"] = (theirs, "FSDP1", {}, ffn)
    jobs["FSDP1", "ffn", "reentrant"] = (theirs, "FSDP1", {"activation_checkpointing_reentrant": True}, ffn)
    jobs["FSDP2", "casting"] = (
        theirs,
        "FSDP2",
        {"mixed_precision": "PURE"},
        {"fp8": fp8, "fsdp_units": PARTS},
        "amp_bf16",
    )
    return jobs
