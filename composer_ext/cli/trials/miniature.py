"""Smaller versions of a model's settings, for the probe and the rehearsal."""

import math
import re
from typing import Any

from composer_ext.train.config.model import HFConfig, MPTConfig
from composer_ext.train.models.build import build_model

FEW_BLOCKS = 2
_HF_FFN_KEYS = ("intermediate_size", "ffn_dim", "n_inner", "moe_intermediate_size")


def names_a_block(text: str) -> bool:
    """Whether a glob or a pattern, such as `blocks.31.*`, depends on the number of blocks."""
    return re.search(r"(?<![a-zA-Z_0-9])[0-9]", text) is not None


class Sizes:
    """Reads and changes the sizes of either kind of model, under Hugging Face's names."""

    def __init__(self, config: MPTConfig | HFConfig) -> None:
        self._config = config
        self._hf: Any = None
        if isinstance(config, MPTConfig):
            self.width, self.heads, self.depth = config.d_model, config.n_heads, config.n_layers
        else:
            built: Any = build_model(config, meta=True, weights=False)
            self._hf = built.config
            if built.lora:  # Saved adapters and numbered blocks would not fit a smaller model.
                lora = {"peft_config": built.lora.for_any_size(built.model), "pretrained_lora_id_or_path": None}
                self._config = HFConfig.model_validate(config.model_dump(exclude_unset=True) | lora)
            text = self._hf.get_text_config()
            self.width, self.heads, self.depth = text.hidden_size, text.num_attention_heads, text.num_hidden_layers

    def narrowest(self, multiple: int) -> int:
        """The fewest heads, from two, at which the width suits FP8. Heads keep their size."""
        step = multiple // math.gcd(multiple, self.width // self.heads)
        return min(self.heads, max(2, step))

    def resized(self, *, depth: int, heads: int | None = None, vocabulary: int | None = None) -> dict[str, Any]:
        """The `model` section with these sizes, and with random weights."""
        settings = self._config.model_dump(exclude_unset=True)
        heads = None if heads == self.heads else heads
        width = self.width // self.heads * (heads or self.heads)
        if isinstance(self._config, MPTConfig):
            settings |= {"n_layers": depth, "vocab_size": vocabulary or self._config.vocab_size}
            if heads:
                settings |= {"n_heads": heads, "d_model": width}
                settings["ffn_config"] = {**settings.get("ffn_config", {}), "ffn_hidden_size": 2 * width}
                if self._config.attn_config.kv_n_heads:
                    settings["attn_config"]["kv_n_heads"] = 1
            return settings

        text = self._hf.get_text_config()
        sizes: dict[str, Any] = {"num_hidden_layers": depth}
        if heads:
            sizes |= {"hidden_size": width, "num_attention_heads": heads}
            optional = {"num_key_value_heads": 1, **dict.fromkeys(_HF_FFN_KEYS, 2 * width)}
            sizes |= {key: size for key, size in optional.items() if getattr(text, key, None)}
        if vocabulary:
            sizes |= {"vocab_size": vocabulary, "pad_token_id": None}
        overrides = dict(self._config.config_overrides)
        if text is self._hf:
            overrides |= sizes
        else:
            overrides["text_config"] = {**overrides.get("text_config", {}), **sizes}
        return settings | {"config_overrides": overrides, "pretrained": False}
