"""The `tokenizer`, `train_loader` and `eval_loader` sections, with llm-foundry's keys. Nothing here imports torch."""

from collections.abc import Iterator, Mapping
from math import ceil
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from composer_ext.core.unsupported import FOUNDRY_ROUTE, left_to_foundry
from composer_ext.core.validation import Problem, Section, any_case, validation_error
from composer_ext.errors import did_you_mean
from composer_ext.train.config.data_values import (
    Columns,
    Count,
    GivenName,
    Name,
    PackingRatio,
    Seconds,
    Size,
    TargetPrompts,
    TokenId,
)

BUILTIN = "builtin"
BYTES = "bytes"
FINETUNING = "finetuning"
TEXT_COLUMN = "text"
# What only mosaicml-streaming's own dataset uses. With our reader, each gets a warning when the loader is built.
STREAMING_KEYS = ("predownload", "num_canonical_nodes", "partition_algo", "shuffle_algo", "sampling_granularity")
_BATCHING_METHODS = ("random", "stratified", "per_stream", "device_per_stream")
_SHUFFLE_ALGORITHMS = ("py1e", "py1br", "py1s", "py2s", "naive")
_FINETUNING_KEYS = {"preprocessing_fn", "target_prompts", "target_responses", "packing_ratio"}
_FINETUNING_KEYS |= {"allow_pad_trimming", "pad_to_longest", "max_leftover_bins_to_keep"}
_TEXT_KEYS = {"column", "eos_token_id", "bos_token_id", "reader"}


class TokenizerConfig(Section):
    name: GivenName = BYTES
    """`bytes`, a Hugging Face name, or a folder with a saved tokenizer."""
    kwargs: Annotated[dict[str, Any], BeforeValidator(lambda value: value or {})] = Field(default_factory=dict)
    """Keywords for Hugging Face's `AutoTokenizer.from_pretrained`."""

    def conflicts(self) -> Iterator[Problem]:
        if self.name == "tiktoken":
            yield "name", f"tiktoken is left to llm-foundry. {FOUNDRY_ROUTE}"
        if self.name == BYTES:
            for key in self.kwargs.keys() - {"model_max_length"}:
                yield f"kwargs.{key}", "The bytes tokenizer has no options."


class SourceConfig(Section):
    """Where samples come from."""

    local: Name = None
    """`builtin`, a data file, a folder or glob of them, or a folder of MDS shards (with `remote`, their copy)."""
    remote: Name = None
    """Where MDS shards are downloaded from: a URL that mosaicml-streaming knows, or a folder."""
    hf_name: Name = None
    """A data set on the Hugging Face Hub, or anything else that `datasets.load_dataset` takes, in place of `local`."""
    hf_kwargs: dict[str, Any] | None = None
    """Keywords for `datasets.load_dataset`, such as `name` or `data_files`."""
    split: Name = None
    """A subfolder of `local`, or a word in its files' names. Data without splits is divided into `train` and `val`."""
    column: str = TEXT_COLUMN
    """For the text loader: the column that holds the text."""
    preprocessing_fn: Columns = None
    """For fine-tuning: your own names for the columns, as in `{prompt: question, response: answer}`."""
    download_retry: PositiveInt = 2
    """Attempts to download a shard."""
    download_timeout: Annotated[Seconds, Field(gt=0)] = 60
    """Seconds allowed for a shard's download."""
    validate_hash: str | None = None
    """A hash from the MDS index, such as xxh64, to check each download against."""
    keep_zip: bool = False
    """Keep a downloaded shard's compressed form too."""

    @property
    def changed(self) -> set[str]:
        """The keys that were given another value than their default."""
        return {key for key in self.model_fields_set if getattr(self, key) != type(self).model_fields[key].default}

    def conflicts(self) -> Iterator[Problem]:
        if self.hf_name and (self.local or self.remote):
            yield "hf_name", "Give either `hf_name`, or `local` and `remote`, but not both."
        if "://" in (self.hf_name or ""):
            yield "hf_name", "For files in a bucket, give their format, such as `json`, and hf_kwargs.data_files."
        for key in sorted((self.hf_kwargs or {}).keys() & {"path", "split", "streaming"}):
            yield f"hf_kwargs.{key}", "The loader sets this, from the dataset's `hf_name` and `split`."
        if (self.hf_kwargs or {}).get("trust_remote_code"):
            yield "hf_kwargs.trust_remote_code", "A config never runs code here."


class StreamConfig(SourceConfig):
    proportion: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """This stream's share of an epoch, relative to the others'."""
    repeat: Annotated[float, Field(ge=0, le=1e6)] | None = None
    """How many times an epoch each sample is used."""
    choose: NonNegativeInt | None = None
    """How many samples an epoch takes from this stream."""

    def conflicts(self) -> Iterator[Problem]:
        yield from super().conflicts()
        if not (self.local or self.remote or self.hf_name):
            yield "local", "A stream needs `local`, `remote` or `hf_name`."
        if sum(weight is not None for weight in (self.proportion, self.repeat, self.choose)) > 1:
            yield "", "Give at most one of `proportion`, `repeat` and `choose`."


class DatasetConfig(SourceConfig):
    streams: dict[str, StreamConfig] | None = None
    """Several sources by name, in place of `local`, `remote` and `hf_name`."""
    max_seq_len: Annotated[int, Field(ge=2)] | None = None
    """Tokens in a sample; the top-level `max_seq_len` when null."""
    shuffle: bool = False
    """Shuffle, differently each epoch."""
    shuffle_seed: Annotated[int, Field(ge=0, lt=2**32)] | None = None
    """The top-level `seed` when null."""
    shuffle_block_size: Count = 2**18
    """Shards are shuffled, and then samples over this distance."""
    epoch_size: Count | None = None
    """Samples in an epoch; as many as the data has when null."""
    sampling_method: Literal["balanced", "fixed"] = "balanced"
    """Where an epoch takes part of a stream: a new part each epoch, or always the same."""
    eos_token_id: TokenId | None = None
    """Add `sequence_id` to each batch, with a new sequence after this token."""
    bos_token_id: TokenId | None = None
    """Add `sequence_id` to each batch, with a new sequence at this token."""
    token_encoding_type: Literal["int8", "int16", "int32", "int64", "uint8", "uint16", "uint32", "uint64"] = "int64"
    """The type of the ids in an MDS `tokens` column that is stored as plain bytes."""
    cache_limit: Size | None = None
    """Disk space for downloaded shards, such as 500GB. The oldest are deleted first."""
    reader: Literal["builtin", "streaming"] = "builtin"
    """`streaming` trains from MDS shards through mosaicml-streaming's own dataset, which divides them among nodes."""
    batching_method: str = "random"
    """`random`: a batch mixes the streams. `reader: streaming` also has Streaming's other methods."""
    predownload: Any = None
    """For `reader: streaming`: the samples that each worker fetches ahead."""
    num_canonical_nodes: Any = None
    """For `reader: streaming`: the parts that an epoch is divided into; the number of nodes when null."""
    partition_algo: Any = None
    """For `reader: streaming`: `relaxed` or `orig`."""
    shuffle_algo: Any = None
    """For `reader: streaming`: one of Streaming's shuffles, such as `py1e`."""
    sampling_granularity: Any = None
    """For `reader: streaming`: the samples taken from a shard at a time, where an epoch has part of a stream."""

    target_responses: Annotated[Literal["last", "all"], any_case("last", "all")] = "last"
    """For fine-tuning: which answers of a conversation are learnt."""
    target_prompts: TargetPrompts = "none"
    """For fine-tuning: which prompts are learnt too: `none`, `all`, or `length>=N` for those of N tokens or more."""
    packing_ratio: PackingRatio = None
    """For fine-tuning: `auto` fills each sample with examples, and a number limits how many it has."""
    decoder_only_format: Annotated[bool, left_to_foundry("encoder-decoder models", True)] = True
    """Only true."""
    safe_load: bool | None = None
    """Makes no difference: a data set's own code is never run."""
    allow_pad_trimming: bool = False
    """Not used, with a warning: shapes are fixed."""
    pad_to_longest: bool = False
    """Not used, with a warning: shapes are fixed."""
    max_leftover_bins_to_keep: NonNegativeInt | None = None
    """Not used, with a warning: packing leaves nothing over."""

    @property
    def packs(self) -> bool:
        return self.packing_ratio not in (None, 1)

    @property
    def marks_documents(self) -> bool:
        """Whether batches have `sequence_id`."""
        return self.packs or self.eos_token_id is not None or self.bos_token_id is not None

    @property
    def shortest_learnt_prompt(self) -> int | None:
        if self.target_prompts == "none":
            return None
        return 0 if self.target_prompts == "all" else int(self.target_prompts.removeprefix("length>="))

    def examples_in_a_row(self, length: int) -> int:
        """At most."""
        return length if self.packing_ratio == "auto" else ceil(self.packing_ratio or 1)

    @property
    def sources(self) -> list[StreamConfig]:
        """The streams, with what they leave unset taken from the dataset."""
        shared = {key: getattr(self, key) for key in SourceConfig.model_fields}
        given = [stream.model_dump(exclude_unset=True, exclude_none=True) for stream in (self.streams or {}).values()]
        return [StreamConfig(**shared | stream) for stream in given or [{}]]

    def conflicts(self) -> Iterator[Problem]:
        streams = list((self.streams or {}).values())
        yield from super().conflicts()
        if streams and (self.local or self.remote or self.hf_name):
            yield "streams", "Give either `streams`, or `local`, `remote` and `hf_name`, but not both."
        if not (streams or self.local or self.remote or self.hf_name):
            yield "local", f"Say where the data is: `{BUILTIN}`, a file, a folder or a glob. Or give `hf_name`."
        if any(it.hf_kwargs for it in (self, *streams)) and not any(it.hf_name for it in (self, *streams)):
            yield "hf_kwargs", "This needs `hf_name`."
        if len({stream.proportion is None for stream in streams}) > 1:
            yield "streams", "Give `proportion` for every stream or for none."
        elif streams and all(0 in (stream.proportion, stream.repeat, stream.choose) for stream in streams):
            yield "streams", "Every stream has a weight of 0."
        if self.epoch_size and any(stream.repeat is not None or stream.choose is not None for stream in streams):
            yield "epoch_size", "`repeat` and `choose` set the epoch's size already. Use `proportion` with this."
        if self.eos_token_id is not None and self.bos_token_id is not None:
            yield "bos_token_id", "Sequences are told apart by `eos_token_id` or by `bos_token_id`, not both."
        if self.reader == "streaming":
            yield from self._streaming_conflicts()
        elif self.batching_method != "random":
            yield "batching_method", "Only `random` is built in. The others need `reader: streaming`."
        if self.cache_limit and not (self.remote or any(stream.remote for stream in streams)):
            yield "cache_limit", "This limits downloaded shards, and there is no `remote`."

    def _streaming_conflicts(self) -> Iterator[Problem]:
        """Streaming would meet most of these only in a worker, once training has begun."""
        choices: dict[str, tuple[str, ...]] = {"batching_method": _BATCHING_METHODS}
        choices["shuffle_algo"] = _SHUFFLE_ALGORITHMS
        choices["partition_algo"] = ("relaxed", "orig")
        for key in sorted({"batching_method", *STREAMING_KEYS} & self.changed):
            value = getattr(self, key)
            if key in choices and value not in choices[key]:
                yield key, f"`{value}` is not valid here. {did_you_mean(value, choices[key])}"
            elif key not in choices and not (type(value) is int and value > 0):
                yield key, f"Expected a whole number of 1 or more, got {value!r}."


class LoaderConfig(Section):
    name: Literal["text", "finetuning"] = "text"
    """`text` for pretraining, or `finetuning` for chats and prompts, with the loss on the answers."""
    label: str | None = None
    """The name of an eval loader's metrics."""
    dataset: DatasetConfig
    drop_last: bool | None = None
    """Leave out an epoch's last, smaller batch. When null: true for training, false for evaluation."""
    num_workers: Annotated[int, Field(ge=0, le=1024)] = 0
    """Processes that read ahead for each rank."""
    pin_memory: bool = True
    """On a GPU, put batches in pinned memory."""
    prefetch_factor: Annotated[int, Field(gt=0, le=2**16)] | None = 2
    """Batches that each worker reads ahead."""
    persistent_workers: bool = True
    """Keep the workers between epochs."""
    timeout: Annotated[Seconds, Field(ge=0)] = 0
    """Seconds to wait for a worker's batch; 0 waits for ever."""

    def conflicts(self) -> Iterator[Problem]:
        sections: dict[str, SourceConfig] = {"dataset": self.dataset}
        sections |= {f"dataset.streams.{name}": stream for name, stream in (self.dataset.streams or {}).items()}
        other, its_keys = ("text", _TEXT_KEYS) if self.name == FINETUNING else (FINETUNING, _FINETUNING_KEYS)
        for path, section in sections.items():
            for key in sorted(section.changed & its_keys):
                yield f"{path}.{key}", f"This is for the loader with `name: {other}`."

    @model_validator(mode="before")
    @classmethod
    def _known_kinds_only(cls, given: Any) -> Any:
        """One message for another kind of loader, in place of one for each of its keys."""
        name = given.get("name") if isinstance(given, Mapping) else None
        if name in ("contrastive_pairs", "text_denoising"):
            raise validation_error([("name", f"The {name} loader is left to llm-foundry. {FOUNDRY_ROUTE}")])
        return given
