"""A setting not given under `fp8_ckpt` follows the rest of the YAML before it follows the default."""

from collections.abc import Mapping
from typing import Any

from composer_ext.core.options import Options
from composer_ext.core.validation import Section, validate

# llm-foundry names a part by its kind of module.
_PARTS = {
    "mptblock": ("block",),
    **dict.fromkeys(["multihead_attention", "multiquery_attention", "grouped_query_attention"], ("attn",)),
    **dict.fromkeys(["mptmlp", "mptglu", "te_ln_mlp"], ("ffn",)),
    **dict.fromkeys(["layernorm", "low_precision_layernorm", "rmsnorm", "low_precision_rmsnorm"], ("norm_1", "norm_2")),
}


def inherit(own: Any, yaml: Mapping[str, Any]) -> Options:
    """The options for what was written under `fp8_ckpt`, in a run whose top-level keys are `yaml`."""
    options = validate(Options, own, "algorithms.fp8_ckpt")
    fsdp, model = _written(yaml.get("fsdp_config")), _written(yaml.get("model"))
    given = options.given().get("checkpoint", {})
    checkpoint: dict[str, Any] = {}
    if "activation_checkpointing_reentrant" in fsdp:
        checkpoint["reentrant"] = fsdp["activation_checkpointing_reentrant"]
    if fsdp.get("activation_cpu_offload") and given.get("targets") != "none":
        checkpoint["offload"] = True
    if options.budget is None:  # Otherwise the planner's choice comes first.
        asks_to_checkpoint = options.checkpoint.kept or options.checkpoint.offload or "offload" in checkpoint
        if fsdp.get("activation_checkpointing") is False and not asks_to_checkpoint:
            checkpoint["targets"] = "none"
        elif target := model.get("activation_checkpointing_target"):
            checkpoint["targets"] = _targets(target)

    settings: dict[str, Any] = {"checkpoint": checkpoint} if checkpoint else {}
    if yaml.get("compile_config") is not None:
        settings["compile"] = dict(yaml["compile_config"]) or True
    if yaml.get("precision_config") and "delayed" in options.fp8.abilities.recipes and options.fp8.abilities.is_fp8:
        settings["fp8"] = {"recipe": "delayed"}
    return validate(Options, options.over(settings), "algorithms.fp8_ckpt")


def _written(section: Section | Mapping[str, Any] | None) -> Mapping[str, Any]:
    """Only the keys that the user wrote: a default must not pass for a choice."""
    return section.model_dump(exclude_unset=True) if isinstance(section, Section) else section or {}


def _targets(target: str | list[str] | Mapping[str, Any]) -> dict[str, Any]:
    if not isinstance(target, Mapping):
        target = dict.fromkeys([target] if isinstance(target, str) else target, "all")
    return {
        # To llm-foundry, a bare number is a count of blocks.
        part: f"first-{selector}" if isinstance(selector, int) else selector
        for kind, selector in target.items()
        for part in _PARTS.get(kind.lower(), (kind,))
    }
