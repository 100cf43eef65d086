"""Convert, checkpoint and compile a model in place. This needs no Trainer."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import nn
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel

from composer_ext.core.blocks import find_blocks
from composer_ext.core.experts import Mixture
from composer_ext.core.fp8.backend import Backend, Switch
from composer_ext.core.fp8.convert import Conversion, choose_layers, convert, load_backend
from composer_ext.core.fusion.compare import reject_what_differs
from composer_ext.core.fusion.match import match_blocks
from composer_ext.core.fusion.route import Fusions
from composer_ext.core.fusion.spec import Match
from composer_ext.core.grouped.layer import GroupedExperts
from composer_ext.core.grouped.match import report_bypassed
from composer_ext.core.options import Options
from composer_ext.core.recompute.guard import Guard
from composer_ext.core.recompute.other_libraries import refuse_other_checkpoints, take_over_gradient_checkpointing
from composer_ext.core.recompute.regions import choose_regions, report_idle_options
from composer_ext.core.recompute.route import Router
from composer_ext.core.recompute.state import undoing_shared_state
from composer_ext.core.summary import summary_rows
from composer_ext.errors import ComposerExtError

_MARK = "fp8_ckpt_applied"


def transform(
    model: nn.Module,
    options: Options,
    precision_config: Mapping[str, Any] | None = None,
    backend: Backend | None = None,
) -> "Applied":
    """`backend` stands in for the one that `options` name, as when planning for a machine elsewhere."""
    _require_untouched(model)
    took_over = take_over_gradient_checkpointing(model)
    refuse_other_checkpoints(model)
    blocks = find_blocks(model, options.blocks)
    regions = choose_regions(blocks, options.checkpoint)  # A wrong selector stops us before the model has changed.
    if options.budget is None:  # A plan may have no use for what was given, and may not be made yet.
        report_idle_options(regions, len(blocks), options.checkpoint)
    backend = backend or load_backend(options, precision_config)
    conversion = choose_layers(model, blocks, backend)
    matches = _matches(model, blocks, conversion, backend)
    convert(model, conversion)
    applied = Applied(model, backend, blocks, conversion, Fusions(blocks, matches, backend), options)
    applied.took_over_gradient_checkpointing = took_over
    for block in blocks.values():
        setattr(block, _MARK, True)
    return applied


def compare_fused_blocks(model: nn.Module, options: Options, backend: Backend, device: torch.device) -> None:
    """Before `transform`, and any plan: leave unfused each kind of block that fusing would change."""
    if not options.fp8.fuses:
        return
    _require_untouched(model)
    blocks = find_blocks(model, options.blocks)
    matches = _matches(model, blocks, choose_layers(model, blocks, backend), backend, for_later=True)
    with undoing_shared_state(nn.ModuleList(blocks.values())):
        reject_what_differs(blocks, matches, backend, device)


def _matches(
    model: nn.Module, blocks: Mapping[str, nn.Module], conversion: Conversion, backend: Backend, for_later: bool = False
) -> dict[str, Match]:
    if not backend.options.fuses:
        return {}
    if reason := "the model has TE layers of its own" if conversion.native else backend.reason_not_to_fuse():
        return dict.fromkeys(blocks, Match(reasons=(reason,)))
    with undoing_shared_state(nn.ModuleList(blocks.values())):
        return match_blocks(model, blocks, conversion.layers, for_later)


class Applied:
    """What `transform` did, and the means to run the result."""

    def __init__(
        self,
        model: nn.Module,
        backend: Backend,
        blocks: dict[str, nn.Module],
        conversion: Conversion,
        fusions: Fusions,
        options: Options,
    ) -> None:
        self.fusions = fusions
        self.model, self.backend, self.blocks, self.conversion = model, backend, blocks, conversion
        self.took_over_gradient_checkpointing = False
        self.guard = Guard(list(blocks), backend.abilities.is_fp8)
        self._route(options)

    def reroute(self, options: Options) -> None:
        """Checkpoint and compile by other options. This works at any time between steps, also once sharded."""
        self.router.unroute()
        self._route(options)

    def _route(self, options: Options) -> None:
        self.options, self.regions = options, choose_regions(self.blocks, options.checkpoint)
        backend = self.backend
        self.router = Router(
            options.checkpoint,
            self.fusions.checkpoint,
            backend.abilities.traceable,
            options.compile_keywords,
            self.guard,
            has_experts=bool(self.mixtures),
        )
        self.router.route(self.model, list(self.blocks.values()), self.regions)
        for group in self.fusions:
            group.note_forwards()

    @property
    def layers(self) -> dict[str, nn.Module]:
        return self.conversion.layers

    @property
    def mixtures(self) -> dict[str, Mixture]:
        return self.conversion.mixtures

    @property
    def experts(self) -> dict[str, GroupedExperts]:
        return self.conversion.experts

    @property
    def switch(self) -> Switch:
        return self.backend.switch

    @contextmanager
    def autocast(self, device_type: str, dtype: torch.dtype | None, training: bool) -> Iterator[None]:
        """The context of a forward: the backend's FP8, with `dtype` around it."""
        # A cached bf16 weight would add up a shared weight's gradients in bf16, but only where not recomputed.
        with (
            torch.autocast(device_type, dtype, enabled=dtype is not None, cache_enabled=False),
            self.backend.autocast(enabled=training and self.switch.on),
        ):
            yield

    def start_step(self) -> None:
        """The weights may have changed."""
        self.backend.start_step()
        self.fusions.start_step()

    def forward_backward(self, loss: Callable[[], torch.Tensor], new_step: bool = True) -> torch.Tensor:
        """One microbatch outside a Trainer, in the Trainer's order: `loss()` under autocast, then its backward."""
        if new_step:
            self.start_step()
        device_type = next(self.model.parameters()).device.type
        with self.autocast(device_type, autocast_dtype(device_type), self.model.training):
            value = loss()
        value.backward()
        self.backend.finish_microbatch()
        return value.detach()

    def verify(self) -> None:
        """Check that nothing has undone or doubled the work since."""
        refuse_other_checkpoints(self.model)
        present = set(self.model.modules())
        lost = [name for name, layer in self.layers.items() if layer not in present]
        lost += [type(module).__name__ for module in self.router.originals if module not in present]
        if lost:
            raise ComposerExtError(
                f"{len(lost)} modules that fp8_ckpt had converted or checkpointed are gone, such as {lost[0]}.",
                "Another algorithm or callback replaced them afterwards.",
                "List fp8_ckpt after that algorithm, or leave those modules out of `checkpoint.targets`.",
                id="modules-replaced",
            )
        for mixture in self.mixtures.values():
            for name in mixture.experts.keys() & self.experts.keys():
                report_bypassed(name, mixture.experts[name])
        if any(experts.matmul.is_fp8 for experts in self.experts.values()):
            self.backend.grouped_matmul().check_kernels(next(self.model.parameters()).device)
        self.fusions.check()
        if self.options.fp8.fuse is True and self.options.fp8.fuses and not self.fusions.fused():
            raise ComposerExtError(
                "`fp8.fuse` is true, but no layer would be fused.",
                f"{'; '.join(self.fusions.reasons()) or 'Too few layers are in FP8'}.",
                "Remove the cause, or set `fp8.fuse: auto`.",
                id="nothing-fused",
            )

    def rows(self) -> dict[str, str]:
        rows = summary_rows(self.options, self.backend, self.blocks, self.conversion, self.fusions, self.regions)
        if self.took_over_gradient_checkpointing:
            rows["Blocks checkpointed"] += "\nin place of the model's own gradient_checkpointing"
        return rows


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """bf16 on a CPU is many times slower than fp32, so there what is not FP8 stays as it is."""
    return torch.bfloat16 if device_type == "cuda" else None


def _require_untouched(model: nn.Module) -> None:
    for name, module in model.named_modules():
        if getattr(module, _MARK, False):
            raise ComposerExtError(
                f"`{name}` would be wrapped twice.",
                "fp8_ckpt has been applied to this model already: it is listed twice, or an earlier Trainer had it.",
                "List it once, and build the model anew for each Trainer.",
                id="applied-twice",
            )
        if isinstance(module, FSDPModule | FullyShardedDataParallel):
            raise ComposerExtError(
                f"`{name}` is sharded already.",
                "FSDP would lose track of layers that are converted after it.",
                "Let the Trainer shard the model, through `parallelism_config`.",
                id="already-sharded",
            )
