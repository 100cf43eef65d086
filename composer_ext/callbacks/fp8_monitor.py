"""`fp8_monitor`: what FP8 loses, the experts' load, the memory used, and a guard against non-finite steps."""

import resource
import sys

import torch
from composer.core import Callback, State
from composer.loggers import Logger
from composer.utils import dist
from torch import Tensor

from composer_ext.algorithm import FP8Checkpointing
from composer_ext.callbacks.divergence import StepGuard
from composer_ext.callbacks.monitor_options import MonitorOptions
from composer_ext.console import notice
from composer_ext.core.fp8.range_loss import ROLES, RangeObserver
from composer_ext.core.grouped.observer import ExpertObserver
from composer_ext.core.validation import validate
from composer_ext.errors import ComposerExtError, warn

_WORST_NAMED = 3
_WORRYING_SHARE = {"flushed": 0.1, "clipped": 0.01}


class FP8Monitor(Callback):
    """Log the share of each layer's values that FP8 flushes to zero or clips, the experts' load, and memory.

    A non-finite loss or gradient stops the run before the update and before any save. With `on_nonfinite="skip"`
    that batch is skipped instead, and the run goes on in bf16.
    """

    def __init__(self, interval: str | int = "100ba", on_nonfinite: str = "stop") -> None:
        options = validate(
            MonitorOptions, {"interval": interval, "on_nonfinite": on_nonfinite}, "callbacks.fp8_monitor"
        )
        self._interval = int(str(options.interval).removesuffix("ba"))
        self._guard = StepGuard(skips=options.on_nonfinite == "skip")
        self._algorithm: FP8Checkpointing | None = None
        self._observer: RangeObserver | None = None
        self._experts: ExpertObserver | None = None
        self._retries = 0

    def fit_start(self, state: State, logger: Logger) -> None:
        self._algorithm = next((item for item in state.algorithms if isinstance(item, FP8Checkpointing)), None)
        if self._algorithm is None:
            warn(
                "fp8_monitor can watch FP8 layers and experts only with fp8_ckpt. It watches memory and the loss only.",
                id="monitor-without-fp8",
            )
        elif self._guard.skips and self._algorithm.options.fp8.all_gather:
            raise ComposerExtError(
                "`on_nonfinite: skip` can't go on in bf16.",
                "With `fp8.all_gather`, FSDP gathers the weights in FP8 for the whole run.",
                "Remove one of the two.",
                id="skip-with-all-gather",
            )

    def before_train_batch(self, state: State, logger: Logger) -> None:
        """This also starts each retry after running out of memory."""
        self._stop_observing()
        self._observer = self._experts = None
        self._guard.start_batch()
        if not (self._due(state) and self._algorithm):
            return
        applied, in_fp8 = self._algorithm.applied, self._algorithm.toggle.on
        device = state.device.tensor_to_device(torch.empty(0)).device
        if in_fp8:
            self._observer = RangeObserver(applied.layers, applied.backend, device, applied.fusions.layers())
        if applied.mixtures:
            self._experts = ExpertObserver(applied.mixtures, applied.experts, in_fp8, device)
        applied.router.observed = bool(self._observer or self._experts)

    def after_backward(self, state: State, logger: Logger) -> None:
        self._stop_observing()  # The first microbatch stands for the batch.
        self._guard.add_microbatch(state)

    def after_train_batch(self, state: State, logger: Logger) -> None:
        if self._due(state):
            self._log_memory(state, logger)
        if self._experts:
            _log_loads(self._experts.loads, logger)
        if self._observer:
            self._log_range(self._observer, state, logger)
        if not self._guard.admit_update(state):
            logger.log_metrics({"fp8/skipped_batch": 1})

    def _due(self, state: State) -> bool:
        return int(state.timestamp.batch) % self._interval == 0

    def _stop_observing(self) -> None:
        for observer in (self._observer, self._experts):
            if observer and self._algorithm:
                observer.stop()
                self._algorithm.applied.router.observed = False

    def _log_range(self, observer: RangeObserver, state: State, logger: Logger) -> None:
        assert self._algorithm is not None
        in_experts = self._experts.lost if self._experts else {}
        counts = torch.cat([observer.counts, *(lost[None] for lost in in_experts.values())])
        dist.all_reduce(counts, "SUM")
        counts, names = counts.cpu(), [*self._algorithm.applied.layers, *in_experts]
        for column, kind in enumerate(_WORRYING_SHARE):
            shares, roles = (counts[..., column] / counts[..., 2].clamp(min=1)).max(dim=1)
            metrics = {f"fp8/{kind}/{name}": share for name, share in zip(names, shares.tolist(), strict=True)}
            ranked = shares.argsort(descending=True, stable=True)[:_WORST_NAMED].tolist()
            worst = {f"{names[at]}/{ROLES[roles[at]]}": float(shares[at]) for at in ranked if shares[at] > 0}
            logger.log_metrics(metrics | {f"fp8/most_{kind}/{name}": share for name, share in worst.items()})
            if shares.max() > _WORRYING_SHARE[kind]:
                named = ", ".join(f"{name} {share:.0%}" for name, share in worst.items())
                notice(
                    f"fp8_monitor, batch {int(state.timestamp.batch)}: many values are {kind} in {named}. "
                    "If that lasts, put those layers under `fp8.exclude`, or choose a finer `fp8.recipe`."
                )

    def _log_memory(self, state: State, logger: Logger) -> None:
        usage = state.device.tensor_to_device(torch.tensor(_peak_and_retries(state.device.name == "gpu")))
        dist.all_reduce(usage, "MAX")
        peak, retries = usage.tolist()
        logger.log_metrics({"fp8/peak_memory_gib": peak / 2**30, "fp8/allocation_retries": retries})
        if retries > self._retries:
            warn(
                f"CUDA has had to free its cache and retry {retries} allocations, which stalls every rank. "
                "Lower `device_train_microbatch_size`, checkpoint more blocks, or give fp8_ckpt a lower `budget`.",
                id="allocation-retries",
            )
        self._retries = retries


def _log_loads(loads: dict[str, Tensor], logger: Logger) -> None:
    joined = torch.cat(list(loads.values()))
    dist.all_reduce(joined, "SUM")
    metrics: dict[str, float] = {}
    for name, load in zip(loads, joined.cpu().split([len(load) for load in loads.values()]), strict=True):
        if load.any():  # Otherwise the layer has not run, or its router could not be read.
            metrics[f"experts/max_load/{name}"] = float(load.max() / load.float().mean())
            metrics[f"experts/idle/{name}"] = int((load == 0).sum())
    logger.log_metrics(metrics)


def _peak_and_retries(on_gpu: bool) -> tuple[int, int]:
    if on_gpu:
        return torch.cuda.max_memory_allocated(), torch.cuda.memory_stats().get("num_alloc_retries", 0)
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024), 0
