"""The fused loss for Hugging Face models whose last steps are known.

Between its output layer and its loss a model may scale or cap the logits, or add a term. So only these families get
the fused loss, and a test holds each one against the model's own loss and gradients.
"""

from collections.abc import Callable
from functools import partial, update_wrapper
from typing import Any

from torch import Tensor, nn

from composer_ext.train.models.language_model import loss_outputs
from composer_ext.train.models.loss import fused_cross_entropy
from composer_ext.train.models.loss_kernel import LogitShape

_PLAIN = (
    *("falcon", "gemma", "gpt2", "gpt_neox", "gptj", "llama", "mistral", "olmo", "olmo2"),
    *("phi", "phi3", "qwen2", "qwen3", "stablelm", "starcoder2"),
)
FAMILIES: dict[str, Callable[[Any], LogitShape]] = {
    **dict.fromkeys(_PLAIN, lambda config: LogitShape()),
    "cohere": lambda config: LogitShape(scale=config.logit_scale),
    "gemma2": lambda config: LogitShape(cap=config.final_logit_softcapping),
    "gemma3_text": lambda config: LogitShape(cap=config.final_logit_softcapping),
    "granite": lambda config: LogitShape(scale=1 / config.logits_scaling),
}


def logit_shape(model: Any) -> LogitShape | None:
    """None for a model that must compute its own loss. Remote code always must: it may reuse a family's name."""
    shape = FAMILIES.get(model.config.model_type)
    return shape(model.config) if shape and type(model).__module__.startswith("transformers.models.") else None


def add_fused_loss(model: nn.Module, shape: LogitShape) -> None:
    """Make `model(..., fused_targets=...)` give `loss_outputs`. Other calls, such as `generate`'s, are as before.

    The loss runs inside the model's own call because FSDP gathers the output layer only there.
    """
    model.forward = update_wrapper(partial(_forward, model, shape), type(model).forward)


def _forward(model: Any, shape: LogitShape, *args: Any, fused_targets: Tensor | None = None, **kwargs: Any) -> Any:
    if fused_targets is None:
        return type(model).forward(model, *args, **kwargs)
    trunk = getattr(model, "model", model.base_model)  # Gemma 3's `base_model` is the whole model.
    hidden, head = trunk(*args, **kwargs)[0], model.get_output_embeddings()
    return loss_outputs(fused_cross_entropy(hidden, head.weight, head.bias, fused_targets, shape), fused_targets)
