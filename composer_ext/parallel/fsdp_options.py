"""`fsdp_config`: Composer's FSDP keys, and what they mean on torch's FSDP2. Nothing here imports torch."""

from collections.abc import Iterator
from typing import Annotated, Any, Literal, get_args

from pydantic import BeforeValidator, PositiveInt

from composer_ext.core.validation import Problem, Section, any_case, one_of
from composer_ext.errors import ComposerExtError

Strategy = Literal["FULL_SHARD", "SHARD_GRAD_OP", "HYBRID_SHARD", "_HYBRID_SHARD_ZERO2", "NO_SHARD"]
Prefetch = Literal["BACKWARD_PRE", "BACKWARD_POST", "NONE"]
DtypeName = Literal["fp32", "bf16", "fp16"]

_DTYPE_SPELLINGS = {"float32": "fp32", "bfloat16": "bf16", "float16": "fp16", "half": "fp16"}
# FSDP1's tuning keys, which change no result: the value that FSDP2 behaves as, and what it does.
_FIXED_IN_FSDP2 = {
    "backward_prefetch": ("BACKWARD_PRE", "it always gathers the next unit before a unit's backward"),
    "backward_prefetch_limit": (1, "it gathers one unit ahead"),
    "forward_prefetch": (False, "it overlaps each gather with the unit before without being told the order"),
    "forward_prefetch_limit": (1, "it gathers one unit ahead"),
    "keep_low_precision_grads": (False, "the optimizer gets gradients in the weights' own dtype"),
    "limit_all_gathers": (True, "it always bounds the gathers in flight"),
    "load_monolith_rank0_only": (False, "every rank reads a full checkpoint; `state_dict_type: sharded` avoids that"),
    "use_orig_params": (True, "it always keeps the model's own parameters"),
}
# Keys with one value that can be honoured, and what to do in place of any other.
_UNSUPPORTED = {
    "auto_wrap": (True, "Choose the units with fp8_ckpt's `fsdp_units`."),
    "cpu_offload": (False, "Composer's FSDP refuses it too. `activation_cpu_offload` offloads activations."),
    "te_shard_fp8_weight": (False, "It is for FSDP1. fp8_ckpt's `fp8.all_gather` gathers weights in FP8."),
}


def _dtype_name(value: Any) -> str:
    name = str(value).strip().lower().removeprefix("torch.").removeprefix("amp_")
    return _DTYPE_SPELLINGS.get(name, name)


Dtype = Annotated[DtypeName, any_case(*get_args(DtypeName)), BeforeValidator(_dtype_name)]


class MixedPrecision(Section):
    param_dtype: Dtype | None = None
    """What weights are gathered in; fp32 when null."""
    reduce_dtype: Dtype | None = None
    """What gradients are reduced in; `param_dtype` when null."""
    buffer_dtype: Dtype | None = None
    """FSDP2 leaves buffers as they are, so anything but fp32 gives a warning."""


def _mixed_precision(value: Any) -> Any:
    if isinstance(value, str):
        return one_of(value, ("DEFAULT", "PURE", "FULL"))
    return MixedPrecision.model_validate(value)


class FSDPSettings(Section):
    sharding_strategy: Annotated[Strategy, any_case(*get_args(Strategy))] = "FULL_SHARD"
    """What is sharded, and over which ranks."""
    data_parallel_shard_degree: Annotated[int, BeforeValidator(lambda value: -1 if value is None else value)] = -1
    """Ranks that share one replica of the model. -1 is all that remain, or one node's for a hybrid strategy."""
    data_parallel_replicate_degree: PositiveInt | None = None
    """Replicas of the model; as many as the world size allows when null."""
    mixed_precision: Annotated[
        Literal["DEFAULT", "PURE", "FULL"] | MixedPrecision, BeforeValidator(_mixed_precision)
    ] = "DEFAULT"
    """DEFAULT gathers weights in `precision`'s dtype, PURE also reduces gradients in it, FULL does both in fp32."""
    reduce_every_microbatch: bool = False
    """Reduce gradients after each microbatch, so that no rank holds them whole. Unless given, a `budget` chooses."""
    state_dict_type: Annotated[Literal["full", "sharded"], any_case("full", "sharded")] = "full"
    """Checkpoints are one file from rank 0, or a folder with a file from each rank."""
    sharded_ckpt_prefix_dir: str = "ep{epoch}-ba{batch}"
    """Name of a sharded checkpoint's folder."""
    activation_checkpointing: bool = False
    """Checkpoint blocks, unless fp8_ckpt's `checkpoint.targets` says otherwise."""
    activation_checkpointing_reentrant: bool = True
    """Stands in for fp8_ckpt's `checkpoint.reentrant`."""
    activation_cpu_offload: bool = False
    """Stands in for fp8_ckpt's `checkpoint.offload`."""
    te_checkpoint_wrapper: bool = False
    """Either value holds: Transformer Engine's layers always get its own checkpoint."""
    sync_module_states: bool = False
    """Either value holds: every rank always starts from the same weights."""
    verbose: bool = False
    """List the units."""
    backward_prefetch: Annotated[Prefetch, any_case(*get_args(Prefetch))] = "BACKWARD_PRE"
    """FSDP1 only: another value gives a warning."""
    backward_prefetch_limit: int = 1
    """FSDP1 only: another value gives a warning."""
    forward_prefetch: bool = False
    """FSDP1 only: another value gives a warning."""
    forward_prefetch_limit: int = 1
    """FSDP1 only: another value gives a warning."""
    keep_low_precision_grads: bool = False
    """FSDP1 only: another value gives a warning."""
    limit_all_gathers: bool = True
    """FSDP1 only: another value gives a warning."""
    load_monolith_rank0_only: bool = False
    """FSDP1 only: another value gives a warning."""
    use_orig_params: bool = True
    """FSDP1 only: another value gives a warning."""
    auto_wrap: bool = True
    """FSDP1 only: another value is an error."""
    cpu_offload: bool = False
    """FSDP1 only: another value is an error."""
    te_shard_fp8_weight: bool = False
    """FSDP1 only: another value is an error."""

    @property
    def reshards(self) -> bool:
        """Whether a unit's gathered weights are freed after its forward, to be gathered again for backward."""
        return self.sharding_strategy in ("FULL_SHARD", "HYBRID_SHARD")

    def applies(self, world_size: int) -> bool:
        """Whether the model goes through FSDP. One device needs it only to read and write sharded checkpoints."""
        return world_size > 1 or self.state_dict_type == "sharded"

    def degrees(self, world_size: int, ranks_per_node: int) -> tuple[int, int]:
        """How many replicas of the model there are, and how many ranks share each."""
        replicas, shards = self.data_parallel_replicate_degree, self.data_parallel_shard_degree
        if world_size == 1:
            return 1, 1
        if self.sharding_strategy == "NO_SHARD":
            shards = 1
        elif shards == -1 and replicas is None:
            shards = min(ranks_per_node, world_size) if "HYBRID" in self.sharding_strategy else world_size
        elif shards == -1 and replicas:
            shards = max(world_size // replicas, 1)
        replicas = replicas or max(world_size // shards, 1)
        if replicas * shards != world_size:
            raise ComposerExtError(
                f"fsdp_config does not fit {world_size} ranks.",
                f"It asks for {replicas} × {shards}: replicas of the model × ranks that share each replica.",
                "Make data_parallel_replicate_degree × data_parallel_shard_degree the world size, or remove them.",
                id="fsdp-degrees",
            )
        return replicas, shards

    def dtypes(self, precision: str, microbatches: int) -> tuple[DtypeName, DtypeName]:
        """What weights are gathered in and gradients are reduced in, with so many microbatches a step."""
        low: DtypeName = "fp32" if precision == "fp32" else "fp16" if precision == "amp_fp16" else "bf16"
        if isinstance(self.mixed_precision, MixedPrecision):
            gather = self.mixed_precision.param_dtype or "fp32"
            reduce = self.mixed_precision.reduce_dtype or gather
        else:
            gather = "fp32" if self.mixed_precision == "FULL" else low
            reduce = low if self.mixed_precision == "PURE" else "fp32"
        # Gradients that wait for the last microbatch are summed in the dtype of the reduction. A 16-bit sum would
        # lose the later terms, and one fp32 reduction sends no more than the two or more that it replaces.
        return gather, "fp32" if microbatches > 1 and not self.reduce_every_microbatch else reduce

    def ignored(self) -> Iterator[str]:
        """A warning for each key that was given and can't take effect."""
        for key, (value, behaviour) in _FIXED_IN_FSDP2.items():
            if getattr(self, key) != value:
                yield f"fsdp_config.{key}: {getattr(self, key)} has no effect on FSDP2: {behaviour}."
        if getattr(self.mixed_precision, "buffer_dtype", None) not in (None, "fp32"):
            yield "fsdp_config.mixed_precision.buffer_dtype has no effect on FSDP2: it leaves buffers as they are."

    def conflicts(self) -> Iterator[Problem]:
        for key, (value, advice) in _UNSUPPORTED.items():
            if getattr(self, key) != value:
                yield key, f"Only `{str(value).lower()}` is supported. {advice}"
        if (prefix := self.sharded_ckpt_prefix_dir).strip(".") == "" or prefix.startswith(("/", "..")):
            yield "sharded_ckpt_prefix_dir", f"Expected the name of a folder under save_folder, got `{prefix}`."
        shards = self.data_parallel_shard_degree
        if shards < 1 and shards != -1:
            yield "data_parallel_shard_degree", f"Expected a positive number or -1, got {shards}."
        elif shards > 1 and self.sharding_strategy == "NO_SHARD":
            yield "data_parallel_shard_degree", "NO_SHARD shards nothing. Remove this key, or use HYBRID_SHARD."
