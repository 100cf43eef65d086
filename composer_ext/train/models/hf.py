"""Hugging Face causal language models, on Composer's HuggingFaceModel."""

import json
import logging
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

from composer.models import HuggingFaceModel
from torch import Tensor

from composer_ext.compat.hf import UNTIES_WHAT_DIFFERS
from composer_ext.compat.hf_peft import ADAPTER
from composer_ext.core.experts import find_mixtures
from composer_ext.errors import ComposerExtError, warn
from composer_ext.train.config.model import HFConfig
from composer_ext.train.models.hf_active import active_and_frozen
from composer_ext.train.models.hf_comparison import choose_path
from composer_ext.train.models.hf_config import construct_model, load_config
from composer_ext.train.models.hf_loss import add_loss, batch_outputs, linear_head
from composer_ext.train.models.hf_weights import on_meta, pretrained_tensors, random_tensors, untied_in_files
from composer_ext.train.models.language_model import FUSED_LOSS, Batch, LanguageModel


class ComposerHFCausalLM(LanguageModel, HuggingFaceModel):
    """Built on `meta`: `initial_tensors` gives the values."""

    def __init__(self, settings: HFConfig, tokenizer_size: int | None = None, *, weights: bool = True) -> None:
        config = load_config(settings)
        text = config.get_text_config()
        grows = settings.allow_embedding_resizing and (tokenizer_size or 0) > text.vocab_size
        if grows:
            text.vocab_size = tokenizer_size
        attention, plan, not_fused = choose_path(settings, config)
        construct = partial(construct_model, settings, config, attention.implementation)
        model = on_meta(construct)
        if settings.pretrained and weights and _unties(settings, model):
            config.tie_word_embeddings = text.tie_word_embeddings = False
            model = on_meta(construct)
        with _without_tokenizer_warning():
            HuggingFaceModel.__init__(self, model, shift_labels=True)
        self.settings, self._construct, self._attention = settings, construct, attention
        self._reads_weights = weights
        self.vocab_size, self.use_train_metrics = text.vocab_size, settings.use_train_metrics
        heads = self.attention_heads = attention.needs.heads
        self.attention_width = heads and text.num_hidden_layers * heads * attention.needs.head_width

        self.lora = None
        if settings.has_lora:
            from composer_ext.train.models.hf_lora import Lora

            self.lora = Lora(settings)
            self.lora.add_to(model)
            if grows and settings.pretrained:
                _warn_of_frozen_new_tokens(model)
        self.active_parameters, self._frozen_parameters = active_and_frozen(model)

        self._not_fused = _reason_not_to_fuse(settings, model) or not_fused
        self._plan = plan._replace(shape=None) if self._not_fused else plan
        add_loss(model, self._plan)
        attention.attach(model)

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        if "sequence_id" in batch:
            self.keep_documents_apart()
        return batch_outputs(self.model, self._plan, self._attention, batch, self.split)

    def keep_documents_apart(self) -> None:
        self._attention.keep_documents_apart(self._construct)

    def split_sequences(self, degree: int, sequence_length: int, rank: int = 0) -> None:
        if degree > 1:
            self._attention.require_splittable()
        if degree > 1 and (self._plan.own or (self._plan.auxiliary_weight and not self._plan.top_k)):
            raise ComposerExtError(
                f"{type(self.model).__name__} can't split its sequences among ranks.",
                "Its own loss has a further term, which it computes only for whole rows.",
                "Set cp_config=null.",
                id="context-parallel-unsupported",
            )
        super().split_sequences(degree, sequence_length, rank)

    def flops_per_batch(self, batch: Batch) -> int:
        """A frozen weight takes two matmuls of the usual three."""
        matmuls = 3 * (self.active_parameters + 2 * self.attention_width * batch["input_ids"].shape[1])
        return super().flops_per_batch(batch) * (matmuls - self._frozen_parameters) // matmuls

    def describe(self) -> dict[str, str]:
        loss = f"on all logits at once ({self._not_fused})" if self._not_fused else FUSED_LOSS
        if weight := self._plan.auxiliary_weight:
            loss += f", plus {weight:g} × the routers' auxiliary loss"
            if not self._plan.top_k:
                loss += ", in which padding counts"
        rows = {"attention": self._attention.describe(self.model), "loss": loss}
        if self.lora:
            rows["adapters"] = self.lora.describe(self.model)
        return rows

    def initial_tensors(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        if not self.settings.pretrained and not self.lora:
            self._warn_of_no_auxiliary_loss()
        if self.settings.pretrained and self._reads_weights:
            tensors = pretrained_tensors(self._construct, self.settings)
        else:
            tensors = random_tensors(self._construct, seed)
        if self.lora:
            tensors = self.lora.initial_tensors(on_meta(self._construct), tensors, seed, weights=self._reads_weights)
        for name, tensor in tensors:
            yield f"model.{name}", tensor

    def get_metadata(self) -> dict[str, Any]:
        """What Composer puts in a checkpoint. It would add peft's config only for a PeftModel."""
        metadata = super().get_metadata()
        if self.lora:
            configs: Any = self.model.peft_config
            as_saved = json.dumps(configs[ADAPTER].to_dict(), default=sorted)
            metadata["model"]["peft_config"] = {"file_extension": ".json", "content": json.loads(as_saved)}
        return metadata

    def _warn_of_no_auxiliary_loss(self) -> None:
        if self._plan.auxiliary_weight or self._plan.own or not find_mixtures(self.model):
            return
        text = self.config.get_text_config()
        advice = "transformers has no such loss for this model."
        if hasattr(text, "output_router_logits") and hasattr(text, "router_aux_loss_coef"):
            advice = "Set model.config_overrides.output_router_logits=true, with a router_aux_loss_coef above 0."
        warn(
            "A mixture of experts starts from random weights with no auxiliary loss, so its routers may send all "
            f"tokens to a few experts. {advice}",
            id="auxiliary-loss-off",
        )


@contextmanager
def _without_tokenizer_warning() -> Iterator[None]:
    """Composer would say that checkpoints have no tokenizer. They get it another way, which serves MPT too."""

    def keep(record: logging.LogRecord) -> bool:
        return "tokenizer was not provided" not in record.getMessage()

    logger = logging.getLogger(HuggingFaceModel.__module__)
    logger.addFilter(keep)
    try:
        yield
    finally:
        logger.removeFilter(keep)


def _reason_not_to_fuse(settings: HFConfig, model: Any) -> str:
    if settings.loss_fn == "torch_crossentropy":
        return "loss_fn: torch_crossentropy"
    if not type(model).__module__.startswith("transformers.models."):
        return "a repository's own code may treat large logits otherwise than a miniature's"
    return "" if linear_head(model) else "the output layer is no plain nn.Linear"


def _warn_of_frozen_new_tokens(model: Any) -> None:
    layers = (model.get_input_embeddings(), model.get_output_embeddings())
    if all(any(parameter.requires_grad for parameter in layer.parameters()) for layer in layers):
        return
    names = [name.rpartition(".")[2] for layer in layers for name, it in model.named_modules() if it is layer]
    warn(
        "The embedding and the output layer grow for the tokenizer's new tokens, but LoRA does not train both, so the "
        f"model can't learn those tokens. Set model.peft_config.modules_to_save=[{','.join(names)}].",
        id="new-tokens-frozen",
    )


def _unties(settings: HFConfig, model: Any) -> bool:
    """Files can contradict a config that ties the output layer. We then do as transformers does, and say so."""
    if (key := untied_in_files(model, settings)) is None:
        return False
    unties = UNTIES_WHAT_DIFFERS and "tie_word_embeddings" not in settings.config_overrides
    dropped = "It is dropped. To keep it, set model.config_overrides.tie_word_embeddings=false."
    outcome = "It is kept, untied." if unties else dropped
    warn(f"The config ties `{key}` to the embedding, but the files hold other values for it. {outcome}", id="tied-head")
    return unties
