"""Hugging Face causal language models, on Composer's HuggingFaceModel."""

from collections.abc import Iterator, Mapping
from functools import partial
from typing import Any

import torch
from composer.models import HuggingFaceModel
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM, PretrainedConfig

from composer_ext.errors import ComposerExtError, did_you_mean
from composer_ext.train.config.model import HFConfig
from composer_ext.train.models import flash
from composer_ext.train.models.hf_loss import add_fused_loss, logit_shape
from composer_ext.train.models.hf_weights import drawn_tensors, on_meta, pretrained_tensors
from composer_ext.train.models.language_model import FUSED_LOSS, Batch, LanguageModel, loss_outputs
from composer_ext.train.models.loss import next_tokens, plain_cross_entropy


class ComposerHFCausalLM(LanguageModel, HuggingFaceModel):
    """Built on `meta`: `initial_tensors` gives the values."""

    def __init__(self, settings: HFConfig, tokenizer_size: int | None = None, *, weights: bool = True) -> None:
        config = _load_config(settings)
        text = config.get_text_config()
        if settings.allow_embedding_resizing:
            text.vocab_size = max(text.vocab_size, tokenizer_size or 0)
        attention, not_flash = _attention(settings, text)
        construct = partial(_construct, config, settings, attention)
        model = on_meta(construct)
        HuggingFaceModel.__init__(self, model, shift_labels=True)
        self.settings, self._construct, self._not_flash = settings, construct, not_flash
        self._pretrained = settings.pretrained and weights
        self.vocab_size, self.use_train_metrics = text.vocab_size, settings.use_train_metrics

        embedding = model.get_input_embeddings().weight
        tied = embedding is getattr(model.get_output_embeddings(), "weight", None)
        self.active_parameters = model.num_parameters() - (0 if tied else embedding.numel())
        heads = getattr(text, "num_attention_heads", 0)
        self.attention_width = heads and text.num_hidden_layers * heads * _head_width(text)

        self._not_fused = None
        if settings.loss_fn == "torch_crossentropy":
            self._not_fused = "loss_fn: torch_crossentropy"
        elif (shape := logit_shape(model)) is None:
            self._not_fused = f"the fused loss is not known to match {type(model).__name__}'s"
        else:
            add_fused_loss(model, shape)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "position_ids") if key in batch}
        if "labels" not in batch:
            return {"logits": self.model(**inputs).logits}
        targets = next_tokens(batch["labels"])
        if not self._not_fused:
            return self.model(**inputs, fused_targets=targets)
        outputs = self.model(**inputs, labels=batch["labels"])
        # Its loss may hold more than cross-entropy, such as a router's, so the metrics get their own.
        result = loss_outputs(plain_cross_entropy(outputs.logits.detach(), targets), targets)
        return result | {"loss": outputs.loss.where(result["tokens"] > 0, 0)}

    def describe(self) -> dict[str, str]:
        attention = f"transformers' {_attention_in_use(self.config)}"
        return {
            "attention": f"{attention} ({self._not_flash})" if self._not_flash else attention,
            "loss": f"the model's own, on all logits ({self._not_fused})" if self._not_fused else FUSED_LOSS,
        }

    def initial_tensors(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        if self._pretrained:
            tensors = pretrained_tensors(self._construct, self.settings)
        else:
            tensors = drawn_tensors(self._construct, seed)
        for name, tensor in tensors:
            yield f"model.{name}", tensor


def _load_config(settings: HFConfig) -> PretrainedConfig:
    source = settings.pretrained_model_name_or_path
    try:
        config = AutoConfig.from_pretrained(
            source, trust_remote_code=settings.trust_remote_code, token=settings.use_auth_token or None
        )
    except (OSError, ValueError) as error:
        raise _not_loaded(source, error) from None
    if getattr(config, "quantization_config", None):
        raise ComposerExtError(
            f"`{source}` is a quantized model.",
            "Training, in FP8 too, updates unquantized weights.",
            "Name the model that it was made from.",
            id="model-quantized",
        )
    config.use_cache = False
    _override(config, settings.config_overrides, "model.config_overrides")
    return config


def _override(config: PretrainedConfig, overrides: Mapping[str, Any], path: str) -> None:
    for key, value in overrides.items():
        if not hasattr(config, key):
            raise ComposerExtError(
                f"{path}.{key} would have no effect.",
                f"{type(config).__name__} has no such setting.",
                f"Correct or remove it. {did_you_mean(key, config.to_dict())}",
                id="config-override-unknown",
            )
        old = getattr(config, key)
        if isinstance(value, Mapping) and isinstance(old, PretrainedConfig):
            _override(old, value, f"{path}.{key}")
        else:
            setattr(config, key, {**old, **value} if isinstance(value, Mapping) and isinstance(old, Mapping) else value)


def _construct(config: PretrainedConfig, settings: HFConfig, attention: str | None) -> Any:
    try:
        return AutoModelForCausalLM.from_config(
            config,
            torch_dtype=torch.float32,
            attn_implementation=attention,
            trust_remote_code=settings.trust_remote_code,
        )
    except (ImportError, OSError, ValueError) as error:
        raise _not_loaded(settings.pretrained_model_name_or_path, error) from None


def _not_loaded(source: str, error: Exception) -> ComposerExtError:
    fix = "Check the name or folder, the model's settings, and for a gated model that HF_TOKEN is set."
    if "trust_remote_code" in str(error):
        fix = "If you trust its code, set model.trust_remote_code=true and COMPOSER_EXT_TRUST_REMOTE_CODE=1."
    return ComposerExtError(
        f"`{source}` does not load as a causal language model.", str(error)[:600].strip(), fix, id="model-load"
    )


def _attention(settings: HFConfig, config: PretrainedConfig) -> tuple[str | None, str | None]:
    """The implementation to ask for, and why it is not flash-attn if that was wanted."""
    if not settings.use_flash_attention_2 and settings.attn_implementation != "flash_attention_2":
        return settings.attn_implementation, None
    reason = flash.obstacle(torch.device("cuda" if torch.cuda.is_available() else "cpu"), _head_width(config))
    return (None, reason) if reason else ("flash_attention_2", None)


def _attention_in_use(config: PretrainedConfig) -> str:
    # transformers has no public name for the implementation that it settled on.
    return config._attn_implementation


def _head_width(config: PretrainedConfig) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
