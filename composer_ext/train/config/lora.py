"""The YAML's `model.peft_config`, with the keys and defaults of peft's LoraConfig. Nothing here imports torch."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveFloat, PositiveInt

from composer_ext.core.unsupported import left_to_foundry
from composer_ext.core.validation import Section, any_case
from composer_ext.train.config.mpt_parts import Probability


def _names_or_pattern(value: Any) -> Any:
    if isinstance(value, str):
        try:
            re.compile(value)
        except re.error as error:
            raise ValueError(f"Text is taken as a regular expression, and this is none: {error}.") from None
    elif value is not None and not (isinstance(value, list) and all(isinstance(name, str) for name in value)):
        raise ValueError(f"Expected a list of names or a regular expression, got {value!r}.")
    return value


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, int | str) else value


def _initialisation(value: Any) -> Any:
    if isinstance(value, bool) or value == "gaussian":
        return value
    raise ValueError(f"Expected true, false or gaussian, got {value!r}. Schemes that read weights or data are not run.")


Modules = Annotated[list[str] | str | None, BeforeValidator(_names_or_pattern)]
# A whole number stays one in an exported adapter's config, where peft declares an int.
Alpha = Annotated[PositiveFloat, AfterValidator(lambda value: int(value) if value.is_integer() else value)]


class LoraSettings(Section):
    peft_type: Annotated[str, any_case("LORA")] = "LORA"
    """The only kind of adapter."""
    task_type: Annotated[str, any_case("CAUSAL_LM")] = "CAUSAL_LM"
    """The only task."""
    r: PositiveInt = 8
    """The adapters' rank."""
    lora_alpha: Alpha = 8
    """An adapter's output is multiplied by lora_alpha / r."""
    use_rslora: bool = False
    """Divide by the square root of `r` instead."""
    lora_dropout: Probability = 0.0
    """Dropout on each adapter's input."""
    target_modules: Modules = None
    """The layers to adapt: the ends of their names, one regular expression, or `all-linear`. peft chooses when null."""
    exclude_modules: Modules = None
    """Layers to leave out of those."""
    layers_to_transform: Annotated[list[NonNegativeInt] | None, BeforeValidator(_listed)] = None
    """Adapt only the blocks with these numbers."""
    layers_pattern: Annotated[list[str] | None, BeforeValidator(_listed)] = None
    """The name of the list of blocks, where peft does not find it."""
    rank_pattern: dict[str, PositiveInt] = Field(default_factory=dict)
    """Another `r` for the layers whose names end so."""
    alpha_pattern: dict[str, Alpha] = Field(default_factory=dict)
    """Another `lora_alpha` for the layers whose names end so."""
    modules_to_save: Annotated[list[str] | None, BeforeValidator(_listed)] = None
    """Modules to train in full, such as `embed_tokens` and `lm_head`."""
    bias: Annotated[str, any_case("none", "all", "lora_only")] = "none"
    """Which of the base model's biases to train."""
    init_lora_weights: Annotated[bool | Literal["gaussian"], BeforeValidator(_initialisation)] = True
    """With `true` or `gaussian`, an adapter starts by adding nothing. With `false` both its matrices are random."""
    fan_in_fan_out: bool = False
    """The layers store their weights transposed, as GPT-2's do."""
    inference_mode: Annotated[Any, left_to_foundry("frozen adapters", False)] = None
    use_dora: Annotated[Any, left_to_foundry("DoRA", False)] = None
