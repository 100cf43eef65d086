"""peft's names for an adapter's tensors, in the model and in its file. It has public ways only for a whole model."""

from collections.abc import Collection

from composer_ext.compat.hf_peft import ADAPTER, FILE_PREFIX


def factor_names(layer: str, names: Collection[str]) -> list[str]:
    """An adapted layer's A and B, among the model's `names`."""
    of_embedding = [f"{layer}.lora_embedding_{factor}.{ADAPTER}" for factor in "AB"]
    return of_embedding if of_embedding[0] in names else [f"{layer}.lora_{factor}.{ADAPTER}.weight" for factor in "AB"]


def is_replaced(name: str) -> bool:
    """Whether this is the frozen original of a tensor in `modules_to_save`."""
    return ".original_module." in name


def file_key(name: str) -> str:
    return FILE_PREFIX + name.replace(f".modules_to_save.{ADAPTER}", "").replace(f".{ADAPTER}", "")
