"""A config and a layout of ranks become the context that the algorithm and the planner take."""

from composer_ext.parallel.layout import RankLayout
from composer_ext.parallel.run_context import RunContext
from composer_ext.train.config.run import RunConfig


def run_context(config: RunConfig, ranks: RankLayout) -> RunContext:
    dataset = config.train_loader.dataset
    return RunContext(
        ranks,
        config.precision,
        config.device_batch_size(ranks.data_parallel_size),
        config.microbatch_size(ranks.data_parallel_size),
        dataset.max_seq_len or config.max_seq_len,
        marks_documents=dataset.eos_token_id is not None or dataset.bos_token_id is not None,
    )
