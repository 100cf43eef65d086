"""Model settings that llm-foundry accepts and composer-ext does not: each is refused with the next route."""

from typing import Any

from pydantic import BeforeValidator

FOUNDRY_ROUTE = (
    "Use llm-foundry's own train script, where `algorithms: [fp8_ckpt]` works too once composer-ext is installed "
    "beside it (docs/llm-foundry.md)."
)


def left_to_foundry(feature: str, *neutral: Any) -> BeforeValidator:
    """A field validator that takes only null and the `neutral` values, with which the feature is off."""

    def check(value: Any) -> Any:
        if value is not None and value not in neutral:
            raise ValueError(f"composer-ext leaves {feature} to llm-foundry. {FOUNDRY_ROUTE}")
        return value

    return BeforeValidator(check)


def refusing(reasons: dict[str, str]) -> BeforeValidator:
    """A field validator that answers each of these values with its reason."""

    def check(value: Any) -> Any:
        if reason := reasons.get(str(value).lower()):
            raise ValueError(reason)
        return value

    return BeforeValidator(check)
