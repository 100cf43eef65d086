"""Hugging Face causal language models, on Composer's HuggingFaceModel."""

import json
from collections.abc import Iterator
from functools import partial
from typing import Any

from composer.models import HuggingFaceModel
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PretrainedConfig

from composer_ext.compat.hf import IN_FP32
from composer_ext.compat.hf_peft import ADAPTER, running_module
from composer_ext.train.config.model import HFConfig
from composer_ext.train.models.hf_attention import HFAttention
from composer_ext.train.models.hf_config import load_config, not_loaded
from composer_ext.train.models.hf_loss import add_fused_loss, logit_shape
from composer_ext.train.models.hf_split import with_balance_loss
from composer_ext.train.models.hf_weights import drawn_tensors, on_meta, pretrained_tensors
from composer_ext.train.models.language_model import (
    FUSED_LOSS,
    Batch,
    LanguageModel,
    loss_outputs,
    own_targets,
    share_of_loss,
)
from composer_ext.train.models.loss import plain_cross_entropy


class ComposerHFCausalLM(LanguageModel, HuggingFaceModel):
    """Built on `meta`: `initial_tensors` gives the values."""

    def __init__(self, settings: HFConfig, tokenizer_size: int | None = None, *, weights: bool = True) -> None:
        config = load_config(settings)
        text = config.get_text_config()
        if settings.allow_embedding_resizing:
            text.vocab_size = max(text.vocab_size, tokenizer_size or 0)
        attention = HFAttention(settings, config)
        construct = partial(_construct, config, settings, attention.implementation)
        model = on_meta(construct)
        HuggingFaceModel.__init__(self, model, shift_labels=True)
        self.settings, self._construct, self._attention = settings, construct, attention
        self._reads_weights = weights
        self.vocab_size, self.use_train_metrics = text.vocab_size, settings.use_train_metrics

        embedding = model.get_input_embeddings().weight
        tied = embedding is getattr(model.get_output_embeddings(), "weight", None)
        self.active_parameters = model.num_parameters() - (0 if tied else embedding.numel())
        heads = self.attention_heads = attention.needs.heads
        self.attention_width = heads and text.num_hidden_layers * heads * attention.needs.head_width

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
        if "sequence_id" in batch:
            self.keep_documents_apart()
        run = partial(self._attention.call, self.model, batch, self.split)
        if "labels" not in batch:
            return {"logits": run().logits}
        labels = batch["labels"]
        targets = own_targets(labels, self.split)
        if not self._not_fused:
            return share_of_loss(run(fused_targets=targets), labels, self.split)
        if self.split.degree > 1:
            # The model's own loss would miss the target that is the next rank's first token.
            outputs = run()
            result = share_of_loss(
                loss_outputs(plain_cross_entropy(outputs.logits, targets), targets), labels, self.split
            )
            return with_balance_loss(result, self.model.config, outputs.get("router_logits"), labels, self.split)
        outputs = run(labels=labels)
        # Its loss may hold more than cross-entropy, such as a router's, so the metrics get their own.
        result = loss_outputs(plain_cross_entropy(outputs.logits.detach(), targets), targets)
        return result | {"loss": outputs.loss.where(result["tokens"] > 0, 0)}

    def keep_documents_apart(self) -> None:
        self._attention.keep_documents_apart(self._construct)

    def split_sequences(self, degree: int, sequence_length: int, rank: int = 0) -> None:
        if degree > 1:
            self._attention.prepare_split(self.model)
        super().split_sequences(degree, sequence_length, rank)

    def describe(self) -> dict[str, str]:
        return {
            "attention": self._attention.describe(self.model),
            "loss": f"the model's own, on all logits ({self._not_fused})" if self._not_fused else FUSED_LOSS,
        }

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
