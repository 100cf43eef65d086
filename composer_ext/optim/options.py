"""The YAML's `optimizer` section. A key that is not given has the optimizer's own default."""

import re
from collections.abc import Iterator
from typing import Annotated, Any

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeFloat, PositiveFloat, ValidationError

from composer_ext.core.unsupported import FOUNDRY_ROUTE, refusing
from composer_ext.core.validation import Problem, Section, any_case, problems_in
from composer_ext.optim.adam_mini_options import AdamMiniOptions

_KEYS = {
    "adamw": {"lr", "betas", "eps", "weight_decay", "amsgrad"},
    "muon": {"lr", "betas", "eps", "weight_decay", "momentum", "nesterov"},
    "decoupled_adamw": {"lr", "betas", "eps", "weight_decay", "amsgrad"},
    "decoupled_lionw": {"lr", "betas", "weight_decay"},
    "decoupled_sgdw": {"lr", "momentum", "dampening", "nesterov", "weight_decay"},
    "adam_mini": set(AdamMiniOptions.model_fields),
}
_REFUSED = {
    name: f"composer-ext leaves {name} to llm-foundry. {FOUNDRY_ROUTE}" for name in ("adalr_lion", "clip_lion", "no_op")
}

FIRST_TORCH_WITH_MUON = "2.9"


def _pattern(text: str) -> str:
    try:
        re.compile(text)
    except re.error as error:
        raise ValueError(f"`{text}` is not a regular expression: {error}.") from None
    return text


Pattern = Annotated[str, AfterValidator(_pattern)]
Share = Annotated[float, Field(ge=0, lt=1)]


class _Hyperparameters(Section):
    lr: PositiveFloat | None = None
    """The peak learning rate."""
    betas: tuple[Share, Share] | None = None
    """Decay rates of the running averages. Under muon, those of its AdamW."""
    eps: NonNegativeFloat | None = None
    """Added to the denominator."""
    weight_decay: NonNegativeFloat | None = None
    """For `decoupled_*`, the share that weights lose in a step at the peak rate. The others multiply it by lr."""
    amsgrad: bool | None = None
    """For adamw and decoupled_adamw."""
    momentum: Share | None = None
    """For muon and decoupled_sgdw."""
    dampening: Share | None = None
    """For decoupled_sgdw."""
    nesterov: bool | None = None
    """For muon and decoupled_sgdw."""

    @property
    def keywords(self) -> dict[str, Any]:
        """What was given, as keywords for the optimizer."""
        return self.model_dump(include=set().union(*_KEYS.values()), exclude_none=True)


class ParameterGroup(_Hyperparameters):
    param_str_match: Pattern
    """A regular expression, searched for in parameter names. A parameter joins the first group that matches."""


class OptimizerConfig(_Hyperparameters):
    name: Annotated[str, any_case(*_KEYS), refusing(_REFUSED)]
    """`adamw`, `muon`, `adam_mini`, `decoupled_adamw`, `decoupled_lionw` or `decoupled_sgdw`."""
    whole_v: bool | None = None
    """For adam_mini: one block for all of a layer's V."""
    partition: Any = None
    """For adam_mini: globs on names, each with its kind of block."""
    verbose: bool | None = None
    """For adam_mini: print the partition."""
    param_groups: list[ParameterGroup] = Field(default_factory=list)
    """Parameters with settings of their own."""
    disable_grad: Annotated[
        list[Pattern], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
    ] = Field(default_factory=list)
    """Regular expressions for the names of parameters to freeze."""

    def conflicts(self) -> Iterator[Problem]:
        sections = {"": self, **{f"param_groups.{index}.": group for index, group in enumerate(self.param_groups)}}
        for prefix, section in sections.items():
            for key in sorted(section.keywords.keys() - _KEYS[self.name]):
                yield prefix + key, f"{self.name} has no such setting. It has {', '.join(sorted(_KEYS[self.name]))}."
        if self.name == "adam_mini":
            try:
                AdamMiniOptions.model_validate(
                    {key: getattr(self, key) for key in self.keywords.keys() & _KEYS[self.name]}
                )
            except ValidationError as error:
                yield from problems_in(error)
        if self.name == "adam_mini" and self.param_groups:
            yield "param_groups", "adam_mini forms its own groups. Remove this key."
        if self.name == "decoupled_sgdw" and self.lr is None:
            yield "lr", "decoupled_sgdw has no default learning rate."
        if self.name == "decoupled_sgdw" and self.nesterov and (not self.momentum or self.dampening):
            yield "nesterov", "This needs `momentum`, and no `dampening`."
