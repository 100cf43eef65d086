"""A miniature of a Hugging Face model: its own code and settings at small sizes, with random weights, on the CPU.

It takes a moment to build whatever the real model's size, and runs in fp32, so that small differences show.
Families name their sizes differently, so settings are recognised by the ends of their names.
"""

import re
from collections.abc import Callable
from copy import deepcopy
from typing import Any

import torch
from transformers import PretrainedConfig

from composer_ext.core.materialize import materialize
from composer_ext.train.models.hf_weights import without_weights

VOCABULARY = 128
# The heads to narrow to, and whether to drop layers. Some families tie their sizes together, so several are tried.
# Three heads make a width that is no power of two, which one of the model's settings might equal.
SIZES = ((3, True), (4, False), (None, True), (None, False))
_MOST_PARAMETERS = 40_000_000
_WIDTH_A_HEAD = 32
_DEPTH = r"num_hidden_layers|n_layers?|num_layers|(de|en)coder_layers|depth"
_WIDTH = r"hidden_size|d_model|n_embd"
_HEADS = r".*attention_heads|n_heads?|num_heads"
_KV_HEADS = r".*num_key_value_heads|num_kv_heads|kv_n_heads"
_EXPERTS = r"(moe_)?num_(local_)?experts|n_routed_experts"
_TOP_K = r"num_experts_per_tok(en)?|.*(moe|router).*top_?k|top_k_experts|moe_k"
_LIMITS = {
    r"pad_token_id|pad_index": 0,
    r".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|n_inner|d_ff|dff|.*_lora_rank": 64,
    r"linear_num_(key_|value_)?heads|index_n_heads": 2,
    # So that it hides some of a few tokens.
    r"sliding_window": 4,
    # A state-space layer pads its input to whole chunks, and needs memory by the square of their length.
    r".*chunk_size": 4,
}


def small_config(config: PretrainedConfig, heads: int | None, shallow: bool) -> PretrainedConfig:
    small = deepcopy(config)
    _shrink(small, heads, shallow)
    return small


def miniature(construct: Callable[[], Any]) -> Any:
    """In evaluation mode, and the same each time. No weight is zero or one, so each has an effect."""
    model = without_weights(construct)
    if (size := sum(parameter.numel() for parameter in model.parameters())) > _MOST_PARAMETERS:
        raise MemoryError(f"Its miniature still has {size:,} parameters.")
    generator, tensors = torch.Generator().manual_seed(0), list(model.named_buffers())
    for name, parameter in model.named_parameters():
        noise = torch.randn(parameter.shape, generator=generator)
        tensors.append((name, noise / parameter.shape[-1] ** 0.5 if parameter.dim() > 1 else 0.7 + 0.2 * noise))
    materialize(model, tensors, "cpu")
    return model.eval()


def _shrink(config: PretrainedConfig, heads: int | None, shallow: bool) -> None:
    for inner in vars(config).values():
        if isinstance(inner, PretrainedConfig):
            _shrink(inner, heads, shallow)
    # A padded vocabulary stays larger than the true one, in case the model masks the difference.
    vocabularies = _sizes(config, r".*vocab_size.*")
    for key, size in vocabularies.items():
        _limit(config, key, VOCABULARY + 8 * sorted({*vocabularies.values()}).index(size))
    for pattern, most in _LIMITS.items():
        _limit(config, pattern, most)
    if getattr(config, "attn_logit_softcapping", None):
        config.attn_logit_softcapping = 0.5  # So that it changes small scores too.
    # Twice the experts that a token goes to, in equal groups of two or more.
    chosen, groups = (max([1, *_sizes(config, pattern).values()]) for pattern in (_TOP_K, "n_group"))
    _limit(config, _EXPERTS, 2 * groups * -(-chosen // groups))
    if heads:
        _narrow(config, heads)
    if shallow:
        _shorten(config)


def _narrow(config: PretrainedConfig, heads: int) -> None:
    """Heads keep their width, on which rotary settings depend."""
    before = max(_sizes(config, _HEADS).values(), default=0)
    if before <= heads:
        return
    head_widths = _sizes(config, r"(qk_rope_)?head_dim").values()
    config.update({key: heads if count == before else 1 for key, count in _sizes(config, _KV_HEADS).items()})
    _limit(config, _HEADS, heads)
    for key, width in _sizes(config, _WIDTH).items():
        is_free = head_widths and width / before not in head_widths
        _limit(config, key, heads * (_WIDTH_A_HEAD if is_free else width // before))
    if len(mamba := _sizes(config, r"mamba_(expand|n_heads|d_head)")) == 3 and not _sizes(config, "mamba_d_ssm"):
        config.mamba_n_heads = mamba["mamba_expand"] * config.hidden_size // mamba["mamba_d_head"]


def _shorten(config: PretrainedConfig) -> None:
    """To enough layers to have one of each kind."""
    depth = max(_sizes(config, _DEPTH).values(), default=0)
    by_layer = {key: it for key, it in vars(config).items() if isinstance(it, list) and len(it) == depth > 2}
    kinds = [it for it in by_layer.values() if len(set(map(str, it))) <= 3]
    enough = max([2, *(it.index(kind) + 1 for it in kinds for kind in it)])
    _limit(config, _DEPTH, enough)
    _limit(config, "first_k_dense_replace", 1)
    config.update({key: it[:enough] for key, it in by_layer.items()})


def _sizes(config: PretrainedConfig, pattern: str) -> dict[str, int]:
    return {key: value for key, value in vars(config).items() if type(value) is int and re.fullmatch(pattern, key)}


def _limit(config: PretrainedConfig, pattern: str, most: int) -> None:
    config.update({key: most for key, value in _sizes(config, pattern).items() if value > most})
