"""A whole run: llm-foundry's top-level keys. Nothing here imports torch."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

from pydantic import Field, PositiveFloat

from composer_ext.core.inherit import inherit
from composer_ext.core.options import Names, Options
from composer_ext.core.unsupported import left_to_foundry
from composer_ext.core.validation import Problem, Section, any_case
from composer_ext.errors import ComposerExtError
from composer_ext.optim.options import OptimizerConfig
from composer_ext.parallel.cp_options import CPSettings
from composer_ext.parallel.fsdp_options import FSDPSettings
from composer_ext.train.config import checkpoint_names as names
from composer_ext.train.config.conflicts import idle_keys, run_conflicts
from composer_ext.train.config.data import LoaderConfig, TokenizerConfig
from composer_ext.train.config.fields import (
    CompileKeywords,
    Count,
    CountOrAll,
    Interval,
    Loaders,
    Location,
    Microbatch,
    Profiler,
    Scheduler,
    Template,
    Text,
    named,
    time_in,
)
from composer_ext.train.config.model import ModelConfig

Precision = Literal["amp_bf16", "amp_fp8", "amp_fp16", "fp32"]
LogLevel = Literal["debug", "info", "warning", "error", "critical"]
Named = dict[str, dict[str, Any]]
ICL = Annotated[Any, left_to_foundry("in-context-learning evaluation", [], {})]


class RunConfig(Section):
    variables: dict[str, Any] | None = None
    """Values for the rest of the file to refer to, as `${variables.name}`."""
    run_name: Text | None = None
    """Fills `{run_name}` in paths. When null, it is $RUN_NAME, or else made up."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 17
    """Seeds the weights, dropout and the order of the data."""
    max_seq_len: Count
    """Tokens in a sample, for a dataset that does not say."""
    model: ModelConfig
    """The model, chosen by `name`."""
    tokenizer: TokenizerConfig
    """`bytes`, or a Hugging Face tokenizer."""
    train_loader: LoaderConfig
    """The training data."""
    eval_loader: Loaders | None = None
    """The evaluation data, with `train_loader`'s keys, or a list of loaders that each have a `label`."""
    optimizer: OptimizerConfig
    """The optimizer, chosen by `name`."""
    scheduler: Scheduler
    """One of Composer's schedulers: `name` and its keywords."""
    algorithms: Annotated[Named, named("algorithms")] = Field(default_factory=dict)
    """`fp8_ckpt` and Composer's algorithms: a mapping from name to keywords, or a list of names and mappings."""
    callbacks: Annotated[Named, named("callbacks")] = Field(default_factory=dict)
    """`fp8_monitor`, `environment_check` and Composer's callbacks, written like `algorithms`."""
    loggers: Annotated[Named, named("loggers")] = Field(default_factory=dict)
    """Composer's loggers, written like `algorithms`."""

    max_duration: Annotated[str | int, time_in("ep", "ba", "sp", "tok")]
    """How long to train: 1000ba, 2ep, 512sp or 1e9tok. A bare number counts epochs."""
    global_train_batch_size: Count
    """Samples in one optimizer step, over all ranks."""
    device_train_microbatch_size: Microbatch = "auto"
    """Samples in one forward pass. `auto` halves it after running out of GPU memory."""
    accumulate_train_batch_on_tokens: bool = True
    """Weigh microbatches by their tokens that count in the loss, not by their samples."""
    train_subset_num_batches: CountOrAll = -1
    """End each epoch after so many batches; -1 for all."""
    spin_dataloaders: bool = True
    """On a resume, replay a loader that keeps no state up to where the run stopped."""
    precision: Annotated[Precision, any_case(*get_args(Precision))] = "amp_bf16"
    """What a GPU runs in, FP8 layers aside. A CPU runs in fp32. `amp_fp8` needs `fp8_ckpt`."""
    precision_config: dict[str, Any] | None = None
    """Keywords of Transformer Engine's delayed scaling, which this selects. Needs `fp8_ckpt`."""
    compile_config: CompileKeywords | None = None
    """Keywords of torch.compile. With `fp8_ckpt` they apply to each block, otherwise to the whole model."""
    fsdp_config: FSDPSettings | None = None
    """How the model is sharded; every rank holds a copy when null."""
    cp_config: CPSettings | None = None
    """Context parallelism: ranks split each sequence between them. When null they don't, and `plan` may propose it."""
    dist_timeout: PositiveFloat = 600.0
    """Seconds that a rank waits for the others."""
    expandable_segments: bool = True
    """Let the CUDA allocator grow its segments, against fragmentation."""
    max_split_size_mb: Count | None = None
    """The largest block that the CUDA allocator may split."""
    cuda_load_lazy: bool = False
    """Load CUDA kernels on first use."""

    eval_interval: Interval = "1ep"
    """Time between evaluations; 0 for none. There is one at the end too."""
    eval_first: bool = False
    """Evaluate before the first batch."""
    eval_subset_num_batches: CountOrAll = -1
    """Batches in one evaluation; -1 for all."""
    device_eval_batch_size: Count | None = None
    """Samples in one evaluation batch of a rank; the training microbatch when null."""

    save_folder: Template | None = None
    """Where checkpoints go, on disk or in an object store; none are saved when null."""
    save_interval: Interval = "1000ba"
    """Time between checkpoints. There is one at the end too."""
    save_filename: Template | None = None
    """A checkpoint's name; `ep{epoch}-ba{batch}-rank{rank}.pt` when null."""
    save_latest_filename: Template | None = None
    """The link to the newest checkpoint; `latest-rank{rank}.pt`, or `latest-sharded-rank{rank}`, when null."""
    save_num_checkpoints_to_keep: Annotated[int, Field(ge=-1)] = -1
    """How many checkpoints stay on disk; -1 for all."""
    save_overwrite: bool = False
    """Write over the checkpoints of an earlier run."""
    save_in_background: bool = False
    """Train on while a checkpoint is written, from a copy of the state in host memory."""
    save_weights_only: bool = False
    """Save only the weights, from which training can't resume."""
    save_ignore_keys: Names | None = None
    """Globs on the paths of entries to leave out of a checkpoint."""
    only_composer_checkpoint: bool = False
    """Save one checkpoint and stop, without training."""
    only_hf_checkpoint: bool | None = None
    """Export once with `callbacks.hf_checkpointer` and stop, without training."""
    autoresume: bool = False
    """Go on from the newest checkpoint in `save_folder`, if there is one. Needs `run_name`."""
    load_path: Location | None = None
    """A checkpoint to start from. Loading unpickles it, which can run code."""
    load_weights_only: bool = False
    """Take only the weights from `load_path`."""
    load_strict_model_weights: bool = True
    """Stop if the checkpoint's weights are not exactly the model's."""
    load_ignore_keys: Names | None = None
    """Globs on the paths of entries to leave out when loading."""

    progress_bar: bool = False
    """Show a progress bar and a short line now and then."""
    log_to_console: bool | None = None
    """Print every logged figure; on when null, unless `progress_bar` is."""
    console_log_interval: Annotated[str | int, time_in("ep", "ba")] = "1ba"
    """Time between the reports of `log_to_console`."""
    python_log_level: Annotated[LogLevel, any_case(*get_args(LogLevel))] | None = None
    """Level of Composer's Python logging."""
    log_config: bool = True
    """Send these settings to the loggers."""
    metadata: dict[str, Any] | None = None
    """Anything else to log with the settings."""
    flatten_metadata: bool = True
    """Log the keys of `metadata` at the top level."""
    profiler: Profiler = None
    """Composer's profiler: its keywords, `schedule` and `json_trace_handler`."""

    code_paths: Annotated[Any, left_to_foundry("importing files (a config never runs code here)", [])] = None
    """Left to llm-foundry: an error when set."""
    tp_config: Annotated[Any, left_to_foundry("tensor parallelism")] = None
    """Left to llm-foundry: an error when set."""
    icl_tasks: ICL = None
    """Left to llm-foundry: an error when set."""
    eval_gauntlet: ICL = None
    """Left to llm-foundry: an error when set."""
    icl_seq_len: int | None = None
    """Only for `icl_tasks`: a warning when set."""
    icl_subset_num_batches: int | None = None
    """Only for `icl_tasks`: a warning when set."""
    device_train_batch_size: Any = None
    """Follows from the world size: a warning when set."""
    device_train_grad_accum: Any = None
    """Follows from the world size: a warning when set."""
    n_gpus: Any = None
    """The launcher sets the world size: a warning when set."""

    @classmethod
    def key_paths(cls, given: Mapping[str, Any]) -> list[str]:
        variables = given["variables"] if isinstance(given.get("variables"), dict) else {}
        return [*cls.model_fields, *(f"variables.{name}" for name in variables), "algorithms.fp8_ckpt"]

    @property
    def fp8_ckpt(self) -> Options | None:
        """The algorithm's options, with the rest of the YAML standing in for what was not given under it."""
        return inherit(self.algorithms["fp8_ckpt"], vars(self)) if "fp8_ckpt" in self.algorithms else None

    @property
    def block_options(self) -> Options | None:
        """What is done to the blocks: `fp8_ckpt`, or without it the checkpointing that `fsdp_config` asks for."""
        fsdp = self.fsdp_config
        if (
            "fp8_ckpt" not in self.algorithms
            and fsdp
            and (fsdp.activation_checkpointing or fsdp.activation_cpu_offload)
        ):
            return inherit({"fp8": {"backend": "none"}, "check": False}, vars(self))
        return self.fp8_ckpt

    @property
    def context_parallel_degree(self) -> int:
        return self.cp_config.context_parallel_degree if self.cp_config else 1

    @property
    def eval_loaders(self) -> list[LoaderConfig]:
        loaders = self.eval_loader
        return loaders if isinstance(loaders, list) else [loaders] if loaders else []

    @property
    def named_eval_loaders(self) -> dict[str, LoaderConfig]:
        """By what Composer calls each in its metrics."""
        return {f"eval/{loader.label}" if loader.label else "eval": loader for loader in self.eval_loaders}

    @property
    def logs_to_console(self) -> bool:
        return not self.progress_bar if self.log_to_console is None else self.log_to_console

    @property
    def saves_locally(self) -> bool:
        """If neither this nor `saves_to_store` holds, the Trainer makes Composer's saver."""
        in_store = re.match(r"[a-zA-Z][a-zA-Z0-9+.-]*:|AZURE_BLOBS:", self.save_folder or "")
        return self.save_folder is not None and not in_store and self.save_num_checkpoints_to_keep != 0

    @property
    def saves_to_store(self) -> bool:
        """Databricks' stores, and folders that MLflow's ids name, are left to Composer's saver."""
        folder = self.save_folder or ""
        in_store = folder.startswith(("s3://", "gs://", "oci://", "azure://", "AZURE_BLOBS://"))
        return in_store and not {*names.MLFLOW_IDS} & {*names.placeholders(folder)}

    @property
    def full_name(self) -> str:
        return self.save_filename or "ep{epoch}-ba{batch}-rank{rank}.pt"

    @property
    def sharded_name(self) -> str:
        return str(Path(self.full_name).parent / (self.fsdp_config or FSDPSettings()).sharded_ckpt_prefix_dir)

    @property
    def saves_shards(self) -> bool:
        return self.fsdp_config is not None and self.fsdp_config.state_dict_type == "sharded"

    @property
    def latest_name(self) -> str:
        return self.save_latest_filename or (
            "latest-sharded-rank{rank}" if self.saves_shards else "latest-rank{rank}.pt"
        )

    def device_batch_size(self, data_ranks: int) -> int:
        """One rank's samples in an optimizer step."""
        size, left_over = divmod(self.global_train_batch_size, data_ranks)
        if left_over:
            raise ComposerExtError(
                f"global_train_batch_size: {self.global_train_batch_size} does not divide among {data_ranks} ranks.",
                "Every rank takes the same number of samples.",
                f"Set global_train_batch_size={(size + 1) * data_ranks}, or another multiple of {data_ranks}.",
                id="batch-size",
            )
        return size

    def microbatch_size(self, data_ranks: int) -> int:
        """Samples in one forward pass, at most: `auto` starts from the rank's whole batch."""
        whole, asked = self.device_batch_size(data_ranks), self.device_train_microbatch_size
        return whole if asked == "auto" else min(asked, whole)

    def ignored(self) -> Iterator[str]:
        return idle_keys(self)

    def conflicts(self) -> Iterator[Problem]:
        return run_conflicts(self)
