"""A Hugging Face model's loss, computed inside its own call, because FSDP gathers the output layer only there.

The model's own forward always runs, so whatever it does before its output layer is kept. For the fused loss, that
layer then hands back no logits, and takes the loss of its input instead.
"""

from dataclasses import dataclass
from functools import partial, update_wrapper
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.nn import functional

from composer_ext.compat.hf_peft import running_module
from composer_ext.parallel.sequence_split import SequenceSplit
from composer_ext.train.models.hf_attention import HFAttention
from composer_ext.train.models.hf_balance import balance_loss
from composer_ext.train.models.language_model import Batch, loss_outputs, own_targets, real_tokens, share_of_loss
from composer_ext.train.models.loss import fused_cross_entropy, plain_cross_entropy
from composer_ext.train.models.loss_kernel import IGNORED, LogitShape


class LossPlan(NamedTuple):
    shape: LogitShape | None = None
    """What the model does to its logits, for the fused loss. None takes the loss of all its logits at once."""
    auxiliary_weight: float = 0.0
    """What multiplies the `aux_loss` of a mixture of experts."""
    top_k: int = 0
    """With this many experts a token, `balance_loss` is that `aux_loss`. 0 where it is of another kind."""
    own: bool = False
    """The model's own loss has a further term, which only a call with labels gives."""


def linear_head(model: Any) -> nn.Linear | None:
    """The output layer, if the fused loss can stand in for it."""
    head = running_module(model.get_output_embeddings())
    return head if type(head) is nn.Linear else None


def add_loss(model: Any, plan: LossPlan) -> None:
    """Make `model(..., targets=...)` give `loss_outputs`. Other calls, such as `generate`'s, are as before.

    A mixture's term comes apart from the cross-entropy, as `auxiliary`, with the `router_logits` that it is made of.
    """
    fused = None
    if plan.shape and (head := linear_head(model)):
        fused = _Fused(plan.shape)
        head.forward = partial(_head_forward, head, fused)  # type: ignore[method-assign]
    model.forward = update_wrapper(partial(_forward, model, plan, fused), type(model).forward)


def batch_outputs(
    model: Any, plan: LossPlan, attention: HFAttention, batch: Batch, split: SequenceSplit
) -> dict[str, Tensor]:
    """A `LanguageModel`'s outputs, after `add_loss`. Only the loss has the auxiliary term: metrics do not."""
    if "labels" not in batch:
        return {"logits": attention.call(model, batch, split).logits}
    labels = batch["labels"]
    outputs = attention.call(model, batch, split, targets=own_targets(labels, split))
    result = share_of_loss({key: outputs[key] for key in ("loss", "summed", "tokens")}, labels, split)
    if "auxiliary" not in outputs:
        return result
    if plan.top_k:
        auxiliary = balance_loss(outputs["router_logits"], plan.top_k, real_tokens(batch), split)
    else:
        auxiliary = outputs["auxiliary"].where(result["tokens"] > 0, 0)
    return result | {"loss": result["loss"] + plan.auxiliary_weight * auxiliary}


@dataclass
class _Fused:
    """Carries the targets to the output layer and the loss back, past a forward that has no place for them."""

    shape: LogitShape
    targets: Tensor | None = None
    summed: Any = None


def _head_forward(head: nn.Linear, fused: _Fused, hidden: Tensor) -> Tensor:
    if fused.targets is None:
        return functional.linear(hidden, head.weight, head.bias)
    fused.summed = fused_cross_entropy(hidden, head.weight, head.bias, fused.targets, fused.shape)
    return hidden.new_empty(len(hidden), 0, head.out_features)


def _forward(
    model: Any, plan: LossPlan, fused: _Fused | None, *args: Any, targets: Tensor | None = None, **kwargs: Any
) -> Any:
    forward = partial(type(model).forward, model, *args, **kwargs)
    if targets is None:
        return forward()
    if plan.own:
        outputs = forward(labels=functional.pad(targets[:, :-1], (1, 0), value=IGNORED))
        result = loss_outputs(plain_cross_entropy(outputs.logits.detach(), targets), targets)
        return result | {"loss": outputs.loss.where(result["tokens"] > 0, 0)}
    if fused:
        fused.targets = targets
        try:
            outputs, summed = forward(), fused.summed
        finally:
            fused.targets = fused.summed = None
    else:
        outputs = forward()
        summed = plain_cross_entropy(outputs.logits, targets)
    result = loss_outputs(summed, targets)
    if plan.auxiliary_weight and isinstance(getattr(outputs, "aux_loss", None), Tensor):
        result |= {"auxiliary": outputs.aux_loss, "router_logits": outputs.router_logits}
    return result
