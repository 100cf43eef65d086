"""AdamMini for llm-foundry, which builds an optimizer from parameters alone. The plug-in supplies the model later."""

from collections.abc import Iterable
from typing import Any

from torch import Tensor, nn

from composer_ext.errors import ComposerExtError, warn
from composer_ext.optim import adam_mini
from composer_ext.optim.partition import Placed


class AdamMini(adam_mini.AdamMini):
    """It has its base class's name, since Composer saves an optimizer's state under the name of its class."""

    def __init__(self, params: Iterable[Any], **settings: Any) -> None:
        self._set_up(params, settings)
        for group in self.param_groups:
            if unknown := sorted(group.keys() - self.defaults.keys() - {"params"}):
                raise ComposerExtError(
                    f"adam_mini takes no {', '.join(unknown)} under optimizer.param_groups.",
                    "A group may have its own lr, betas, eps and weight_decay.",
                    "Correct the key, or move it up beside `name`.",
                    id="adam-mini-group-keys",
                )
            has_own_decay = group["weight_decay"] not in (0, self.defaults["weight_decay"])
            if has_own_decay and any(parameter.ndim < 2 for parameter in group["params"]):
                warn(
                    "A group's weight_decay leaves its norms and biases alone: adam_mini never decays those.",
                    id="adam-mini-decay-unused",
                )

    def attach(self, model: nn.Module) -> None:
        self._attach(model)

    def _partition(self) -> dict[Tensor, Placed]:
        if not hasattr(self, "_model"):
            raise ComposerExtError(
                "adam_mini has not been given the model.",
                "It gets it through a config transform, which only llm-foundry's train script applies.",
                "In a script of your own, build composer_ext.AdamMini(model).",
                id="adam-mini-needs-model",
            )
        return super()._partition()
