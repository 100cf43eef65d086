"""Bounds on a run's peak from the shapes of its weights alone. They need no trace, and settle the clear cases."""

from collections.abc import Mapping
from typing import Any

from torch import nn
from torch.optim import Adam, AdamW

from composer_ext.core.blocks import find_blocks
from composer_ext.core.experts import Mixture, find_mixtures
from composer_ext.core.options import Options
from composer_ext.core.recompute.regions import choose_regions
from composer_ext.planner.estimate import Estimate
from composer_ext.planner.timeline import GRADIENTS, KINDS, STATE, WEIGHTS
from composer_ext.planner.units import Weights
from composer_ext.planner.workload import Workload

# Each of these is above what any traced model has needed. Per value that enters or leaves a block's matrices:
_KEPT_TENSORS, _WORKING_TENSORS = 3, 6
# Bytes per attention score where a kernel is not fused, per logit, and per weight for its casts and their gradients.
_SCORE_BYTES, _LOGIT_BYTES, _COPY_BYTES = 16, 20, 4
# The rows by which each expert's share of the tokens may be padded.
_PADDING = 128


def at_least(job: Workload) -> Estimate:
    """What no plan can avoid: the weights, the gradients and Adam's two moments."""
    weights = Weights(job, ())
    trained = weights.trainable // job.shards
    sizes = {WEIGHTS: weights.sharded, GRADIENTS: weights.trainable if job.must_hold_gradients else trained}
    if all(isinstance(optimizer, Adam | AdamW) for optimizer in job.optimizers):
        sizes[STATE] = 2 * trained
    return Estimate(dict.fromkeys(KINDS, 0) | sizes, 0, 0, 0)


def at_most(job: Workload, options: Options) -> int | None:
    """More than the run needs, under its leanest plan if it has a budget. None where shapes alone can't say."""
    model: Any = job.model
    blocks = find_blocks(model, options.blocks)
    is_transformer = model.attention_heads and not any(isinstance(module, nn.Conv1d) for module in model.modules())
    if not is_transformer or options.fsdp_units is not None:
        return None
    weights = Weights(job, ())
    trained, largest = weights.trainable // job.shards, max(weight.nbytes for weight in model.parameters())
    holds = job.sharding is not None and job.sharding.holds_gradients
    whole = job.must_hold_gradients if options.budget else holds
    # Two moments and the sharded gradients; then whole gradients, or DDP's buckets.
    resident = weights.sharded + 3 * trained + (weights.trainable if whole or job.shards < job.world_size else 0)
    resident += sum(buffer.nbytes for buffer in model.buffers())
    if options.fp8.cache_weights:
        resident += 2 * _count(model)
    in_step = trained + 6 * largest
    return resident + max(in_step, _weights_in_use(job, options, blocks) + _activations(job, options, blocks))


def _weights_in_use(job: Workload, options: Options, blocks: Mapping[str, nn.Module]) -> int:
    """Copies, gathers, whole gradients and reduction buffers: of the root, one block and its two neighbours."""
    sizes = [_count(block) for block in blocks.values()]
    root = _count(job.model) - sum(sizes)
    if job.sharding is None:
        return 3 * _COPY_BYTES * (max(root, 0) + 2 * max(sizes))
    gathered = job.sharding.gather_dtype.itemsize
    reshards = job.sharding.reshards if options.fsdp_reshard is None else options.fsdp_reshard == "all"
    stay = 0 if reshards and job.shards > 1 else gathered * sum(sizes)
    return stay + (3 * gathered + 12) * (max(root, 0) + 2 * max(sizes))


def _activations(job: Workload, options: Options, blocks: Mapping[str, nn.Module]) -> int:
    model: Any = job.model
    samples, length = job.batch["input_ids"].shape
    tokens = samples * length // job.context_degree
    # Emulated FP8 computes in fp32.
    size = 2 if job.autocast and (options.fp8.abilities.needs_fp8_gpu or not options.fp8.abilities.is_fp8) else 4
    scores = _SCORE_BYTES * tokens * length * model.attention_heads
    mixtures = [*find_mixtures(model, blocks).values()]
    routed = {weight: mixture for mixture in mixtures for weight in mixture.parameters()}
    values = [_values_at_matrices(block, tokens, routed) for block in blocks.values()]
    regions = choose_regions(blocks, options.checkpoint)
    recomputed = {region.block_index for region in regions if (region.part, region.keep) == ("block", "nothing")}
    total = _WORKING_TENSORS * size * max(values) + scores + _LOGIT_BYTES * tokens * model.vocab_size
    for index, block in enumerate(blocks.values()):
        # Its input is no wider than the narrower side of some matrix.
        total += 4 * tokens * max((min(w.shape[-2:]) for w in block.parameters() if w.dim() > 1), default=0)
        if index not in recomputed:
            total += _KEPT_TENSORS * size * values[index] + scores + _COPY_BYTES * _count(block)
    # transformers' auxiliary loss makes a one-hot row for each choice of each router.
    return total + sum(16 * tokens * mixture.count * (1 + (mixture.top_k or mixture.count)) for mixture in mixtures)


def _values_at_matrices(block: nn.Module, tokens: int, routed: Mapping[nn.Parameter, Mixture]) -> int:
    total = 0
    for weight in block.parameters():
        rows = tokens
        if mixture := routed.get(weight):
            rows = tokens * (mixture.top_k or mixture.count) // mixture.count + _PADDING
        if weight.dim() > 1:
            total += rows * weight.shape[:-2].numel() * sum(weight.shape[-2:])
    return total


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())
