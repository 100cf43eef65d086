"""The plug-in for llm-foundry's train script, which finds it through the entry points in pyproject.toml.

That script loads this module for every config, ours or not, so the rest of the package is imported only when a
config names it. Nothing here imports llm-foundry.
"""

from collections.abc import Mapping
from typing import Any

import torch
from composer import Callback, State
from composer.loggers import Logger
from composer.utils import FSDPConfig

from composer_ext.errors import ComposerExtError

_OUR_NAMES = {"algorithms": ("fp8_ckpt",), "callbacks": ("fp8_monitor", "environment_check")}
_HANDOVER = "composer_ext_handover"
# llm-foundry would call these unused, and advise moving them under `variables`, where they do nothing.
_ONLY_IN_OUR_SCRIPT = ("cp_config", "save_in_background")


def adapt_config(config: dict[str, Any]) -> dict[str, Any]:
    """Move into `fp8_ckpt` the work that it takes over. A config with none of our names is returned as it is."""
    for section, names in _OUR_NAMES.items():
        if any(name in names for name in _names_in(config.get(section))):
            from composer_ext.train.config.overrides import by_name

            named = by_name(config[section], section)  # llm-foundry takes only a mapping.
            config = config | {section: {name: keywords for name, keywords in named.items() if keywords is not False}}

    handover = None
    if "fp8_ckpt" in _names_in(config.get("algorithms")):
        handover = {"precision_config": config.get("precision_config")}
        config = _with_fp8_ckpt(config)
    if isinstance(optimizer := config.get("optimizer"), Mapping) and optimizer.get("name") == "adam_mini":
        handover = handover or {}
    if handover is None:
        return config
    from composer_ext.train.config.overrides import by_name

    return config | {"callbacks": {_HANDOVER: handover, **by_name(config.get("callbacks"), "callbacks")}}


class Handover(Callback):
    """Gives our parts what llm-foundry's builders do not. At INIT, callbacks run before algorithms."""

    def __init__(self, precision_config: dict[str, Any] | None = None) -> None:
        self._precision_config = precision_config

    def init(self, state: State, logger: Logger) -> None:
        from composer_ext.compat.composer import set_precision_config
        from composer_ext.optim.adam_mini import fsdp1_error
        from composer_ext.optim.bare_parameters import AdamMini

        if self._precision_config:
            set_precision_config(state, self._precision_config)  # As the Trainer's argument of that name does.
        for optimizer in state.optimizers:
            if isinstance(optimizer, AdamMini):
                if isinstance(state.fsdp_config, FSDPConfig):
                    raise fsdp1_error()
                optimizer.attach(state.model)


def _names_in(section: Any) -> list[Any]:
    entries = section if isinstance(section, list) else [section]
    return [name for entry in entries for name in (entry if isinstance(entry, Mapping) else [entry])]


def _with_fp8_ckpt(config: dict[str, Any]) -> dict[str, Any]:
    from composer_ext.core.fp8.abilities import BACKENDS
    from composer_ext.core.inherit import inherit
    from composer_ext.core.precision import outer_precision

    # Inherited now, because on one device the script drops `fsdp_config` before the algorithm could read it.
    options = inherit(config["algorithms"]["fp8_ckpt"], config)
    if config.get("tp_config") and options.fp8.abilities.is_fp8:
        raise ComposerExtError(
            "fp8_ckpt's FP8 does not run under `tp_config`.",
            "Its layers take whole weights, and tensor parallelism would hand them parts.",
            "Remove `tp_config`, or set `fp8.backend: none` to checkpoint without FP8.",
            id="tensor-parallel",
        )
    for key in filter(config.get, _ONLY_IN_OUR_SCRIPT):
        raise ComposerExtError(
            f"llm-foundry's script can't honour `{key}`.",
            "That setting belongs to composer-ext's own train script.",
            "Remove it, or run the YAML with `composer-ext train`.",
            id="needs-our-script",
        )
    dropped = ("compile_config", "precision_config", *_ONLY_IN_OUR_SCRIPT)
    adapted = {key: value for key, value in config.items() if key not in dropped}
    adapted["algorithms"] = config["algorithms"] | {"fp8_ckpt": options.given()}
    asked = str(config.get("precision"))
    if (precision := outer_precision(asked, on_cpu=not torch.cuda.is_available())) != asked:
        adapted["precision"] = precision
    if isinstance(config.get("model"), Mapping):
        backends = {name: BACKENDS[name] for name in (options.fp8.backend, options.fp8.fallback) if name}
        without_te = [name for name, it in backends.items() if it.is_fp8 and it.package != "transformer-engine"]
        adapted["model"] = _with_torch_layers(config["model"], without_te)
    return adapted


def _with_torch_layers(model: Mapping[str, Any], backends_without_te: list[str]) -> dict[str, Any]:
    """Layers built as Transformer Engine's would escape `exclude`, the fallback and the plain checkpoint keys."""
    if (model.get("ffn_config") or {}).get("ffn_type") == "te_ln_mlp":
        # That fused layer has no torch twin, so the model is taken with the TE layers that it builds.
        if backends_without_te:
            raise ComposerExtError(
                f"`ffn_type: te_ln_mlp` can't run on the {backends_without_te[0]} backend.",
                "It is a fused Transformer Engine layer.",
                "Use `fp8.backend: te` with no such fallback, or for a new run `ffn_type: mptmlp`.",
                id="te-layers-need-te",
            )
        return dict(model)
    fc_type = model.get("fc_type")
    keywords = dict(fc_type) if isinstance(fc_type, Mapping) else {"name": fc_type}
    if keywords.get("name") != "te":
        return dict(model)
    if extra := sorted(keywords.keys() - {"name", "bias", "device"}):
        raise ComposerExtError(
            f"fp8_ckpt can't honour {', '.join(extra)} under model.fc_type.",
            "It builds the Transformer Engine layers itself.",
            "Write `fc_type: te`, or remove the key.",
            id="fc-type-keywords",
        )
    return {**model, "fc_type": keywords | {"name": "torch"}}
