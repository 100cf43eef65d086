"""The two parts of a Hugging Face model, besides attention, that depend on the whole row and not on one token."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from composer_ext.parallel.sequence_split import SequenceSplit
from composer_ext.train.models.loss_kernel import IGNORED


class WholeRowRotary:
    """`dynamic` and `longrope` choose their frequencies by the last position, which only one rank holds.

    So while `last_position` is set, the model's rotary embeddings get it as one more column, which is then dropped.
    """

    def __init__(self, model: nn.Module) -> None:
        self.last_position: Tensor | None = None
        for module in model.modules():
            if hasattr(module, "rope_type"):
                module.register_forward_pre_hook(self._add_column, with_kwargs=True)
                module.register_forward_hook(self._drop_column)

    def _add_column(self, module: nn.Module, args: Any, kwargs: Any) -> Any:
        if self.last_position is None:
            return None
        positions = kwargs["position_ids"] if "position_ids" in kwargs else args[1]
        longer = torch.cat((positions, self.last_position.expand(len(positions), 1)), 1)
        if "position_ids" in kwargs:
            return args, kwargs | {"position_ids": longer}
        return (args[0], longer, *args[2:]), kwargs

    def _drop_column(self, module: nn.Module, args: Any, tables: Sequence[Tensor]) -> Any:
        return None if self.last_position is None else tuple(table[:, :-1] for table in tables)


def with_balance_loss(
    outputs: dict[str, Tensor],
    config: Any,
    router_logits: Sequence[Tensor] | None,
    labels: Tensor,
    split: SequenceSplit,
) -> dict[str, Tensor]:
    """Add this rank's part of a mixture's auxiliary loss. The mean over the ranks is that of the whole rows.

    The loss is the experts' shares of the tokens times their mean probabilities, as in the Switch Transformer. The
    shares have no gradient, so they are all that the ranks need to exchange.
    """
    if not router_logits:
        return outputs
    is_token = split.own(torch.ones_like(labels)).flatten()
    experts, top_k = router_logits[0].shape[-1], config.num_experts_per_tok
    chosen, probabilities = labels.new_zeros(experts), torch.zeros(experts, device=labels.device)
    for logits in router_logits:
        scores = logits.softmax(-1)
        chosen.scatter_add_(0, scores.topk(top_k).indices.flatten(), is_token.repeat_interleave(top_k))
        probabilities = probabilities + (scores.float() * is_token[:, None]).sum(0)
    count = len(router_logits) * labels.numel()
    balance = experts * (split.total(chosen) / count * probabilities).sum() * (split.degree / count)
    has_targets = (labels[:, 1:] != IGNORED).any()
    return outputs | {"loss": outputs["loss"] + config.router_aux_loss_coef * balance * has_targets}
