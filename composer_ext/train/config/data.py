"""The `tokenizer`, `train_loader` and `eval_loader` sections, with llm-foundry's keys. Nothing here imports torch."""

import re
from collections.abc import Iterator, Mapping
from decimal import Decimal
from os import fsencode
from os.path import expanduser
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, NonNegativeInt, PositiveInt, model_validator

from composer_ext.core.sizes import parse_size
from composer_ext.core.unsupported import FOUNDRY_ROUTE
from composer_ext.core.validation import Problem, Section, checked_by, validation_error

BUILTIN = "builtin"
BYTES = "bytes"
# Hints to StreamingDataset's own scheduler, which is not used here. Each gets a warning when the loader is built.
SCHEDULER_HINTS = ("predownload", "num_canonical_nodes", "partition_algo", "shuffle_algo", "sampling_granularity")


def _count(value: Any) -> Any:
    """Streaming's way to write a count: 100k, 1.5m, 2b."""
    if isinstance(value, str) and (match := re.fullmatch(r"([0-9]{1,9}(?:\.[0-9]{1,9})?) ?([kmb])", value.lower())):
        return int(Decimal(match[1]) * 1000 ** ("kmb".index(match[2]) + 1))
    return value


def _size(value: Any) -> Any:
    return parse_size(value) if isinstance(value, str) else value


def _name(value: Any) -> Any:
    """YAML reads a folder called 2024 as a number, and an empty variable as an empty string."""
    return str(value) if type(value) is int else None if value == "" else value


def _possible_path(value: str | None) -> str | None:
    """Refuses what no file could be called, for which pathlib would raise."""
    if value is None or "://" in value:
        return value
    if "\0" in value or len(fsencode(value)) > 4000 or any(len(fsencode(part)) > 255 for part in value.split("/")):
        raise ValueError("This is not a path: it is too long, or has a NUL.")
    if value.startswith("~") and expanduser(value) == value:  # noqa: PTH111  Path.expanduser would raise.
        raise ValueError(f"There is no home folder for `{value.split('/')[0]}`. Your own is ~/.")
    return value


Name = Annotated[str | None, BeforeValidator(_name), AfterValidator(_possible_path)]
Count = Annotated[int, Field(gt=0, le=10**15), BeforeValidator(_count)]
TokenId = Annotated[int, Field(ge=0, lt=2**32)]
# The system's calls take a wait as 32 bits of milliseconds.
Seconds = Annotated[float, Field(le=2e6)]


class TokenizerConfig(Section):
    name: Annotated[str, AfterValidator(_possible_path)] = BYTES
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
    """`builtin`, a .txt or .jsonl file, a folder of them, or a folder of MDS shards (with `remote`, their copy)."""
    remote: Name = None
    """Where MDS shards are downloaded from: a URL that mosaicml-streaming knows, or a folder."""
    split: Name = None
    """A subfolder of `local`, or a word in its files' names. Text without splits is divided into `train` and `val`."""
    download_retry: PositiveInt = 2
    """Attempts to download a shard."""
    download_timeout: Annotated[Seconds, Field(gt=0)] = 60
    """Seconds allowed for a shard's download."""
    validate_hash: str | None = None
    """A hash from the MDS index, such as xxh64, to check each download against."""
    keep_zip: bool = False
    """Keep a downloaded shard's compressed form too."""


class StreamConfig(SourceConfig):
    proportion: Annotated[float, Field(ge=0, allow_inf_nan=False)] | None = None
    """This stream's share of an epoch, relative to the others'."""
    repeat: Annotated[float, Field(ge=0, le=1e6)] | None = None
    """How many times an epoch each sample is used."""
    choose: NonNegativeInt | None = None
    """How many samples an epoch takes from this stream."""

    def conflicts(self) -> Iterator[Problem]:
        if not self.local and not self.remote:
            yield "local", "A stream needs `local` or `remote`."
        if sum(weight is not None for weight in (self.proportion, self.repeat, self.choose)) > 1:
            yield "", "Give at most one of `proportion`, `repeat` and `choose`."


class DatasetConfig(SourceConfig):
    streams: dict[str, StreamConfig] | None = None
    """Several sources by name, in place of `local` and `remote`."""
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
    cache_limit: Annotated[PositiveInt, checked_by(_size)] | None = None
    """Disk space for downloaded shards, such as 500GB. The oldest are deleted first."""
    batching_method: str = "random"
    """Only `random`: a batch mixes the streams."""
    predownload: Any = None
    """Not used, with a warning."""
    num_canonical_nodes: Any = None
    """Not used, with a warning."""
    partition_algo: Any = None
    """Not used, with a warning."""
    shuffle_algo: Any = None
    """Not used, with a warning."""
    sampling_granularity: Any = None
    """Not used, with a warning."""

    @property
    def sources(self) -> list[StreamConfig]:
        """The streams, with what they leave unset taken from the dataset."""
        shared = {key: getattr(self, key) for key in SourceConfig.model_fields}
        given = [stream.model_dump(exclude_unset=True, exclude_none=True) for stream in (self.streams or {}).values()]
        return [StreamConfig(**shared | stream) for stream in given or [{}]]

    def conflicts(self) -> Iterator[Problem]:
        streams = list((self.streams or {}).values())
        if streams and (self.local or self.remote):
            yield "streams", "Give either `streams`, or `local` and `remote`, but not both."
        if not (streams or self.local or self.remote):
            yield "local", f"Say where the data is: `{BUILTIN}`, a .txt or .jsonl file, or a folder."
        if len({stream.proportion is None for stream in streams}) > 1:
            yield "streams", "Give `proportion` for every stream or for none."
        elif streams and all(0 in (stream.proportion, stream.repeat, stream.choose) for stream in streams):
            yield "streams", "Every stream has a weight of 0."
        if self.epoch_size and any(stream.repeat is not None or stream.choose is not None for stream in streams):
            yield "epoch_size", "`repeat` and `choose` set the epoch's size already. Use `proportion` with this."
        if self.eos_token_id is not None and self.bos_token_id is not None:
            yield "bos_token_id", "Sequences are told apart by `eos_token_id` or by `bos_token_id`, not both."
        if self.batching_method != "random":
            yield "batching_method", f"Only `random` is built in. {FOUNDRY_ROUTE}"
        if self.cache_limit and not (self.remote or any(stream.remote for stream in streams)):
            yield "cache_limit", "This limits downloaded shards, and there is no `remote`."


class LoaderConfig(Section):
    name: Literal["text"] = "text"
    """llm-foundry's pretraining loader."""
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

    @model_validator(mode="before")
    @classmethod
    def _pretraining_only(cls, given: Any) -> Any:
        """One message for another kind of loader, in place of one for each of its keys."""
        name = given.get("name") if isinstance(given, Mapping) else None
        if name in ("finetuning", "contrastive_pairs", "text_denoising"):
            raise validation_error([("name", f"The {name} loader is left to llm-foundry. {FOUNDRY_ROUTE}")])
        return given
