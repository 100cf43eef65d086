"""The formats of `torch.save` and of torch's distributed checkpoints, read without running any code from them.

Both are pickles. torch's own readers either run what a pickle names, or with `weights_only` refuse a file that has
any class they don't know, as every Composer checkpoint does. Here nothing is imported or called: each name in a pickle
becomes an inert stand-in. A tensor's bytes are read only when it is asked for, and zipfile checks their CRC-32.
"""

import io
import math
import pickle
from collections import OrderedDict
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from typing import IO, Any, ClassVar
from zipfile import ZipFile

import torch
from torch import Tensor

Reader = Callable[[], Tensor]
SHARDED_INDEX = ".metadata"

_READ_BYTES = 2**22
_STORAGE_TYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "ShortStorage": torch.int16,
    "CharStorage": torch.int8,
    "ByteStorage": torch.uint8,
    "BoolStorage": torch.bool,
}


class _StandIn:
    """Takes the place of an object, or of a function's result, and keeps what the pickle gave it."""

    name: ClassVar[str]
    arguments: tuple[Any, ...]
    state: Any = None

    def __new__(cls, *arguments: Any, **_: Any) -> "_StandIn":
        self = super().__new__(cls)
        self.arguments = arguments
        return self

    def __setstate__(self, state: Any) -> None:
        self.state = state

    def _discard(self, *_: Any) -> None:
        """A pickle fills a subclass of dict or list through these methods, and may call a method that it looked up."""

    __setitem__ = append = extend = __call__ = _discard


class _InertUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        return type("StandIn", (_StandIn,), {"name": name})

    def persistent_load(self, reference: Any) -> Any:
        return reference


def saved_tensors(archive: ZipFile) -> dict[str, Reader]:
    """The tensors in the nested dicts that `torch.save` wrote, by dotted key. A bare tensor has the empty key."""
    [pickled] = (name for name in archive.namelist() if name.endswith("/data.pkl"))
    root = _InertUnpickler(io.BytesIO(archive.read(pickled))).load()
    folder = pickled.removesuffix(".pkl")
    return {key: partial(_read_tensor, archive, folder, *it.arguments[:4]) for key, it in _tensors_in(root, "")}


def _tensors_in(node: Any, prefix: str) -> Iterator[tuple[str, _StandIn]]:
    if isinstance(node, Mapping):
        for key, child in node.items():
            yield from _tensors_in(child, f"{prefix}{key}.")
    elif isinstance(node, _StandIn) and node.name == "_rebuild_tensor_v2":
        yield prefix.removesuffix("."), node


def _read_tensor(
    archive: ZipFile, folder: str, storage: Any, offset: int, shape: tuple[int, ...], strides: tuple[int, ...]
) -> Tensor:
    _, storage_type, key, _, _ = storage
    member = archive.getinfo(f"{folder}/{key}")
    data = torch.empty(member.file_size, dtype=torch.uint8)
    with archive.open(member) as stream:
        _fill(data, stream)
    return data.view(_STORAGE_TYPES[storage_type.name]).as_strided(shape, strides, offset)


def _fill(data: Tensor, stream: IO[bytes]) -> None:
    """In pieces, since one read of the whole would hold it twice."""
    target = data.numpy().data
    for start in range(0, len(target), _READ_BYTES):
        target[start : start + _READ_BYTES] = stream.read(_READ_BYTES)


def sharded_tensors(folder: Path) -> dict[str, Reader]:
    """The tensors of a distributed checkpoint, by dotted key. Each is put together from its ranks' chunks."""
    with (folder / SHARDED_INDEX).open("rb") as stream:
        index = _InertUnpickler(stream).load().state
    chunks: dict[str, list[tuple[tuple[int, ...], dict[str, Any]]]] = {}
    for chunk, place in index["storage_data"].items():
        if (corner := chunk.state.get("offset")) is not None:
            chunks.setdefault(chunk.state["fqn"], []).append((_size(corner), place.state))
    return {
        key: partial(_joined, folder, _size(entry.state["size"]), chunks.get(key, []))
        for key, entry in index["state_dict_metadata"].items()
        if entry.name == "TensorStorageMetadata"
    }


def _size(size: _StandIn) -> tuple[int, ...]:
    return tuple(size.arguments[0])


def _joined(folder: Path, shape: tuple[int, ...], chunks: list[tuple[tuple[int, ...], dict[str, Any]]]) -> Tensor:
    whole, filled = None, 0
    for corner, place in chunks:
        with (folder / Path(place["relative_path"]).name).open("rb") as stream:
            stream.seek(place["offset"])
            with ZipFile(io.BytesIO(stream.read(place["length"]))) as archive:
                part = saved_tensors(archive)[""]()
        if part.shape == shape:
            return part
        if whole is None:
            whole = part.new_empty(shape)
        whole[tuple(slice(start, start + length) for start, length in zip(corner, part.shape, strict=True))] = part
        filled += part.numel()
    if whole is None or filled != math.prod(shape):
        raise ValueError(f"Its chunks hold {filled:,} of its {math.prod(shape):,} values.")
    return whole
