"""An MPT, as whichever of transformers' own architectures computes the same function.

transformers' MPT has only ALiBi and no biases, so most of ours become another family. Four exact rewrites widen
what fits: an absent bias is zero, shared key-value heads are repeated, the scale of the attention scores goes into
the queries, and that of the logits into the last norm.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, PretrainedConfig

from composer_ext.compat.checkpoint_files import Reader
from composer_ext.errors import ComposerExtError
from composer_ext.train.config.model import MPTConfig

_PREFIX = "transformer."
# OPT's table of positions starts with two rows that no token uses.
_OPT_OFFSET = 2


@dataclass(frozen=True)
class _Family:
    model_type: str
    keywords: Callable[[MPTConfig], dict[str, Any]]
    """Its config's, beyond those that all the families share."""
    needs: Mapping[str, Any] = field(default_factory=dict)
    """The settings that it has only one value of, by their dotted key under `model`."""
    names: Mapping[str, str] = field(default_factory=dict)
    """From its modules' names to ours, where they are not Llama's."""


def _activation(config: MPTConfig) -> str:
    activation = config.ffn_config.ffn_act_fn
    return "gelu_pytorch_tanh" if activation.approximate == "tanh" else activation.name


def _has_qkv_bias(config: MPTConfig) -> bool:
    return not config.no_bias if config.attention_bias is None else config.attention_bias


def _opt(config: MPTConfig) -> dict[str, Any]:
    return {
        "ffn_dim": config.ffn_width,
        "activation_function": _activation(config),
        "max_position_embeddings": config.max_seq_len,
        "dropout": 0.0,
    }


def _mpt(config: MPTConfig) -> dict[str, Any]:
    attention = config.attn_config
    return {
        "max_seq_len": config.max_seq_len,
        "layer_norm_epsilon": config.norm_eps,
        "attn_config": {"alibi": True, "clip_qkv": attention.clip_qkv, "softmax_scale": attention.softmax_scale},
    }


def _rotary(config: MPTConfig) -> dict[str, Any]:
    scaling = config.attn_config.rope_hf_config.model_dump(exclude_none=True)
    scaling["rope_type"] = scaling.pop("type")
    return {
        "intermediate_size": config.ffn_width,
        "num_key_value_heads": config.kv_heads,
        "hidden_act": _activation(config),
        "max_position_embeddings": config.max_seq_len,
        "rope_theta": float(config.attn_config.rope_theta),
        **({} if scaling["rope_type"] == "no_scaling" else {"rope_scaling": scaling}),
    }


def _window(config: MPTConfig) -> int | None:
    """transformers counts the token itself."""
    earlier = config.attn_config.sliding_window_size
    return earlier + 1 if earlier >= 0 else None


def _llama(config: MPTConfig) -> dict[str, Any]:
    biases = {"attention_bias": _has_qkv_bias(config) or not config.no_bias, "mlp_bias": not config.no_bias}
    return _rotary(config) | biases | {"rms_norm_eps": config.norm_eps, "head_dim": config.head_width}


def _mistral(config: MPTConfig) -> dict[str, Any]:
    own = {"rms_norm_eps": config.norm_eps, "head_dim": config.head_width, "sliding_window": _window(config)}
    return _rotary(config) | own


def _starcoder2(config: MPTConfig) -> dict[str, Any]:
    return _rotary(config) | {"norm_epsilon": config.norm_eps, "use_bias": True, "sliding_window": _window(config)}


def _stablelm(config: MPTConfig) -> dict[str, Any]:
    own = {"layer_norm_eps": config.norm_eps, "use_qkv_bias": _has_qkv_bias(config), "partial_rotary_factor": 1.0}
    return _rotary(config) | own


_WINDOW, _CLIP = "attn_config.sliding_window_size", "attn_config.clip_qkv"
_NO_FAMILY_HAS = {
    "attn_config.qk_ln": False,
    "attn_config.qk_gn": False,
    "attn_config.attn_logit_softcapping": None,
    "final_logit_softcapping": None,
}
_PLAIN = {"norm_type": "layernorm", "ffn_config.ffn_type": "mptmlp", "head_dim": None, _WINDOW: -1}
_ROTARY = {_CLIP: None, "attn_config.alibi": False, "attn_config.rope_dail_config.type": "original"}
_NO_BIAS = {"no_bias": True, "attention_bias": False}
_LLAMA_NAMES = {
    "embed_tokens": "wte",
    "input_layernorm": "norm_1",
    "o_proj": "attn.out_proj",
    "post_attention_layernorm": "norm_2",
    "gate_proj": "ffn.gate_proj",
    "up_proj": "ffn.up_proj",
    "down_proj": "ffn.down_proj",
    "norm": "norm_f",
}
_OPT = _Family(
    "opt",
    _opt,
    _PLAIN | {_CLIP: None, "norm_eps": 1e-5, "learned_pos_emb": True},
    {
        "embed_positions": "wpe",
        "self_attn_layer_norm": "norm_1",
        "out_proj": "attn.out_proj",
        "final_layer_norm": "norm_2",
        "fc1": "ffn.up_proj",
        "fc2": "ffn.down_proj",
    },
)
_MPT = _Family(
    "mpt",
    _mpt,
    _PLAIN
    | _NO_BIAS
    | {"attn_config.alibi_bias_max": 8, "expansion_ratio": 4}
    | {"ffn_config.ffn_act_fn.name": "gelu", "ffn_config.ffn_act_fn.approximate": "none"},
    {"out_proj": "attn.out_proj"},
)
_LLAMA = _Family("llama", _llama, _ROTARY)
_MISTRAL = _Family("mistral", _mistral, _ROTARY | _NO_BIAS)
_ARCEE = _Family("arcee", _llama, _ROTARY | {_WINDOW: -1})
_STABLELM = _Family("stablelm", _stablelm, _ROTARY | {"no_bias": True, "head_dim": None, _WINDOW: -1})
_STARCODER2 = _Family(
    "starcoder2", _starcoder2, _ROTARY | {"head_dim": None}, {"c_fc": "ffn.up_proj", "c_proj": "ffn.down_proj"}
)


def _family(config: MPTConfig) -> _Family:
    if not config.attn_config.rope:
        return _MPT if config.attn_config.alibi else _OPT
    gated = config.ffn_config.ffn_type == "mptglu"
    if config.norm_type.endswith("layernorm"):
        return _STABLELM if gated else _STARCODER2
    if not gated:
        return _ARCEE
    return _MISTRAL if _window(config) else _LLAMA


def _setting(config: MPTConfig, key: str) -> Any:
    """Its value in effect, where several spellings mean the same."""
    in_effect = {
        "norm_type": config.norm_type.removeprefix("low_precision_"),
        "head_dim": None if config.head_width * config.n_heads == config.d_model else config.head_dim,
        "attention_bias": _has_qkv_bias(config),
        "expansion_ratio": config.ffn_width / config.d_model,
        _CLIP: config.attn_config.clip_qkv or None,
    }
    if key in in_effect:
        return in_effect[key]
    value: Any = config
    for part in key.split("."):
        value = getattr(value, part)
    return value


def _obstacles(config: MPTConfig, family: _Family) -> Iterator[str]:
    for key, needed in {**_NO_FAMILY_HAS, **family.needs}.items():
        if (value := _setting(config, key)) != needed:
            yield f"model.{key}: {str(value).lower()}"
    if _activation(config) == "elu":
        yield "model.ffn_config.ffn_act_fn.name: elu"


def equivalent_config(config: MPTConfig) -> PretrainedConfig:
    family = _family(config)
    if obstacles := list(_obstacles(config, family)):
        raise ComposerExtError(
            "None of transformers' architectures computes what this MPT does.",
            f"The nearest, `{family.model_type}`, can't have {', '.join(obstacles)}.",
            "llm-foundry loads these weights, and exports them with code of its own (docs/llm-foundry.md). "
            "For a new run, choose settings that export (docs/finetuning.md).",
            id="export-mpt-unsupported",
        )
    sizes = {"hidden_size": config.d_model, "num_attention_heads": config.n_heads, "num_hidden_layers": config.n_layers}
    return AutoConfig.for_model(
        family.model_type,
        vocab_size=config.vocab_size,
        tie_word_embeddings=config.tie_word_embeddings,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
        **sizes,
        **family.keywords(config),
    )


def equivalent_weights(config: MPTConfig, equivalent: nn.Module, ours: Mapping[str, Reader]) -> dict[str, Reader]:
    """A reader for each parameter of `equivalent`, the model of `equivalent_config`."""
    names = {**_LLAMA_NAMES, **_family(config).names}

    def read(name: str, shape: torch.Size) -> Tensor:
        *path, module, kind = name.split(".")
        block = next((f"{_PREFIX}blocks.{part}." for part in path if part.isdigit()), None)
        if block and module == "Wqkv":
            return torch.cat([_projection(config, ours, block, part, kind) for part in "qkv"])
        if block and module in ("q_proj", "k_proj", "v_proj"):
            if kind == "bias" and not _has_qkv_bias(config):
                return torch.zeros(shape)
            value = _projection(config, ours, block, module[0], kind, heads=shape[0] // config.head_width)
            return value * _query_factor(config) if module == "q_proj" else value
        own = names.get(module, module)
        if not block and own.startswith("norm"):  # OPT has one name for a block's last norm and the model's.
            own = "norm_f"
        key = f"lm_head.{kind}" if own == "lm_head" else f"{block or _PREFIX}{own}.{kind}"
        if kind == "bias" and key not in ours:
            return torch.zeros(shape)
        value = ours[key]()
        if own == "wpe":
            return torch.cat((value.new_zeros(_OPT_OFFSET, config.d_model), value))
        return value * _logit_factor(config) if own == "norm_f" else value

    return {name: partial(read, name, parameter.shape) for name, parameter in equivalent.named_parameters()}


def _projection(
    config: MPTConfig, ours: Mapping[str, Reader], block: str, part: str, kind: str, heads: int | None = None
) -> Tensor:
    """The weight or bias of queries, keys or values, with each head repeated until there are `heads`."""
    if config.attn_config.fused_qkv:
        widths = [count * config.head_width for count in (config.n_heads, config.kv_heads, config.kv_heads)]
        value = ours[f"{block}attn.Wqkv.{kind}"]().split(widths)["qkv".index(part)]
    else:
        value = ours[f"{block}attn.W{part}.{kind}"]()
    by_head = value.unflatten(0, (-1, config.head_width))
    return by_head.repeat_interleave((heads or config.n_heads) // len(by_head), 0).flatten(0, 1)


def _query_factor(config: MPTConfig) -> float:
    ours = config.attn_config.softmax_scale or (config.d_model / config.n_heads) ** -0.5
    return ours / config.head_width**-0.5


def _logit_factor(config: MPTConfig) -> float:
    return config.d_model**-0.5 if isinstance(config.logit_scale, str) else config.logit_scale or 1.0
