"""Muon (Jordan et al., 2024) on the blocks' matrices and AdamW on the rest, as one optimizer: Composer takes only one.

Muon orthogonalises a matrix's momentum, for which it needs all of it. Ranks that shard the matrices take turns: each
receives one whole matrix, orthogonalises it, and sends the rows back. So the work falls with the number of shards.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import ParamsT

from composer_ext.compat.optim import newton_schulz
from composer_ext.core.blocks import find_blocks
from composer_ext.core.dtensors import local
from composer_ext.errors import ComposerExtError
from composer_ext.optim.block_means import sharding_of
from composer_ext.optim.elementwise import adamw_state, run_closure, step_adamw, with_gradients
from composer_ext.optim.expert_layout import mixture_blocks
from composer_ext.optim.migration import require_known_version
from composer_ext.optim.options import FIRST_TORCH_WITH_MUON
from composer_ext.optim.partition import output_axis

STATE_VERSION = 1
# Liu et al. (arXiv 2502.16982) scale the update to AdamW's usual size, so that one learning rate serves both.
_ADAMW_RMS = 0.2


class Muon(Optimizer):
    """Groups with `use_muon` step as torch's Muon does under `adjust_lr_fn="match_rms_adamw"`."""

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        betas: tuple[float, float] = (0.9, 0.95),
        eps: float = 1e-8,
    ) -> None:
        if not hasattr(torch.optim, "Muon"):
            raise ComposerExtError(
                f"muon needs torch {FIRST_TORCH_WITH_MUON} or later.",
                f"This is torch {torch.__version__}, which has no torch.optim.Muon.",
                "Set optimizer.name=adamw, or install a newer torch: see docs/install.md.",
                id="muon-missing",
            )
        defaults: dict[str, Any] = {"lr": lr, "weight_decay": weight_decay, "momentum": momentum, "nesterov": nesterov}
        defaults |= {"betas": betas, "eps": eps, "use_muon": False, "muon_version": STATE_VERSION}
        super().__init__(params, defaults)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        for group in state_dict["param_groups"]:
            require_known_version("Muon", group.get("muon_version", STATE_VERSION), STATE_VERSION)
        super().load_state_dict(state_dict)

    @torch.no_grad()
    def step(self, closure: Callable[[], Any] | None = None) -> Any:  # type: ignore[override]
        loss = run_closure(closure)
        for group in self.param_groups:
            self._add_state(group)
            if group["use_muon"]:
                self._step_muon(group)
            else:
                step_adamw(self, group, group["weight_decay"])
        return loss

    def _add_state(self, group: dict[str, Any]) -> None:
        """Also where no gradient has come yet: torch's loader wants state for every trainable parameter."""
        for parameter in group["params"]:
            if parameter.requires_grad and not self.state.get(parameter):
                if group["use_muon"]:
                    self.state[parameter]["momentum_buffer"] = torch.zeros_like(parameter)
                else:
                    adamw_state(self, parameter)

    def _step_muon(self, group: dict[str, Any]) -> None:
        divided = []
        for parameter in with_gradients(group):
            if parameter.ndim == 2 and _shard_group(parameter):
                divided.append(parameter)
            elif local(parameter).numel():  # Stacked experts are sharded by expert, so a rank's own are whole.
                _apply(parameter, _orthogonalised(self._direction(parameter, group)), group)
        if not divided:
            return
        ranks = _shard_group(divided[0])
        assert ranks is not None
        divided.sort(key=torch.numel)  # A turn lasts as long as its largest matrix takes.
        for start in range(0, len(divided), ranks.size()):
            turn = divided[start : start + ranks.size()]
            directions = [self._direction(parameter, group) for parameter in turn]
            updates = _orthogonalised_across(ranks, directions, [parameter.shape for parameter in turn])
            for parameter, update in zip(turn, updates, strict=True):
                _apply(parameter, update, group)

    def _direction(self, parameter: Any, group: dict[str, Any]) -> Tensor:
        """Advances the momentum. The result is in bf16, in which the iteration runs."""
        gradient, average = local(parameter.grad), local(self.state[parameter]["momentum_buffer"])
        average.lerp_(gradient, 1 - group["momentum"])
        return (gradient.lerp(average, group["momentum"]) if group["nesterov"] else average).bfloat16()


def split_for_muon(groups: list[dict[str, Any]], model: nn.Module) -> list[dict[str, Any]]:
    """Each group in two. Muon takes the weights of the blocks' linear layers and experts, but no router's."""
    modules = [module for block in find_blocks(model).values() for module in block.modules()]
    linears = [module for module in modules if output_axis(module) is not None]
    in_mixtures = mixture_blocks(model)
    matrices: set[Tensor] = {it for layer in linears for it in layer.parameters(recurse=False) if it.ndim == 2}
    matrices = (matrices - in_mixtures.keys()) | {weight for weight, blocks in in_mixtures.items() if blocks.stacked}
    return [
        {**group, "params": members, "use_muon": use_muon}
        for group in groups
        for use_muon in (True, False)
        if (members := [parameter for parameter in group["params"] if (parameter in matrices) == use_muon])
    ]


def _shard_group(parameter: Tensor) -> dist.ProcessGroup | None:
    """The ranks that divide its rows among them, if there are several."""
    if (sharding := sharding_of(parameter)) and sharding.mesh.size(sharding.mesh_dim) > 1:
        return sharding.mesh.get_group(sharding.mesh_dim)
    return None


def _orthogonalised(direction: Tensor) -> Tensor:
    """A stack of experts goes through batched matmuls, so the launches don't grow with their number."""
    return (torch.vmap(newton_schulz()) if direction.ndim == 3 else newton_schulz())(direction)


def _orthogonalised_across(ranks: dist.ProcessGroup, shards: list[Tensor], shapes: list[torch.Size]) -> list[Tensor]:
    """This rank's rows of each result. The first rank works on the first matrix, and so on."""
    count, rank = ranks.size(), ranks.rank()
    rows, columns = shapes[rank] if rank < len(shapes) else (0, 0)
    # Shards are cut as torch.chunk cuts, so the last ones may be short or empty.
    most = math.ceil(rows / count)
    in_whole = [len(range(rows)[other * most : (other + 1) * most]) * columns for other in range(count)]
    in_shards = [shard.numel() for shard in shards] + [0] * (count - len(shards))
    flat = torch.cat([shard.flatten() for shard in shards])
    whole = flat.new_empty(rows * columns)
    dist.all_to_all_single(whole, flat, in_whole, in_shards, ranks)
    if rows:
        whole = _orthogonalised(whole.view(rows, columns)).flatten()
    dist.all_to_all_single(flat, whole, in_shards, in_whole, ranks)
    return [part.view_as(shard) for part, shard in zip(flat.split(in_shards), shards, strict=False)]


def _apply(parameter: Tensor, update: Tensor, group: dict[str, Any]) -> None:
    scale = _ADAMW_RMS * math.sqrt(max(parameter.shape[-2:]))
    local(parameter).mul_(1 - group["lr"] * group["weight_decay"]).add_(update, alpha=-group["lr"] * scale)
