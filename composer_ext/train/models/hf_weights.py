"""A Hugging Face model's initial weights, a few at a time, so that no rank of a sharded run holds them all.

Only the model's own constructor knows how each weight and buffer starts. So it is run several times, with a different
share of the parameters real each time and the rest on `meta`.
"""

import json
from collections.abc import Callable, Collection, Iterator
from functools import partial
from itertools import accumulate, groupby
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers.utils import cached_file

from composer_ext.errors import ComposerExtError, warn
from composer_ext.train.config.model import HFConfig
from composer_ext.train.models.hf_adapter import HFAdapter
from composer_ext.train.models.hf_config import location, quantized
from composer_ext.train.models.mpt_init import seed_for

_SHARES = 16
_UNQUANTIZED = (torch.float16, torch.bfloat16, torch.float32, torch.float64)
_WEIGHT_FILES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)


def on_meta(construct: Callable[[], Any]) -> Any:
    # Not under `torch.device("meta")`, which would also empty tensors that are plain attributes, such as GPT-J's.
    return without_weights(construct).to("meta")


def without_weights(construct: Callable[[], Any]) -> Any:
    """Parameters are on `meta`, and buffers have their values."""
    model = _partly_real(construct, (), 0)[0]
    for parameter in model.parameters():
        if not parameter.is_meta:  # Swapped, so that a tie holds.
            torch.utils.swap_tensors(parameter, nn.Parameter(parameter.detach().to("meta"), parameter.requires_grad))
    return model


def untied_in_files(model: Any, settings: HFConfig) -> str | None:
    """The key of a tensor that the model ties to another, and that the files hold with other values."""
    if len(list(model.parameters())) == len(list(model.named_parameters(remove_duplicate=False))):
        return None
    try:
        readers = dict(_readers(settings))
    except ComposerExtError:  # It is raised again when the weights are needed.
        return None
    for first, *others in HFAdapter(model).copies_in_files(readers).values():
        for other in others:
            if not torch.equal(first.read().float(), other.read().float()):
                return other.keys[0]
    return None


def random_tensors(construct: Callable[[], Any], seed: int) -> Iterator[tuple[str, Tensor]]:
    skeleton, order = _partly_real(construct, (), seed)
    named = list(skeleton.named_parameters())
    ends = list(accumulate(parameter.numel() for _, parameter in named))
    for share, indices in groupby(range(len(named)), key=lambda index: ends[index] * _SHARES // (ends[-1] + 1)):
        wanted = {order[id(named[index][1])]: named[index][0] for index in indices}
        model, _ = _partly_real(construct, wanted, seed_for(seed, str(share)))
        for name in wanted.values():
            yield name, model.get_parameter(name).detach()
        del model
    yield from skeleton.named_buffers()


def pretrained_tensors(construct: Callable[[], Any], settings: HFConfig) -> Iterator[tuple[str, Tensor]]:
    skeleton = without_weights(construct)
    adapter, readers = HFAdapter(skeleton), dict(_readers(settings))
    if lacking := adapter.lacking(readers):
        raise _mismatch(settings, f"They lack {_some(lacking)}.")
    if unused := adapter.unused(readers):
        warn(
            f"The model has no place for {_some(unused)} in the files of `{settings.pretrained_model_name_or_path}`.",
            id="weights-unused",
        )
    stored = adapter.from_files(readers)
    vocabulary = (skeleton.get_input_embeddings(), skeleton.get_output_embeddings())
    growable = {id(parameter) for layer in vocabulary for parameter in layer.parameters()}

    for name, tensor in (*skeleton.named_parameters(), *skeleton.named_buffers()):
        if name not in stored and not isinstance(tensor, nn.Parameter):
            yield name, tensor
            continue
        value = stored[name].read()
        if tensor.is_floating_point() and isinstance(tensor, nn.Parameter) and value.dtype not in _UNQUANTIZED:
            raise quantized(settings.pretrained_model_name_or_path, f"It stores `{name}` as {value.dtype}.")
        value = value.to(tensor.dtype, memory_format=torch.contiguous_format, copy=True)
        if settings.allow_embedding_resizing and id(tensor) in growable and len(value) < len(tensor):
            warn(
                f"{name} grows from {len(value)} to {len(tensor)} rows. The new ones start as the mean of the old.",
                id="embedding-resized",
            )
            value = torch.cat((value, value.mean(0).expand(len(tensor) - len(value), *value.shape[1:])))
        if value.shape != tensor.shape:
            raise _mismatch(settings, f"`{name}` is {list(value.shape)} there and {list(tensor.shape)} here.")
        yield name, value


def _partly_real(construct: Callable[[], Any], real: Collection[int], seed: int) -> tuple[Any, dict[int, int]]:
    """The model, and by id the order in which its parameters were made. All but those in `real` are on `meta`."""
    order: dict[int, int] = {}
    alive = []  # Keeps each id from being used again.

    def place(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter:
        if id(parameter) not in order:
            # A state-space layer assigns to the `.data` of its own vectors, which a tensor on `meta` refuses.
            is_own_vector = parameter.dim() == 1 and next(module.children(), None) is not None
            if len(order) not in real and not is_own_vector:
                parameter = nn.Parameter(parameter.to("meta"), parameter.requires_grad)
            order[id(parameter)] = len(order)
            alive.append(parameter)
        return parameter

    hook = register_module_parameter_registration_hook(place)  # type: ignore[arg-type]
    with hook, torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return construct(), order


def _readers(settings: HFConfig) -> Iterator[tuple[str, Callable[[], Tensor]]]:
    for path in _weight_files(settings):
        is_safetensors = path.endswith(".safetensors")
        try:
            keys = safe_open(path, "pt").keys() if is_safetensors else _load_pickle(path)
        except Exception as error:  # Each format has exceptions of its own.
            raise ComposerExtError(
                f"{path} can't be read as weights.",
                str(error).partition("\n")[0],
                "Download or copy it again. In a git clone, run `git lfs pull`.",
                id="weights-unreadable",
            ) from None
        for key in keys:
            yield key, partial(_read, path, key, is_safetensors)


def _read(path: str, key: str, is_safetensors: bool) -> Tensor:
    # Opened anew for each tensor: the pages of a file that stays mapped count as this rank's memory.
    return safe_open(path, "pt").get_tensor(key) if is_safetensors else _load_pickle(path)[key]


def _load_pickle(path: str) -> dict[str, Tensor]:
    return torch.load(path, map_location="cpu", weights_only=True, mmap=True)


def _weight_files(settings: HFConfig) -> list[str]:
    source = settings.pretrained_model_name_or_path
    fetch: Callable[[str], Any] = partial(cached_file, location(settings), token=settings.use_auth_token or None)
    errors = []
    for name in _WEIGHT_FILES:
        try:
            path = fetch(name)
            if not name.endswith(".json"):
                return [path]
            return [fetch(shard) for shard in sorted(set(json.loads(Path(path).read_bytes())["weight_map"].values()))]
        except (ValueError, KeyError, TypeError, AttributeError):
            errors.append(f"{name} is not an index of weight files.")
        except OSError as error:
            errors.append(str(error).partition("\n")[0])
    raise ComposerExtError(
        f"No weights were found for `{source}`.",
        "\n".join(dict.fromkeys(errors)),
        "Check the name or folder, or set model.pretrained=false to start from random weights.",
        id="weights-missing",
    )


def _some(keys: list[str]) -> str:
    return f"`{keys[0]}` and {len(keys) - 1:,} more" if len(keys) > 1 else f"`{keys[0]}`"


def _mismatch(settings: HFConfig, cause: str) -> ComposerExtError:
    if settings.config_overrides:
        fix = "Undo the `config_overrides` that change its shape"
    else:
        fix = "Check that the files are whole and go with their config.json"
    return ComposerExtError(
        f"The weights of `{settings.pretrained_model_name_or_path}` do not fit the model.",
        cause,
        f"{fix}, or set model.pretrained=false.",
        id="weights-mismatch",
    )
