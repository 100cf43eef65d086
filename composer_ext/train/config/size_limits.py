"""Limits on a model's sizes."""

from collections.abc import Iterator

from composer_ext.core.validation import Problem
from composer_ext.train.config.model import MPTConfig

MAX_LAYERS, MAX_WIDTH = 10_000, 10**9


def size_conflicts(model: MPTConfig) -> Iterator[Problem]:
    """Sizes that no cluster holds, on which torch would overflow, or build layers for hours."""
    if model.n_layers > MAX_LAYERS:
        yield "model.n_layers", f"Expected at most {MAX_LAYERS:,}, got {model.n_layers}."
    widths = {
        "d_model": model.d_model,
        "vocab_size": model.vocab_size,
        "max_seq_len": model.max_seq_len,
        "head_dim": (model.head_dim or 0) * model.n_heads,
        "ffn_config.ffn_hidden_size": model.ffn_config.ffn_hidden_size or 0,
        "expansion_ratio": model.expansion_ratio * min(model.d_model, MAX_WIDTH),
    }
    too_wide = [key for key, width in widths.items() if not width <= MAX_WIDTH]
    for key in ["d_model"] if "d_model" in too_wide else too_wide:
        yield f"model.{key}", f"This gives a weight more than {MAX_WIDTH:,} rows."
