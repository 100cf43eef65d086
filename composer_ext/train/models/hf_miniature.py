"""A miniature of a Hugging Face model: its own code and settings at small sizes, with random weights, on the CPU.

It takes a moment to build whatever the real model's size, and runs in fp32, so that small differences show.
Families name their sizes differently, so settings are recognised by the ends of their names.
"""

import re
from collections.abc import Callable, Iterator
from copy import deepcopy
from typing import Any

import torch
from transformers import PretrainedConfig

from composer_ext.core.materialize import materialize
from composer_ext.train.models.hf_weights import without_weights

VOCABULARY = 128
_WINDOW = 4
_MOST_PARAMETERS = 40_000_000
_HEAD_WIDTH, _FFN_WIDTH, _CHUNK = 32, 64, 4
_DEPTH = r"num_hidden_layers|n_layers?|num_layers|(de|en)coder_layers|depth"
_WIDTH = r"hidden_size|d_model|n_embd"
_HEAD_COUNT = r".*attention_heads|n_heads?|num_heads"
_KV_HEAD_COUNT = r".*num_key_value_heads|num_kv_heads|kv_n_heads"
_FFN = r".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|n_inner|d_ff|dff"
_EXPERTS = r"(moe_)?num_(local_)?experts|n_routed_experts"
_TOP_K = r"num_experts_per_tok|.+top_?k|moe_k"


def small_configs(config: PretrainedConfig) -> Iterator[PretrainedConfig]:
    """The smallest first. Some families tie their widths or their layers to each other in ways of their own."""
    # Three heads make a width that is no power of two, which one of the model's settings might equal.
    for heads, shallow in ((3, True), (4, False), (None, True), (None, False)):
        small = deepcopy(config)
        _shrink(small, heads, shallow)
        yield small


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


def _shrink(config: PretrainedConfig, few_heads: int | None, shallow: bool) -> None:
    def sizes(pattern: str) -> dict[str, int]:
        return {key: value for key, value in vars(config).items() if type(value) is int and re.fullmatch(pattern, key)}

    def limit(pattern: str, most: int) -> None:
        config.update({key: most for key, value in sizes(pattern).items() if value > most})

    for inner in vars(config).values():
        if isinstance(inner, PretrainedConfig):
            _shrink(inner, few_heads, shallow)
    # A padded vocabulary stays larger than the true one, in case the model masks the difference.
    vocabularies = sorted({*sizes(r".*vocab_size.*").values()})
    for key, size in sizes(r".*vocab_size.*").items():
        limit(key, VOCABULARY + 8 * vocabularies.index(size))
    limit(r"pad_token_id|pad_index", 0)
    limit(_FFN, _FFN_WIDTH)
    # Twice the experts that a token goes to, in equal groups of two or more.
    chosen, groups = max(sizes(_TOP_K).values(), default=1), max([1, *sizes("n_group").values()])
    limit(_EXPERTS, 2 * groups * max(-(-chosen // groups), 1))
    # A state-space layer pads its input to whole chunks, and needs memory by the square of their length.
    limit(r".*chunk_size", _CHUNK)
    # What changes attention must do so on a few tokens.
    limit(r"sliding_window", _WINDOW)
    if getattr(config, "attn_logit_softcapping", None):
        config.attn_logit_softcapping = 0.5

    heads = max(sizes(_HEAD_COUNT).values(), default=0)
    if few_heads and heads > few_heads:
        # Heads keep their width, on which rotary settings depend.
        width_is_free = bool(sizes("head_dim")) and heads * config.head_dim not in sizes(_WIDTH).values()
        config.update({key: few_heads if count == heads else 1 for key, count in sizes(_KV_HEAD_COUNT).items()})
        for key, width in sizes(_WIDTH).items():
            limit(key, few_heads * (_HEAD_WIDTH if width_is_free else width // heads))
        limit(_HEAD_COUNT, few_heads)

    depth = max(sizes(_DEPTH).values(), default=0)
    if shallow and depth:
        by_layer = {key: it for key, it in vars(config).items() if isinstance(it, list) and len(it) == depth > 2}
        limit(r"first_k_dense_replace", 1)
        # Enough layers to have one of each kind.
        kinds = [it for it in by_layer.values() if len(set(map(str, it))) <= 3]
        enough = max([2, *(it.index(kind) + 1 for it in kinds for kind in it)])
        limit(_DEPTH, enough)
        config.update({key: it[:enough] for key, it in by_layer.items()})
