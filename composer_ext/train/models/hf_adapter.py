"""Between a Hugging Face model's tensors and those in its files, by transformers' own rules.

The two differ. Files may have older names or lack the base model's prefix, hold a tied weight once, and hold each
expert of a mixture apart where the model stacks them. Neither direction needs the whole model in memory.
"""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from composer_ext.compat.checkpoint_files import Reader
from composer_ext.compat.hf_files import Stored, expected_leftovers, from_file_layout, to_file_layout


def first_names(tensors: Mapping[str, Tensor]) -> dict[str, str]:
    """For each name, the first name of the same tensor. A tied weight goes by that one, as in `named_parameters`."""
    first: dict[int, str] = {}
    return {name: first.setdefault(id(tensor), name) for name, tensor in tensors.items()}


class HFAdapter:
    def __init__(self, model: Any) -> None:
        """Only the model's structure is used, so it may be on `meta`."""
        self._model, self._prefix = model, f"{model.base_model_prefix}."
        state = model.state_dict(keep_vars=True)
        self._first_name = first_names(state)
        self._shapes = {name: state[name].detach().to("meta") for name in self._first_name.values()}

    def to_files(self, tensors: Mapping[str, Tensor]) -> dict[str, Tensor]:
        """What the files hold for these of the model's tensors. Those that share `file_keys` must come together."""
        untied = {name: tensor for name, tensor in tensors.items() if self._first_name[name] == name}
        return to_file_layout(self._model, untied)

    def from_files(self, readers: Mapping[str, Reader]) -> dict[str, Stored]:
        """From a reader for each key in the files to one for each of the model's tensors that they give."""
        return {name: copies[0] for name, copies in self.copies_in_files(readers).items()}

    def copies_in_files(self, readers: Mapping[str, Reader]) -> dict[str, list[Stored]]:
        """The same with every copy, since files may hold a tied weight under each of its names."""
        stored = {self._bare(name): it for name, it in from_file_layout(self._model, readers).items()}
        found: dict[str, list[Stored]] = {}
        for name, first_name in self._first_name.items():
            if self._bare(name) in stored:
                found.setdefault(first_name, []).append(stored[self._bare(name)])
        return found

    def file_keys(self) -> dict[str, list[str]]:
        """For each of the model's tensors, the keys that transformers saves it under."""
        readers = {key: tensor.detach for key, tensor in self.to_files(self._shapes).items()}
        return {name: stored.keys for name, stored in self.from_files(readers).items()}

    def lacking(self, readers: Mapping[str, Reader]) -> list[str]:
        """The keys that these files would need to give every parameter whole."""
        found, present, expected = self.from_files(readers), set(map(self._bare, readers)), self.file_keys()
        lacking = []
        for name, _ in self._model.named_parameters():
            keys = expected.get(name, [name])
            absent = [key for key in keys if self._bare(key) not in present]
            # With none of these keys, the files may have it in another layout. With only some, a part is missing.
            if name not in found or len(absent) < len(keys):
                lacking += absent
        return list(dict.fromkeys(lacking))

    def unused(self, readers: Mapping[str, Reader]) -> list[str]:
        """The keys of these files that the model has no place for."""
        used = {key for copies in self.copies_in_files(readers).values() for stored in copies for key in stored.keys}
        expected = expected_leftovers(self._model)
        return [key for key in readers if key not in used and not expected.search(key)]

    def _bare(self, name: str) -> str:
        return name.removeprefix(self._prefix)
