"""Which rows of an attention projection are the heads of Q, of K and of V."""

import re

from torch import nn

from composer_ext.optim.blocks import Run

# Matched against the whole of a layer's own name, in lower case. The first match counts.
_PROJECTIONS = {
    "query": r"w?_?q(_proj|_attn|_lin)?|to_q|(layernorm_)?query(_layer|_proj)?",
    "key": r"w?_?k(_proj|_lin)?|to_k|key(_proj)?",
    "value": r"w?_?v(_proj|_lin)?|to_v|value(_proj)?",
    "fused": r".*qkv.*|query_key_value|key_value|c_attn|w_pack",
    "output": r"w?_?o(_proj)?|.*out.*|c_proj|proj|dense",
}
_HEAD_SIZE = ("head_dim", "head_size", "attention_head_size", "hidden_size_per_attention_head", "key_value_proj_dim")
_HEAD_COUNT = ("n_heads", "n_head", "num_heads", "num_attention_heads")


def is_attention(module: nn.Module) -> bool:
    return bool(re.search("attention|attn", type(module).__name__, re.IGNORECASE))


def projection_kind(name: str, parent: nn.Module) -> str | None:
    if name == "in_proj" and isinstance(parent, nn.MultiheadAttention):
        return "fused"
    return next((kind for kind, pattern in _PROJECTIONS.items() if re.fullmatch(pattern, name.lower())), None)


def head_runs(attention: nn.Module, name: str, rows: int, columns: int, value_size: int | None) -> tuple[Run, ...]:
    """The blocks of a query, key or fused projection, or none if its shape does not fit the heads."""
    heads = _number(attention, _HEAD_COUNT) or _number(getattr(attention, "config", None), _HEAD_COUNT)
    size = _number(attention, _HEAD_SIZE) or (columns // heads if heads and columns % heads == 0 else 0)
    if not size or rows % size:
        return ()
    kind = projection_kind(name, attention)
    if kind != "fused":
        return () if kind == "query" and heads and rows != heads * size else (Run(rows, size),)

    # Cross-attention has a query projection of its own, and fuses only K and V.
    separate_query = any(projection_kind(child, attention) == "query" for child, _ in attention.named_children())
    query_heads = 0 if separate_query else heads
    kv_heads, odd = divmod(rows // size - query_heads, 2)
    # CodeGen's rows are in the order of its original four-way tensor parallelism.
    if not heads or odd or kv_heads < 1 or heads % kv_heads or type(attention).__name__.startswith("CodeGen"):
        return ()
    groups = kv_heads if _interleaved(attention, name) else 1
    return (Run((query_heads + kv_heads) // groups * size, size), Run(kv_heads // groups * size, value_size)) * groups


def _interleaved(attention: nn.Module, name: str) -> bool:
    """Whether each K and V head follows its own query heads. No shape tells this from all Q, all K, all V."""
    by_convention = name == "query_key_value" or type(attention).__name__.startswith(("GPTBigCode", "InternLM2"))
    return getattr(attention, "qkv_weight_interleaved", by_convention)  # Transformer Engine's attention says which.


def _number(source: object, names: tuple[str, ...]) -> int:
    return next((value for name in names if isinstance(value := getattr(source, name, None), int)), 0)
