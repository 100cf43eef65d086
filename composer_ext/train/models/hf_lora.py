"""LoRA, through peft.

The adapters are put into the model itself, with no PeftModel around it. An adapted `q_proj` then holds
`q_proj.base_layer.weight`, `q_proj.lora_A.default.weight` and `q_proj.lora_B.default.weight`.
"""

import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from os.path import expanduser
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, inject_adapter_in_model, load_peft_weights, set_peft_model_state_dict
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from composer_ext.compat.hf_peft import ADAPTER, FILE_PREFIX, adapter_parts, plain_name, skip_input_cast
from composer_ext.core.validation import validate
from composer_ext.errors import ComposerExtError, did_you_mean, first_line
from composer_ext.train.config.lora import LoraSettings
from composer_ext.train.config.model import HFConfig
from composer_ext.train.models.hf_adapter import first_names
from composer_ext.train.models.mpt_init import seed_for

# What a saved adapter's config says of its origin.
_NOTES = ("auto_mapping", "base_model_name_or_path", "inference_mode", "peft_version", "revision")
# Once an embedding has grown, peft saves its trained copy twice. It never loads the key that has this part.
_SPARE_COPY = ".modules_to_save."


class Lora:
    def __init__(self, settings: HFConfig) -> None:
        self._base, self._saved = settings.pretrained_model_name_or_path, settings.pretrained_lora_id_or_path
        self._token = settings.use_auth_token or None
        self.settings = settings.peft_config or self._saved_settings()

    def add_to(self, model: Any) -> None:
        """Add the adapters to a model on `meta`, and freeze the rest."""
        keys = self.settings.model_dump(exclude={"inference_mode", "use_dora"})
        names = [name for name, _ in model.named_modules()]
        try:
            with torch.random.fork_rng(devices=[]), warnings.catch_warnings():
                # That is about weights stored by torchao's quantizers, which we don't use.
                warnings.filterwarnings("ignore", "Found an incompatible version of torchao")
                inject_adapter_in_model(LoraConfig(**keys, base_model_name_or_path=self._base), model, ADAPTER)
        except (ValueError, TypeError) as error:
            cause = str(error)[:600]
            raise _refusal(cause, f"The model's layers are {', '.join(_layer_names(model))}.") from None
        adapted = _adapted(model)
        for name, layer in adapted.items():
            if not isinstance(layer.get_base_layer(), nn.Linear | nn.Embedding | Conv1D):
                raise _refusal(
                    f"`{name}` is no linear layer or embedding. Stacked experts and their routers are not adapted.",
                    f"Under target_modules, list only some of {', '.join(_layer_names(model))}.",
                )
            skip_input_cast(layer)
        if not self._saved:
            # peft complains only if none of the names matches.
            _require_matches("target_modules", self.settings.target_modules, adapted, _layer_names(model))
            _require_matches("modules_to_save", self.settings.modules_to_save, names, names)
        model.to("meta")

    def describe(self, model: nn.Module) -> str:
        trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
        total = sum(parameter.numel() for parameter in model.parameters())
        return (
            f"LoRA of rank {self.settings.r} on {len(_adapted(model))} layers; {trained:,} of {total:,} weights train"
        )

    def for_any_size(self, model: nn.Module) -> dict[str, Any]:
        """A `peft_config` for new adapters on the same kinds of layer, which names no block."""
        by_block = {"exclude_modules", "layers_to_transform", "layers_pattern", "rank_pattern", "alpha_pattern"}
        kinds = sorted({name.rpartition(".")[2] for name in _adapted(model)})
        return self.settings.model_dump(exclude=by_block) | {"target_modules": kinds}

    def replaces_frozen_weights(self, model: nn.Module) -> bool:
        """peft may save the base model's embedding and output layer with an adapter, though they don't train."""
        frozen = {name for name, it in model.named_parameters(remove_duplicate=False) if not it.requires_grad}
        return bool(self._saved and frozen & self._saved_tensors(model).keys())

    def initial_tensors(
        self, skeleton: Any, base_tensors: Iterable[tuple[str, Tensor]], seed: int, *, weights: bool
    ) -> Iterator[tuple[str, Tensor]]:
        """The initial values of the model with adapters, from those of `skeleton`, which has none and is used up."""
        first_name = first_names(_tensors(skeleton, False))
        with warnings.catch_warnings(action="ignore"):  # They were given when the model was built.
            self.add_to(skeleton)
        saved = self._saved_tensors(skeleton) if self._saved and weights else {}
        homes = defaultdict(list)
        for name in _tensors(skeleton, True):
            homes[first_name.get(plain_name(name))].append(name)
        for base_name, tensor in base_tensors:
            for name in homes[base_name]:
                yield name, saved.pop(name, tensor)
        for layer_name, layer in _adapted(skeleton).items():
            for name, tensor in self._random_adapter(layer, seed_for(seed, layer_name)).items():
                yield f"{layer_name}.{name}", saved.pop(f"{layer_name}.{name}", tensor)

    def _random_adapter(self, layer: Any, seed: int) -> dict[str, Tensor]:
        """From the seed and the layer's name alone, so that it is the same at any world size."""
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            torch.default_generator.manual_seed(seed)
            for part in adapter_parts(layer):
                for parameter in part.to_empty(device="cpu").parameters():
                    # nn.Linear's own start, which `init_lora_weights: false` leaves in place.
                    nn.init.kaiming_uniform_(parameter, a=5**0.5)
            layer.reset_lora_parameters(ADAPTER, self.settings.init_lora_weights)
        return {name: parameter.detach() for name, parameter in layer.named_parameters() if not parameter.is_meta}

    def _saved_settings(self) -> LoraSettings:
        try:
            path = cached_file(self._location(), "adapter_config.json", token=self._token)
            keys = json.loads(Path(str(path)).read_bytes())
            defaults = LoraConfig().to_dict()
            changed = {
                key: value
                for key, value in keys.items()
                if key not in _NOTES and value not in (None, [], {}) and value != defaults.get(key, False)
            }
        except (OSError, ValueError, AttributeError) as error:
            raise self._not_loaded(first_line(error)) from None
        return validate(LoraSettings, changed, "model.pretrained_lora_id_or_path's adapter_config")

    def _saved_tensors(self, skeleton: Any) -> dict[str, Tensor]:
        """By the model's names. peft renames them as it loads, so they are taken from the call that would load them."""
        saved: dict[str, Tensor] = {}

        def take(_: nn.Module, state: dict[str, Tensor], *unused: Any) -> None:
            saved.update(state)
            state.clear()

        try:
            with skeleton.register_load_state_dict_pre_hook(take):
                stored = load_peft_weights(self._location(), device="cpu", token=self._token)
                stored = {key.removeprefix(FILE_PREFIX): it for key, it in stored.items() if _SPARE_COPY not in key}
                set_peft_model_state_dict(skeleton, stored, ADAPTER)
        except Exception as error:  # Each format has exceptions of its own.
            raise self._not_loaded(first_line(error)) from None
        expected = _tensors(skeleton, False)
        for name, tensor in saved.items():
            if name not in expected:
                raise self._not_loaded(f"It has `{name}`, which the model has not.")
            if tensor.shape != expected[name].shape:
                raise self._not_loaded(f"`{name}` is {list(tensor.shape)} there and {list(expected[name].shape)} here.")
        if lacking := [name for name, it in skeleton.named_parameters() if it.requires_grad and name not in saved]:
            raise self._not_loaded(f"It lacks `{lacking[0]}`.")
        return saved

    def _location(self) -> str:
        return expanduser(str(self._saved))  # noqa: PTH111  Path.expanduser may raise.

    def _not_loaded(self, cause: str) -> ComposerExtError:
        return ComposerExtError(
            f"`{self._saved}` does not load as a LoRA adapter of `{self._base}`.",
            cause,
            "Check model.pretrained_lora_id_or_path: a name or folder with adapter_config.json, made for this model.",
            id="lora-load",
        )


def _adapted(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if adapter_parts(module)}


def _tensors(model: nn.Module, unique: bool) -> dict[str, Tensor]:
    return dict(model.named_parameters(remove_duplicate=unique)) | dict(model.named_buffers(remove_duplicate=unique))


def _layer_names(model: nn.Module) -> list[str]:
    names = (plain_name(name) for name, it in model.named_modules() if isinstance(it, nn.Linear | Conv1D))
    return sorted({name.rpartition(".")[2] for name in names} - {ADAPTER})


def _require_matches(key: str, entries: list[str] | str | None, names: Iterable[str], valid: Iterable[str]) -> None:
    for entry in entries if isinstance(entries, list) else ():
        if not any(f".{name}".endswith(f".{entry}") for name in names):
            advice = did_you_mean(entry, (name.rpartition(".")[2] for name in valid if name))
            raise _refusal(f"`{entry}` under {key} matches no module.", f"Correct or remove it. {advice}")


def _refusal(cause: str, fix: str) -> ComposerExtError:
    return ComposerExtError("model.peft_config does not fit the model.", cause, fix, id="lora-targets")
