"""Hugging Face causal language models, on Composer's HuggingFaceModel."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from composer.models import HuggingFaceModel
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PretrainedConfig

from composer_ext.compat.hf import IN_FP32, attention_in_use
from composer_ext.compat.hf_peft import ADAPTER, running_module
from composer_ext.errors import ComposerExtError
from composer_ext.train.config.model import HFConfig
from composer_ext.train.models.attention_choice import Choice, prepare
from composer_ext.train.models.hf_attention import (
    FAMILIES,
    choose_kernels,
    has_our_attention,
    hf_needs,
    model_inputs,
    register,
)
from composer_ext.train.models.hf_config import load_config, not_loaded
from composer_ext.train.models.hf_loss import add_fused_loss, logit_shape
from composer_ext.train.models.hf_weights import drawn_tensors, on_meta, pretrained_tensors
from composer_ext.train.models.language_model import FUSED_LOSS, Batch, LanguageModel, loss_outputs
from composer_ext.train.models.loss import next_tokens, plain_cross_entropy


class ComposerHFCausalLM(LanguageModel, HuggingFaceModel):
    """Built on `meta`: `initial_tensors` gives the values."""

    def __init__(self, settings: HFConfig, tokenizer_size: int | None = None, *, weights: bool = True) -> None:
        config = load_config(settings)
        text = config.get_text_config()
        if settings.allow_embedding_resizing:
            text.vocab_size = max(text.vocab_size, tokenizer_size or 0)
        attention, kernels, not_flash = _attention(settings, config)
        construct = partial(_construct, config, settings, attention)
        model = on_meta(construct)
        HuggingFaceModel.__init__(self, model, shift_labels=True)
        self.settings, self._construct, self._not_flash = settings, construct, not_flash
        self._kernels, self._needs = kernels, hf_needs(text)
        self._reads_weights = weights
        self.vocab_size, self.use_train_metrics = text.vocab_size, settings.use_train_metrics

        embedding = model.get_input_embeddings().weight
        tied = embedding is getattr(model.get_output_embeddings(), "weight", None)
        self.active_parameters = model.num_parameters() - (0 if tied else embedding.numel())
        heads = self._needs.heads
        self.attention_width = heads and text.num_hidden_layers * heads * self._needs.head_width

        self._lora = None
        if settings.has_lora:
            from composer_ext.train.models.hf_lora import Lora

            self._lora = Lora(settings)
            self._lora.add_to(model)

        self._not_fused = None
        if settings.loss_fn == "torch_crossentropy":
            self._not_fused = "loss_fn: torch_crossentropy"
        elif type(running_module(model.get_output_embeddings())) is not nn.Linear:
            self._not_fused = "the output layer is no plain nn.Linear"
        elif (shape := logit_shape(model)) is None:
            self._not_fused = f"the fused loss is not known to match {type(model).__name__}'s"
        else:
            add_fused_loss(model, shape)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        inputs = model_inputs(self.model, batch, our_attention=self._kernels is not None)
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
        return {
            "attention": self._describe_attention(),
            "loss": f"the model's own, on all logits ({self._not_fused})" if self._not_fused else FUSED_LOSS,
        }

    def _describe_attention(self) -> str:
        if self._kernels is None:
            own = f"transformers' {attention_in_use(self.config)}"
            return f"{own} ({self._not_flash})" if self._not_flash else own
        on_gpu = next(self.parameters()).is_cuda
        full, windowed = (choice.describe(self._needs, on_gpu) for choice in self._kernels)
        return full if windowed == full else f"{full}; beyond a sliding window, {windowed}"

    def initial_tensors(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        if self.settings.pretrained and self._reads_weights:
            tensors = pretrained_tensors(self._construct, self.settings)
        else:
            tensors = drawn_tensors(self._construct, seed)
        if self._lora:
            tensors = self._lora.initial_tensors(on_meta(self._construct), tensors, seed, weights=self._reads_weights)
        for name, tensor in tensors:
            yield f"model.{name}", tensor

    def get_metadata(self) -> dict[str, Any]:
        """What Composer puts in a checkpoint. It would add peft's config only for a PeftModel."""
        metadata = super().get_metadata()
        if self._lora:
            as_saved = json.dumps(self.model.peft_config[ADAPTER].to_dict(), default=sorted)
            metadata["model"]["peft_config"] = {"file_extension": ".json", "content": json.loads(as_saved)}
        return metadata


def _construct(config: PretrainedConfig, settings: HFConfig, attention: str | None) -> Any:
    try:
        return AutoModelForCausalLM.from_config(
            config,
            attn_implementation=attention,
            trust_remote_code=settings.trust_remote_code,
            **IN_FP32,
        )
    except (ImportError, OSError, ValueError) as error:
        raise not_loaded(settings.pretrained_model_name_or_path, error) from None


def _attention(settings: HFConfig, config: PretrainedConfig) -> tuple[str | None, tuple[Choice, Choice] | None, str]:
    """The `attn_implementation` to build with; our kernels, if it is ours; and else why it is not as asked."""
    asked = "flash_attention_2" if settings.use_flash_attention_2 else settings.attn_implementation
    needs, note = hf_needs(config.get_text_config()), ""
    if asked == "flash_attention_2":
        choice = prepare("flash", needs)
        if choice.kernel == "FA2":
            return asked, None, ""
        asked, note = None, choice.reason
    ours = has_our_attention(config, settings)
    if asked == "sdpa" and needs.softcap and ours:
        wanted = "torch"  # transformers' `sdpa` can't cap the scores.
    elif asked in (None, "cudnn"):
        wanted = asked or ("flash" if note else "auto")
    else:
        return asked, None, ""
    if ours:
        choices = choose_kernels(wanted, needs)
        return register(*(choice.kernel for choice in choices)), choices, ""
    if asked == "cudnn":
        raise ComposerExtError(
            f"model.attn_implementation: cudnn is not offered for this {config.model_type} model.",
            "Our attention replaces a model's own only in transformers' code for: " + ", ".join(FAMILIES) + ".",
            "Set model.attn_implementation=null.",
            id="attention-unsupported",
        )
    return None, None, note
