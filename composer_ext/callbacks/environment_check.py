"""The environment check, for any Trainer."""

from collections.abc import Sequence

from composer.core import Callback, Precision, State
from composer.loggers import Logger
from torch import nn

from composer_ext.algorithm import FP8Checkpointing
from composer_ext.compat.composer import device_type_of
from composer_ext.compat.other_checkpoints import checkpoints_itself
from composer_ext.compat.stock_fp8 import is_te_layer, reentrant_and_by_te, wraps_torch_checkpoint
from composer_ext.core.options import Options
from composer_ext.environment.findings import Finding, known_ids
from composer_ext.environment.gate import agree, waivers
from composer_ext.environment.run_spec import Layer, RunSpec, StockFP8, without_fp8


class EnvironmentCheck(Callback):
    """Stop a Trainer that can't work on this machine, with the cause and the fix, on every rank.

    It also judges Composer's own `amp_fp8`, where `FP8Checkpointing` is not used.
    `waive` holds ids of findings that should not stop the run; docs/checker.md lists them.
    """

    def __init__(self, waive: str | Sequence[str] = ()) -> None:
        self.waive = known_ids(waive)
        self._layers: tuple[Layer, ...] = ()
        self._said: set[Finding] = set()

    def init(self, state: State, logger: Logger) -> None:
        self._check(state, model_is_final=False)

    def fit_start(self, state: State, logger: Logger) -> None:
        self._check(state, model_is_final=True)

    def _check(self, state: State, *, model_is_final: bool) -> None:
        fp8_ckpt = next((found for found in state.algorithms if isinstance(found, FP8Checkpointing)), None)
        if fp8_ckpt:
            job = RunSpec(fp8_ckpt.options)
        elif state.precision == Precision.AMP_FP8:
            job = self._stock_job(state, model_is_final)
        else:
            job = RunSpec(without_fp8())
        device_type = device_type_of(state.device)
        agree(job, device_type, self.waive | waivers(job.options), said=self._said)

    def _stock_job(self, state: State, model_is_final: bool) -> RunSpec:
        # Widths are kept from before FSDP flattens the weights. An algorithm may still add TE layers after INIT.
        self._layers = self._layers or _te_layers(state.model)
        has_none = model_is_final and not any(map(is_te_layer, state.model.modules()))
        fsdp = state.fsdp_config
        reentrant, by_te = reentrant_and_by_te(fsdp)
        by_composer = fsdp is not None and fsdp.activation_checkpointing
        by_torch = by_composer and (reentrant or not by_te)
        by_torch = by_torch or any(map(_wraps_te_in_torch_checkpoint, state.model.modules()))
        checkpoint = {"targets": "all" if by_composer else "none", "reentrant": reentrant}
        sharded = fsdp is not None and fsdp.state_dict_type == "sharded"
        return RunSpec(
            Options.model_validate({"fp8": {"recipe": "delayed"}, "checkpoint": checkpoint}),
            stock=StockFP8(torch_checkpoint=by_torch, sharded_save=sharded),
            layers=self._layers or (() if has_none else None),
        )


def _te_layers(model: nn.Module) -> tuple[Layer, ...]:
    """One layer of each shape."""
    by_shape: dict[tuple[int, ...], Layer] = {}
    for name, module in model.named_modules():
        for weight in module.parameters(recurse=False) if is_te_layer(module) else ():
            if weight.dim() == 2:
                by_shape.setdefault(weight.shape, Layer(name, weight.shape[1], weight.shape[0]))
    return tuple(by_shape.values())


def _wraps_te_in_torch_checkpoint(module: nn.Module) -> bool:
    """Either torch's checkpoint_wrapper, or transformers' gradient checkpointing."""
    checkpoints = wraps_torch_checkpoint(module) or checkpoints_itself(module)
    return checkpoints and any(map(is_te_layer, module.modules()))
