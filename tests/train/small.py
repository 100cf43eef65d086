"""The quick start, made small enough to run many times."""

from composer_ext.train.config.load import load_config

SMALL = [
    *("model.d_model=32", "model.n_heads=2", "max_seq_len=16", "global_train_batch_size=4", "max_duration=4ba"),
    *(
        "device_train_microbatch_size=2",
        "eval_subset_num_batches=1",
        "scheduler.t_warmup=1ba",
        "algorithms.fp8_ckpt.fp8.backend=emulated",
    ),
    *("algorithms.fp8_ckpt.check=false", "algorithms.fp8_ckpt.fp8.fallback=null"),
]
NO_FP8 = "algorithms.fp8_ckpt=false"


def small(*overrides):
    return load_config("quickstart", [*SMALL, *overrides])


def logged(trainer, metric):
    """A metric's values, from a run with `loggers=[inmemory]`."""
    return [float(value) for _, value in trainer.logger.destinations[0].data[metric]]
