"""The shapes of a YAML's layers that are meant for FP8."""

import json
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from composer_ext.core.options import FP8Options
from composer_ext.environment.layers import Widths, chosen
from composer_ext.environment.run_spec import Layer
from composer_ext.train.config.model import HFConfig, MPTConfig

# Hugging Face models whose blocks have Llama's seven layers.
_LIKE_LLAMA = ("llama", "mistral", "qwen2", "qwen3", "gemma", "gemma2", "olmo", "olmo2")


def mpt_layers(model: MPTConfig, options: FP8Options) -> tuple[Layer, ...]:
    width, queries, keys = model.d_model, model.n_heads * model.head_width, model.kv_heads * model.head_width
    if model.attn_config.fused_qkv:
        block = {"attn.Wqkv": (width, queries + 2 * keys)}
    else:
        block = {"attn.Wq": (width, queries), "attn.Wk": (width, keys), "attn.Wv": (width, keys)}
    block |= {"attn.out_proj": (queries, width), "ffn.up_proj": (width, model.ffn_width)}
    block["ffn.down_proj"] = (model.ffn_width, width)
    if model.ffn_config.ffn_type == "mptglu":
        block["ffn.gate_proj"] = block["ffn.up_proj"]
    in_block = ["norm_1", "norm_2", *["attn.q_ln", "attn.k_ln"] * (model.attn_config.qk_ln or model.attn_config.qk_gn)]
    others = ["transformer.wte", "transformer.norm_f", *["transformer.wpe"] * model.learns_positions]
    others += ["lm_head"] * (not model.tie_word_embeddings)
    others += [f"transformer.blocks.{index}.{name}" for index in range(model.n_layers) for name in in_block]
    linears = _repeated("model.transformer.blocks", model.n_layers, block)
    return chosen(linears, options, [f"model.{name}" for name in others])


def hub_file(name: str, file: str, revision: str | None = None, cache: str | None = None) -> Path | None:
    """A file of a Hugging Face model or tokenizer, if it is on this machine. Nothing is downloaded."""
    with suppress(ImportError, OSError, ValueError):
        if (folder := Path(name).expanduser()).is_dir():
            return folder / file
        from huggingface_hub import try_to_load_from_cache

        if isinstance(found := try_to_load_from_cache(name, file, cache, revision), str):
            return Path(found)
    return None


def hf_settings(model: HFConfig) -> dict[str, Any]:
    """The model's config.json with its overrides, or nothing if that can't be read here."""
    with suppress(OSError, ValueError, TypeError):
        if file := hub_file(model.pretrained_model_name_or_path, "config.json"):
            return {**json.loads(file.read_text(encoding="utf-8-sig")), **model.config_overrides}
    return {}


def hf_layers(settings: Mapping[str, Any], options: FP8Options) -> tuple[Layer, ...] | None:
    sizes = [
        settings.get(key) for key in ("hidden_size", "intermediate_size", "num_attention_heads", "num_hidden_layers")
    ]
    if settings.get("model_type") not in _LIKE_LLAMA or not all(isinstance(size, int) and size > 0 for size in sizes):
        return None
    width, inner, heads, count = map(int, sizes)  # type: ignore[arg-type]
    head = settings.get("head_dim") or width // heads
    queries, keys = heads * head, (settings.get("num_key_value_heads") or heads) * head
    block = {
        **{"self_attn.q_proj": (width, queries), "self_attn.k_proj": (width, keys), "self_attn.v_proj": (width, keys)},
        **{"self_attn.o_proj": (queries, width), "mlp.gate_proj": (width, inner), "mlp.up_proj": (width, inner)},
        "mlp.down_proj": (inner, width),
    }
    return chosen(_repeated("model.model.layers", count, block), options)


def _repeated(prefix: str, count: int, block: Widths) -> Widths:
    return {f"{prefix}.{index}.{name}": widths for index in range(count) for name, widths in block.items()}
