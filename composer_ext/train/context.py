"""What a config and a layout of ranks mean for the model, the algorithm and the planner."""

from typing import TYPE_CHECKING

from composer_ext.parallel.layout import RankLayout
from composer_ext.parallel.run_context import RunContext
from composer_ext.train.config.model import HFConfig
from composer_ext.train.config.run import RunConfig

if TYPE_CHECKING:
    from composer_ext.train.models.language_model import LanguageModel


def run_context(config: RunConfig, ranks: RankLayout) -> RunContext:
    return RunContext(
        ranks,
        config.precision,
        config.device_batch_size(ranks.data_parallel_size),
        config.microbatch_size(ranks.data_parallel_size),
        _sequence_length(config),
        marks_documents=config.train_loader.dataset.marks_documents,
    )


def prepare_model(model: "LanguageModel", config: RunConfig, context_parallel_rank: int = 0) -> None:
    """Make the model ready for this run's batches, or refuse what it can't serve. It needs no process group."""
    if brings_documents(config):
        model.keep_documents_apart()
    model.split_sequences(config.context_parallel_degree, _sequence_length(config), context_parallel_rank)


def brings_documents(config: RunConfig) -> bool:
    """Whether a loader makes the model keep documents apart. With text, MPT goes by `attn_uses_sequence_id` alone."""
    datasets = [loader.dataset for loader in (config.train_loader, *config.eval_loaders)]
    return any(it.marks_documents if isinstance(config.model, HFConfig) else it.packs for it in datasets)


def _sequence_length(config: RunConfig) -> int:
    return config.train_loader.dataset.max_seq_len or config.max_seq_len
