"""A whole step's memory and time, from the timeline of one microbatch."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace

from composer_ext.core.options import Options
from composer_ext.optim.muon import Muon
from composer_ext.planner.replay import Replay, phases
from composer_ext.planner.te_model import cached_weight_bytes
from composer_ext.planner.timeline import (
    BUFFERS,
    COPIES,
    LOSS,
    STATE,
    STEP,
    WEIGHTS,
    Timeline,
    flops,
    seconds,
    stretches,
    waiting,
)
from composer_ext.planner.tracer import Tracer
from composer_ext.planner.units import Unit, Weights
from composer_ext.planner.workload import Workload


@dataclass(frozen=True)
class Estimate:
    """Times are a whole step's, and are estimates from the hardware's rates."""

    by_kind: dict[str, int]
    """Bytes on a rank at the moment of the peak."""
    recompute_fraction: float
    """Of the forward's FLOPs."""
    compute_seconds: float
    exposed_seconds: float
    host_bytes: int = 0
    """What a rank offloads."""

    @property
    def peak(self) -> int:
        return sum(self.by_kind.values())

    @property
    def step_seconds(self) -> float:
        return self.compute_seconds + self.exposed_seconds


class Estimator:
    """Knows what does not depend on the plan. `plain` is the timeline with nothing recomputed."""

    def __init__(self, job: Workload, options: Options, tracer: Tracer, plain: Timeline) -> None:
        self.job, self.carried = job, tracer.carried
        self.weights = Weights(job, tracer.layers if options.fp8.all_gather else ())
        head, *blocks, tail = stretches(plain, [*tracer.blocks])
        self._plain_flops = flops(plain)
        # A fused loss does its backward's matmuls in its forward, so outside the blocks a third is counted.
        self._forward_flops = sum(flops(forward) for forward, _ in blocks) + sum(map(flops, (*head, *tail))) // 3
        state, step, step_seconds = (amount / job.shards for amount in tracer.optimizer_step())
        self._step_bytes, self._step_seconds = int(step) + _whole_matrix_bytes(job), step_seconds
        self._ddp = job.sharding is None and job.world_size > 1
        self._resident = {
            WEIGHTS: self.weights.sharded + sum(buffer.nbytes for buffer in job.model.buffers()),
            STATE: int(state),
            COPIES: cached_weight_bytes(tracer.layers) if tracer.caches_weights else 0,
            BUFFERS: self.weights.trainable if self._ddp else 0,  # DDP's buckets.
        }

    def reducing_early(self) -> "Estimator":
        """For the same job with gradients reduced after every microbatch, in the same dtype."""
        assert self.job.sharding is not None
        other = copy.copy(self)
        other.job = replace(self.job, sharding=replace(self.job.sharding, holds_gradients=False))
        return other

    def microbatches(self, units: Mapping[str, Unit]) -> Iterator[Replay]:
        """A replay for each kind of microbatch. Each starts with what the caller's run of the one before left."""
        live = self._resident | {LOSS: self.carried}
        for phase in phases(self.job.microbatches):
            replay = Replay(self.job, self.weights, units, phase)
            replay.carried = self.carried
            for kind, size in live.items():
                replay.add(kind, size)
            yield replay
            live = replay.live

    def at_step(self, last: Replay) -> dict[str, int]:
        return last.live | {STEP: self._step_bytes}

    def compute_seconds(self, timeline: Timeline) -> float:
        return seconds(timeline) * self.job.microbatches + self._step_seconds

    def estimate(self, timeline: Timeline, reshards: Mapping[str, bool]) -> Estimate:
        job, moments, exposed = self.job, [], 0.0
        for replay in self.microbatches(self.weights.units(reshards)):
            replay.run(timeline)
            moments.append(replay.at_peak)
            exposed += replay.exposed * phases(job.microbatches)[replay.phase]
        if self._ddp:  # One all-reduce, beside the last backward, which is about two thirds of a microbatch.
            reduction = 2 * job.hardware.collective_seconds(self.weights.trainable, job.world_size)
            exposed = max(0, reduction - seconds(timeline) * 2 / 3)
        waited = waiting(timeline) * job.microbatches
        return Estimate(
            max([*moments, self.at_step(replay)], key=lambda moment: sum(moment.values())),
            max(0, flops(timeline) - self._plain_flops) / max(self._forward_flops, 1),
            self.compute_seconds(timeline) - waited,
            exposed + waited,
        )


def _whole_matrix_bytes(job: Workload) -> int:
    """Muon orthogonalises one whole matrix at a time, in about six 16-bit copies, however many shards there are."""
    groups = [group for each in job.optimizers if isinstance(each, Muon) for group in each.param_groups]
    matrices = [weight for group in groups if group["use_muon"] for weight in group["params"] if weight.dim() == 2]
    return 12 * max((matrix.numel() for matrix in matrices), default=0) if job.shards > 1 else 0
