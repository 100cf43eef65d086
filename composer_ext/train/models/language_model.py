"""What our language models share: Composer's side of them."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Any

from composer import metrics
from composer.models import ComposerModel
from torch import Tensor
from torchmetrics import Metric

from composer_ext.train.models.loss_kernel import IGNORED

Batch = Mapping[str, Tensor]
FUSED_LOSS = "in chunks, fused with the output layer"


def loss_outputs(summed: Tensor, targets: Tensor) -> dict[str, Tensor]:
    """The mean over targets, which Composer weighs by each microbatch's tokens. With no target it is 0, not NaN."""
    tokens = (targets != IGNORED).sum()
    return {"loss": summed / tokens.clamp(min=1), "summed": summed.detach(), "tokens": tokens}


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
    """`forward` gives `loss_outputs`, or `{"logits": ...}` for a batch without labels."""

    vocab_size: int
    use_train_metrics: bool
    # For flops_per_batch: weights that multiply every token, and the widths of all attention layers, summed.
    active_parameters: int
    attention_width: int

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Rows for the table at fit start."""

    @abstractmethod
    def initial_tensors(self, seed: int) -> Iterator[tuple[str, Tensor]]:
        """The name and first value of every parameter and buffer, one at a time. A tied weight comes once."""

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
        """Forward and backward, without recomputation, counted as llm-foundry counts so that MFU compares."""
        samples, length = batch["input_ids"].shape
        return 6 * samples * length * (self.active_parameters + 2 * self.attention_width * length)
