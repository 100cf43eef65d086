"""MPT's initial weights, from the distributions that llm-foundry's `init_config` names.

Each tensor has its own generator, seeded by its name. So any rank can initialise any tensor alone, and the model is the
same at every world size.
"""

import hashlib
from collections.abc import Mapping

import torch
from torch import Tensor
from torch.nn import init

from composer_ext.train.config.model import MPTConfig

_BY_HEAD = ("Wqkv", "Wq", "Wk", "Wv")
_RESIDUAL = ("out_proj", "down_proj")
_EMBEDDINGS = ("wte", "wpe")


def seed_for(seed: int, name: str) -> int:
    return int.from_bytes(hashlib.sha256(f"{seed} {name}".encode()).digest()[:7], "big")


def initial_value(config: MPTConfig, name: str, shapes: Mapping[str, torch.Size], seed: int) -> Tensor:
    owner, _, kind = name.rpartition(".")
    layer, weight_shape = owner.rpartition(".")[2], shapes[f"{owner}.weight"]
    options = config.init_config
    value = torch.empty(shapes[name], device="cpu", dtype=torch.float32)
    generator = torch.Generator().manual_seed(seed_for(seed, name))

    if len(weight_shape) == 1:  # a norm
        return value.fill_(kind == "weight")
    if options.name == "default_":  # as torch's own layers start
        limit = weight_shape[1] ** -0.5
        if layer in _EMBEDDINGS:
            return value.normal_(generator=generator)
        return value.uniform_(-limit, limit, generator=generator)
    if kind == "bias":
        return value.zero_()
    if layer in _EMBEDDINGS and options.emb_init_std is not None:
        return value.normal_(0, options.emb_init_std, generator=generator)
    if layer in _EMBEDDINGS and (limits := options.emb_init_uniform_lim) is not None:
        low, high = limits if isinstance(limits, tuple) else (-limits, limits)
        return value.uniform_(low, high, generator=generator)
    # Each head counts as a layer of its own, which changes the fan-out.
    for part in value.split(config.head_width) if layer in _BY_HEAD else [value]:
        _initialise(config, part, generator)
    return value.div_(_residual_divisor(config)) if layer in _RESIDUAL else value


def _initialise(config: MPTConfig, weight: Tensor, generator: torch.Generator) -> None:
    options = config.init_config
    if options.name.startswith("kaiming"):
        getattr(init, options.name)(weight, options.init_gain, options.fan_mode, options.init_nonlinearity, generator)
    elif options.name.startswith("xavier"):
        getattr(init, options.name)(weight, options.init_gain, generator)
    else:  # baseline_ gives its deviation; small_init_ and neox_init_ take that of Nguyen and Salazar (2019)
        weight.normal_(0, options.init_std or (0.4 / config.d_model) ** 0.5, generator=generator)


def _residual_divisor(config: MPTConfig) -> float:
    options = config.init_config
    if options.name == "neox_init_":
        return config.n_layers / 10**0.5
    return (2 * config.n_layers) ** 0.5 if options.init_div_is_residual is True else options.init_div_is_residual or 1
