"""What our language models share: Composer's side of them."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from composer import metrics
from composer.models import ComposerModel
from torch import Tensor
from torchmetrics import Metric

from composer_ext.parallel.cp_options import require_degree
from composer_ext.parallel.sequence_split import SequenceSplit
from composer_ext.train.models.loss import next_tokens
from composer_ext.train.models.loss_kernel import IGNORED

Batch = Mapping[str, Tensor]
FUSED_LOSS = "in chunks, fused with the output layer"


def loss_outputs(summed: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """The mean over targets, which Composer weighs by each microbatch's tokens. With no target it is 0, not NaN."""
    tokens = (targets != IGNORED).sum()
    return {"loss": summed / tokens.clamp(min=1), "summed": summed.detach(), "tokens": tokens}


def real_tokens(batch: Batch) -> Tensor:
    """1 for a token and 0 for padding. Our loaders end each row at its last label."""
    if "attention_mask" in batch:
        return batch["attention_mask"].long()
    labels = batch.get("labels", batch["input_ids"])
    return ((labels != IGNORED).flip(1).cumsum(1).flip(1) > 0).long()


def own_targets(labels: Tensor, split: SequenceSplit) -> Tensor:
    """The target of each of this rank's tokens. The last one's is a token of the next rank."""
    return split.own(next_tokens(labels), IGNORED)


def share_of_loss(outputs: dict[str, Tensor], labels: Tensor, split: SequenceSplit) -> dict[str, Tensor]:
    """Weigh a rank's `loss_outputs` by its targets, so that the mean over the ranks is the whole rows' loss."""
    if split.degree == 1:
        return outputs
    all_targets = (labels[:, 1:] != IGNORED).sum().clamp(min=1)
    return outputs | {"loss": outputs["loss"] * (split.degree * outputs["tokens"] / all_targets)}


class LanguageCrossEntropy(metrics.LanguageCrossEntropy):
    """Composer's metric, fed with the loss that forward has computed already."""

    sum_loss: Tensor
    total_items: Tensor

    def update(self, summed: Tensor, tokens: Tensor) -> None:  # type: ignore[override]
        self.sum_loss += summed
        self.total_items += tokens


class LanguagePerplexity(LanguageCrossEntropy):
    def compute(self) -> Tensor:
        return super().compute().exp()


class LanguageModel(ComposerModel):
    """`forward` gives `loss_outputs`, or `{"logits": ...}` for a batch without labels.

    It takes whole rows. Under context parallelism, its outputs are those of this rank's tokens.
    """

    vocab_size: int
    use_train_metrics: bool
    attention_heads: int
    split = SequenceSplit()
    # For flops_per_batch: weights that multiply every token, and the widths of all attention layers, summed.
    active_parameters: int
    attention_width: int

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Rows for the table at fit start."""

    @abstractmethod
    def initial_tensors(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        """The name and first value of every parameter and buffer, one at a time. A tied weight comes once."""

    @abstractmethod
    def keep_documents_apart(self) -> None:
        """Get ready for batches with a `sequence_id`, or refuse them. The first such batch calls this too."""

    def split_sequences(self, degree: int, sequence_length: int, rank: int = 0) -> None:
        """From now on, run on one rank's part of each row. Fake tensors need no process group for that."""
        require_degree(degree, self.attention_heads, sequence_length)
        self.split = SequenceSplit(degree, rank)

    def loss(self, outputs: Any, batch: Batch, *args: Any, **kwargs: Any) -> Tensor:
        return outputs["loss"]

    def eval_forward(self, batch: Batch, outputs: Any = None) -> Any:
        return self.forward(batch) if outputs is None else outputs

    def get_metrics(self, is_train: bool = False) -> dict[str, Metric]:
        kinds = () if is_train and not self.use_train_metrics else (LanguageCrossEntropy, LanguagePerplexity)
        return {kind.__name__: kind() for kind in kinds}

    def update_metric(self, batch: Batch, outputs: Any, metric: Metric) -> dict[str, Any]:
        metric.update(outputs["summed"], outputs["tokens"])
        return {}

    def flops_per_batch(self, batch: Batch) -> int:
        """Forward and backward, without recomputation, counted as llm-foundry counts so that MFU compares.

        This rank's share: Composer sums over all ranks.
        """
        samples, length = batch["input_ids"].shape
        return 6 * samples * length * (self.active_parameters + 2 * self.attention_width * length) // self.split.degree
