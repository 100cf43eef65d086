"""Adam-mini (Zhang et al., arXiv 2406.16793): AdamW with one second moment for each block of a parameter."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping
from itertools import chain
from typing import Any, cast

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from torch.optim import Optimizer

from composer_ext.compat.optim import is_fsdp1_flattened
from composer_ext.console import notice
from composer_ext.core.dtensors import local
from composer_ext.core.validation import validate
from composer_ext.errors import ComposerExtError, warn
from composer_ext.optim.adam_mini_options import AdamMiniOptions
from composer_ext.optim.block_means import BlockMeans, moment_dtype, sharding_of, zero_second_moment
from composer_ext.optim.elementwise import run_closure
from composer_ext.optim.migration import by_row, require_known_version
from composer_ext.optim.partition import UNPLACED, Placed, partition_model, partition_table, without_indices
from composer_ext.optim.update import Operands, update

STATE_VERSION = 1


class AdamMini(Optimizer):
    """AdamW with half the state. docs/optimizers.md describes the options.

    It takes the model, whose structure says how each parameter is cut into blocks. The model may be converted to FP8,
    sharded by FSDP2 or moved off the meta device afterwards: the blocks are worked out again for new parameters.
    """

    def __init__(
        self,
        model: nn.Module,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
        weight_decay: float = 0.1,
        *,
        whole_v: bool = False,
        partition: Mapping[str, str | int] | None = None,
        verbose: bool = False,
    ) -> None:
        if not isinstance(model, nn.Module):
            raise ComposerExtError(
                f"AdamMini takes a model, not a {type(model).__name__}.",
                "It reads each parameter's role from the layers around it.",
                "Write AdamMini(model) in place of AdamMini(model.parameters()).",
                id="adam-mini-needs-model",
            )
        given = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        self._set_up(model.parameters(), given | {"whole_v": whole_v, "partition": partition, "verbose": verbose})
        self._attach(model)

    def print_partition(self) -> None:
        """Print each parameter's role and its number of blocks."""
        notice(partition_table(self._partition()))

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = run_closure(closure)
        self._follow_parameters()
        means: dict[Tensor, Tensor] = {}
        for parameters, block_means in self._pools:
            means.update(zip(parameters, block_means([self._gradient(p) for p in parameters]), strict=True))
        for group in self.param_groups:
            operands = [self._advance(p, means[p]) for p in group["params"] if p in means and p.grad is not None]
            if operands:
                update(operands, float(group["lr"]), group["betas"], group["eps"], group["weight_decay"])
        return loss

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group in state_dict["param_groups"]:
            _check_version(group.get("adam_mini_version"))
        self._follow_parameters()
        keys = chain.from_iterable(group["params"] for group in state_dict["param_groups"])
        moments = {
            parameter: state_dict["state"][key]["exp_avg_sq"]
            for key, parameter in zip(keys, self._parameters(), strict=False)  # The base class compares the lengths.
            if state_dict["state"].get(key)
        }
        for parameter, moment in moments.items():
            name, blocks = self._placed[parameter]
            # By the local shape: torch labels the shard of a full checkpoint's tensor with the shape that it expected.
            if blocks.was_unplaced and local(moment).shape == local(parameter).shape:
                moments[parameter] = moment = by_row(moment, parameter, blocks)
            if moment.shape != (expected := blocks.moment_shape(parameter.shape)):
                raise ComposerExtError(
                    f"The saved AdamMini state does not fit `{name}`.",
                    f"Its second moment has the shape {tuple(moment.shape)}, and this partition needs {expected}.",
                    "Resume with the model and `partition` that it was saved with, or load the weights only.",
                    id="adam-mini-state-mismatch",
                )
        super().load_state_dict(state_dict)
        for parameter, moment in moments.items():  # The base class has rounded them to the parameter's dtype.
            self.state[parameter]["exp_avg_sq"] = moment.to(parameter.device, moment_dtype(parameter))

    def __getstate__(self) -> dict[str, Any]:
        kept = {"_options": self._options, "_model": self._model, "_unplaced": self._unplaced}
        return super().__getstate__() | kept | {"_followed": []}

    def _set_up(self, parameters: Iterable[Any], settings: Mapping[str, Any]) -> None:
        self._options = validate(AdamMiniOptions, settings, "optimizer")
        defaults = self._options.model_dump(include={"lr", "betas", "eps", "weight_decay"})
        super().__init__(parameters, defaults | {"adam_mini_version": STATE_VERSION})
        self._followed: list[tuple[Any, ...]] = []
        self._unplaced: set[str] = set()

    def _attach(self, model: nn.Module) -> None:
        self._model = model
        self._warn_of_unplaced(self._partition())

    def _parameters(self) -> list[Tensor]:
        return [parameter for group in self.param_groups for parameter in group["params"]]

    def _partition(self) -> dict[Tensor, Placed]:
        if any(map(is_fsdp1_flattened, self._model.parameters())):
            raise fsdp1_error()
        return partition_model(self._model, self._options.partition, self._options.whole_v)

    def _follow_parameters(self) -> None:
        """Work out the blocks anew whenever the parameters have been replaced, moved, frozen or unfrozen."""
        # The ids are safe from reuse: `_placed` keeps the parameters alive.
        current = [(id(p), p.requires_grad, p.device, p.shape) for p in self._parameters()]
        if current == self._followed:
            return
        self._placed = self._partition()
        if strays := sum(parameter not in self._placed for parameter in self._parameters()):
            raise ComposerExtError(
                f"{strays} of AdamMini's parameters are not in its model.",
                "They were added from elsewhere, or the model's own were replaced, as sharding and `to_empty` do.",
                "Build the optimizer after that, or put the model's new parameters in its `param_groups`.",
                id="adam-mini-stray-parameters",
            )
        self._warn_of_unplaced(self._placed)
        if self._options.verbose and not self._followed:
            self.print_partition()
        alike = defaultdict(list)
        for parameter in self._parameters():
            if parameter.requires_grad:
                alike[parameter.device, sharding_of(parameter)].append(parameter)
                # Also where no gradient ever comes: torch's loader wants state for every trainable parameter.
                self._state_of(parameter)
        self._pools = [(pool, BlockMeans(pool, [self._placed[p].blocks for p in pool])) for pool in alike.values()]
        self._followed = current

    def _warn_of_unplaced(self, placed: Mapping[Tensor, Placed]) -> None:
        names = {without_indices(name) for p, (name, cut) in placed.items() if cut.role == UNPLACED and p.requires_grad}
        if new := sorted(names - self._unplaced):
            self._unplaced.update(new)
            warn(
                f"AdamMini can't tell the role of {', '.join(new)}, and updates them as plain Adam does, with its full "
                f"state. To choose their blocks, list them under `partition`, as in {{'{new[0]}': 'row'}}.",
                id="adam-mini-role-unknown",
            )

    def _state_of(self, parameter: Tensor) -> dict[str, Any]:
        state = self.state[parameter]
        if not state:
            moment = zero_second_moment(parameter, self._placed[parameter].blocks)
            state.update(step=0, exp_avg=torch.zeros_like(parameter), exp_avg_sq=moment)
        return state

    def _gradient(self, parameter: Tensor) -> Tensor | None:
        if (gradient := parameter.grad) is None:
            return None
        if gradient.is_sparse or gradient.is_complex():
            raise ComposerExtError(
                f"AdamMini can't update `{self._placed[parameter].name}`.",
                "Its gradient is sparse or complex.",
                "Build embeddings with sparse=False, or use another optimizer.",
                id="adam-mini-parameter",
            )
        if isinstance(parameter, DTensor) and cast(DTensor, gradient).placements != parameter.placements:
            # Tensor parallelism can leave a gradient unreduced. FSDP2 never does.
            gradient = parameter.grad = cast(DTensor, gradient).redistribute(placements=parameter.placements)
        return local(gradient)

    def _advance(self, parameter: Tensor, block_means: Tensor) -> Operands:
        state = self._state_of(parameter)
        state["step"] += 1
        tensors = parameter, cast(Tensor, parameter.grad), state["exp_avg"], state["exp_avg_sq"]
        weight, gradient, first, second = map(local, tensors)
        decays = self._placed[parameter].blocks.decays
        return Operands(weight, gradient, first, second, block_means, state["step"], decays)


def fsdp1_error() -> ComposerExtError:
    return ComposerExtError(
        "AdamMini does not run under FSDP1.",
        "FSDP1 flattens the parameters, which hides their rows and heads.",
        "Use FSDP2: set FSDP_VERSION=2 for Composer or llm-foundry, or launch with `composer-ext train`. "
        "Or keep FSDP1, with decoupled_adamw.",
        id="adam-mini-fsdp1",
    )


def _check_version(version: int | None) -> None:
    if version is None:
        raise ComposerExtError(
            "This optimizer state is not AdamMini's.",
            "It has no `adam_mini_version`.",
            "Resume with the optimizer that saved it, or load the weights only.",
            id="adam-mini-other-state",
        )
    require_known_version("AdamMini", version, STATE_VERSION)
