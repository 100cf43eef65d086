"""Writing an export's files, with one shard of the weights in memory at a time."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from functools import partial
from pathlib import Path

import torch
from safetensors.torch import save_file
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from composer_ext.compat.checkpoint_files import Reader
from composer_ext.compat.hf_export import always_in_fp32, set_stored_dtype
from composer_ext.compat.hf_peft_export import file_key
from composer_ext.core.sizes import format_size
from composer_ext.errors import ComposerExtError, warn
from composer_ext.train.export import fp8
from composer_ext.train.export.description import Description, as_json, files_from
from composer_ext.train.export.destination import Put
from composer_ext.train.export.model import build_skeleton, readers_for, with_shapes
from composer_ext.train.export.tokenizer import warn_if_loaded_otherwise
from composer_ext.train.models.hf_adapter import HFAdapter

# A shard is an eighth of the weights, within these limits, so that an export needs far less memory than the model.
_SHARDS, _SMALLEST_SHARD, _LARGEST_SHARD = 8, 2**26, 2**31


class ModelExport:
    """The whole model, with any adapters merged. What can't be exported is refused when this is made."""

    def __init__(self, description: Description, precision: str | None, in_fp8: bool) -> None:
        self._description, self._precision = description, precision or ("bfloat16" if in_fp8 else "float32")
        self._model = build_skeleton(description)
        self._adapter, self._state = HFAdapter(self._model), self._model.state_dict()
        self._file_keys = self._adapter.file_keys()
        self._parameters = {name for name, _ in self._model.named_parameters()}
        self._quantized: set[str] = set()
        config = self._model.config
        config.architectures = [type(self._model).__name__]
        set_stored_dtype(config, self._precision)
        warn_if_loaded_otherwise(description.files, config)
        if in_fp8:
            files: dict[str, dict[str, Tensor]] = {}
            for group in self._groups(self._file_keys):
                files |= dict.fromkeys(group, self._adapter.to_files({name: self._state[name] for name in group}))
            self._quantized = fp8.choose_weights(self._model, files)
            config.quantization_config = fp8.quantization_config(self._model, files, self._quantized)

    def write(self, weights: Mapping[str, Reader], put: Put) -> str:
        """`weights` are by their names in the trained model. Returns what was written, in words."""
        readers = readers_for(self._model, self._description, weights)
        shards = self._shards(self._groups(readers))
        weight_map: dict[str, str] = {}
        total = 0
        for number, groups in enumerate(shards, 1):
            file = "model.safetensors" if len(shards) == 1 else f"model-{number:05}-of-{len(shards):05}.safetensors"
            tensors: dict[str, Tensor] = {}
            for group in groups:
                tensors |= self._stored({name: readers[name]() for name in group})
            put(file, partial(_save, tensors))
            weight_map |= dict.fromkeys(tensors, file)
            total += sum(tensor.nbytes for tensor in tensors.values())
        files = self._description.files | files_from(self._save_config)
        if len(shards) > 1:
            index = {"metadata": {"total_size": total}, "weight_map": weight_map}
            files["model.safetensors.index.json"] = as_json(index)
        _put_all(files, put)
        return self._summary(total)

    def _groups(self, names: Iterable[str]) -> list[list[str]]:
        """Tensors that the files hold as one must be converted together."""
        groups = defaultdict(list)
        for name in names:
            groups[tuple(self._file_keys.get(name, [name]))].append(name)
        return list(groups.values())

    def _shards(self, groups: list[list[str]]) -> list[list[list[str]]]:
        def size(name: str) -> int:
            return self._state[name].numel() * (1 if name in self._quantized else self._dtype(name).itemsize)

        sizes = [sum(map(size, group)) for group in groups]
        limit = min(max(sum(sizes) // _SHARDS, _SMALLEST_SHARD), _LARGEST_SHARD)
        shards: list[list[list[str]]] = []
        room = -1
        for group, group_size in zip(groups, sizes, strict=True):
            if group_size > room:
                shards.append([])
                room = limit
            shards[-1].append(group)
            room -= group_size
        return shards

    def _dtype(self, name: str) -> torch.dtype:
        """Buffers keep their type: a router's bias is one, and rounding it would send tokens elsewhere."""
        keeps_type = name not in self._parameters or any(part in name for part in always_in_fp32(self._model))
        return self._state[name].dtype if keeps_type else getattr(torch, self._precision)

    def _stored(self, group: dict[str, Tensor]) -> dict[str, Tensor]:
        name = next(iter(group))
        stored: dict[str, Tensor] = {}
        for key, tensor in self._adapter.to_files(group).items():
            if name in self._quantized:
                stored |= fp8.quantized(key, _cast(key, tensor, torch.float32))
            elif name in self._parameters:
                stored[key] = _cast(key, tensor, self._dtype(name))
            else:
                stored[key] = tensor.contiguous()
        return stored

    def _save_config(self, folder: Path) -> None:
        if not type(self._model).__module__.startswith("transformers."):
            custom_object_save(self._model, folder, self._model.config)
        self._model.config.save_pretrained(folder)

    def _summary(self, size: int) -> str:
        merged = " with its adapters merged" if self._description.adapters else ""
        precision = self._precision
        if self._quantized:
            share = sum(self._state[name].numel() for name in self._quantized) / self._model.num_parameters()
            precision = f"FP8 for {share:.0%} of the weights and {precision} for the rest"
        return f"{type(self._model).__name__}{merged}, {format_size(size)}, in {precision}"


class AdapterExport:
    """The adapters alone, as peft saves them."""

    def __init__(self, description: Description, precision: str | None) -> None:
        if description.adapters is None:
            raise ComposerExtError(
                "There are no adapters to export.",
                "The model was trained without `model.peft_config`.",
                "Leave out --adapter.",
                id="export-no-adapters",
            )
        self._description, self._adapters, self._precision = description, description.adapters, precision or "float32"
        self._base = self._adapters.config["base_model_name_or_path"]
        if keys := self._adapters.base_changed_by:
            warn(
                f"The run set {', '.join(keys)}, so its base model may not be `{self._base}`, which the adapters name. "
                "A merged export has the weights that they were trained on.",
                id="adapter-base-changed",
            )

    def write(self, weights: Mapping[str, Reader], put: Put) -> str:
        tensors = {
            file_key(name): _cast(name, read(), getattr(torch, self._precision))
            for name, read in with_shapes(self._adapters.trained, weights).items()
        }
        put("adapter_model.safetensors", partial(_save, tensors))
        files = {name: content for name, content in self._description.files.items() if name != "config.json"}
        _put_all(files | {"adapter_config.json": as_json(self._adapters.config)}, put)
        size = format_size(sum(tensor.nbytes for tensor in tensors.values()))
        return f"LoRA adapters for {self._base}, {size}, in {self._precision}"


def _cast(name: str, tensor: Tensor, dtype: torch.dtype) -> Tensor:
    cast = tensor.to(dtype).contiguous()
    if cast.numel() and not torch.stack(cast.aminmax()).isfinite().all():
        if tensor.isfinite().all():
            cause, fix = f"It has values too large for {dtype}.", "Export in bfloat16 or float32."
        else:
            cause, fix = "It holds NaN or infinity.", "Export a checkpoint from before the run diverged."
        raise ComposerExtError(f"`{name}` can't be exported.", cause, fix, id="export-not-finite")
    return cast


def _save(tensors: dict[str, Tensor], path: Path) -> None:
    # safetensors makes a file that only its owner can read, and a server often runs as another user.
    path.touch()
    mode = path.stat().st_mode
    save_file(tensors, path, metadata={"format": "pt"})
    path.chmod(mode)


def _put_all(files: Mapping[str, bytes], put: Put) -> None:
    for name, content in files.items():
        put(name, partial(Path.write_bytes, data=content))
