"""MPT, with llm-foundry's parameter names, so that weights move between the two."""

from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor, nn
from torch.nn import functional

from composer_ext.core.autocast import compute_dtype
from composer_ext.errors import ComposerExtError
from composer_ext.parallel.sequence_split import SequenceSplit
from composer_ext.train.config.model import MPTConfig
from composer_ext.train.models.attention import AttentionInputs, without_mask
from composer_ext.train.models.attention_choice import Needs, mpt_needs, prepare
from composer_ext.train.models.block import MPTBlock, model_norm
from composer_ext.train.models.language_model import (
    FUSED_LOSS,
    Batch,
    LanguageModel,
    loss_outputs,
    own_targets,
    share_of_loss,
)
from composer_ext.train.models.loss import fused_cross_entropy, plain_cross_entropy
from composer_ext.train.models.loss_kernel import LogitShape
from composer_ext.train.models.mpt_init import initial_value
from composer_ext.train.models.positions import attention_bias, rotary_tables


class Transformer(nn.Module):
    """From the tokens' embeddings to the last hidden states."""

    def __init__(self, config: MPTConfig) -> None:
        super().__init__()
        self.config = config
        self.choose_kernel(mpt_needs(config))
        self.wte = nn.Embedding(config.vocab_size, config.d_model)
        if config.learns_positions:
            self.wpe = nn.Embedding(config.max_seq_len, config.d_model)
        self.blocks = nn.ModuleList(MPTBlock(config) for _ in range(config.n_layers))
        self.norm_f = model_norm(config)

    def choose_kernel(self, needs: Needs) -> None:
        self.needs, self.choice = needs, prepare(self.config.attn_config.attn_impl, needs)

    def forward(
        self, x: Tensor, positions: Tensor, documents: Tensor | None, real: Tensor | None, split: SequenceSplit
    ) -> Tensor:
        """`x` holds this rank's tokens. The other tensors describe whole rows."""
        config = self.config
        if config.learns_positions:
            x = x + self.wpe(split.share(positions, 1))
        if config.embedding_fraction != 1:
            x = torch.lerp(x.detach(), x, config.embedding_fraction)
        x = functional.dropout(x, config.emb_pdrop, self.training)
        dtype, options, rows = compute_dtype(x), config.attn_config, positions.expand(len(x), -1)
        layout = None
        if real is None:
            layout = without_mask(self.choice, rows, dtype, documents, options.sliding_window_size, options.alibi)
        if layout is None:
            layout = AttentionInputs(bias=attention_bias(config, rows, documents, real, dtype, split))
        rotary = split.share(rotary_tables(config, positions), 3).to(dtype) if options.rope else None
        layout = layout.on_rank(split, rotary)
        for block in self.blocks:
            x = block(x, layout)
        return self.norm_f(x)


class MPT(nn.Module):
    def __init__(self, config: MPTConfig) -> None:
        super().__init__()
        self.config = config
        self.transformer = Transformer(config)
        if not config.tie_word_embeddings:
            self.lm_head = nn.Linear(config.d_model, config.vocab_size, bias=False)
        scale = config.d_model**-0.5 if isinstance(config.logit_scale, str) else config.logit_scale
        self.logit_shape = LogitShape(scale or 1.0, config.final_logit_softcapping)

    def get_output_embeddings(self) -> nn.Embedding | nn.Linear:
        return self.transformer.wte if self.config.tie_word_embeddings else self.lm_head

    def forward(
        self,
        input_ids: Tensor,
        labels: Tensor | None = None,
        sequence_id: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        split: SequenceSplit = SequenceSplit(),  # noqa: B008
    ) -> dict[str, Tensor]:
        """Takes whole rows, and gives the loss or the logits of this rank's tokens."""
        if (length := input_ids.shape[1]) > self.config.max_seq_len:
            raise ComposerExtError(
                f"A batch has sequences of {length} tokens.",
                f"model.max_seq_len is {self.config.max_seq_len}.",
                "Give the model and the datasets the same max_seq_len.",
                id="sequence-too-long",
            )
        if position_ids is None and attention_mask is not None:
            position_ids = (attention_mask.bool().cumsum(1) - 1).clamp(min=0)
        elif position_ids is None:
            position_ids = torch.arange(length, device=input_ids.device)[None]
        documents = None if sequence_id is None else split.padded(sequence_id)
        real = None if attention_mask is None else split.padded(attention_mask.bool())
        embedded, weight = self.transformer.wte(split.own(input_ids)), self.get_output_embeddings().weight
        hidden = self.transformer(embedded, split.padded(position_ids), documents, real, split)
        if labels is None:
            return {"logits": self.logit_shape.apply(functional.linear(hidden, weight))}
        targets = own_targets(labels, split)
        if self.config.loss_fn == "fused_crossentropy":
            summed = fused_cross_entropy(hidden, weight, None, targets, self.logit_shape)
        else:
            summed = plain_cross_entropy(self.logit_shape.apply(functional.linear(hidden, weight)), targets)
        return share_of_loss(loss_outputs(summed, targets), labels, split)


class ComposerMPT(LanguageModel):
    """Built on `meta`: `initial_tensors` gives the values."""

    def __init__(self, config: MPTConfig, eos_token_id: int | None = None) -> None:
        super().__init__()
        with torch.device("meta"):
            self.model = MPT(config)
        self.config, self.eos_token_id = config, eos_token_id
        self.vocab_size, self.use_train_metrics = config.vocab_size, config.use_train_metrics
        # Taken now, before any layer is converted, wrapped or sharded.
        self._shapes = {name: parameter.shape for name, parameter in self.named_parameters()}
        only_looked_up = 0 if config.tie_word_embeddings else config.vocab_size * config.d_model
        self.active_parameters = sum(shape.numel() for shape in self._shapes.values()) - only_looked_up
        self.attention_heads = config.n_heads
        self.attention_width = config.n_layers * config.n_heads * config.head_width

    def forward(self, batch: Batch) -> dict[str, Tensor]:
        documents, mask, positions = self._documents(batch), batch.get("attention_mask"), batch.get("position_ids")
        return self.model(batch["input_ids"], batch.get("labels"), documents, mask, positions, self.split)

    def keep_documents_apart(self) -> None:
        transformer = self.model.transformer
        if not transformer.needs.documents:
            transformer.choose_kernel(replace(transformer.needs, documents=True))

    def describe(self) -> dict[str, str]:
        transformer = self.model.transformer
        attention = transformer.choice.describe(transformer.needs, next(self.parameters()).is_cuda)
        fused = self.config.loss_fn == "fused_crossentropy"
        return {"attention": attention, "loss": FUSED_LOSS if fused else "on all logits (loss_fn: torch_crossentropy)"}

    def initial_tensors(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        for name in self._shapes:
            yield name, initial_value(self.config, name, self._shapes, seed)

    def _documents(self, batch: Batch) -> Tensor | None:
        if "sequence_id" in batch and "position_ids" in batch:  # Packed examples, which must never see each other.
            self.keep_documents_apart()
        elif not self.config.attn_config.attn_uses_sequence_id:
            return None
        if "sequence_id" in batch:
            return batch["sequence_id"]
        if self.eos_token_id is None:
            raise ComposerExtError(
                "attn_uses_sequence_id needs to know where documents end.",
                "The batch has no `sequence_id`, and the tokenizer no end-of-text token.",
                "Set `eos_token_id` under each loader's dataset.",
                id="eos-token-missing",
            )
        ends = (batch["input_ids"] == self.eos_token_id).long()
        return ends.cumsum(1) - ends
