"""How many of a Hugging Face model's weights multiply each token, for its count of FLOPs."""

from typing import Any

from torch import nn
from transformers import PreTrainedModel

from composer_ext.compat.hf_peft import replaced_modules
from composer_ext.core.experts import find_mixtures


def active_and_frozen(model: Any) -> tuple[int, int]:
    """That number, and how many of them need no gradient. A token meets only its own experts."""
    embedding = model.get_input_embeddings()
    # Such as a vision tower, which text never reaches.
    towers = [it for it in model.modules() if isinstance(it, PreTrainedModel) and embedding not in it.modules()]
    unused = set(nn.ModuleList([embedding, *towers, *replaced_modules(model)]).modules())
    # A tied embedding comes back in as the output layer's weight.
    used = {weight for module in model.modules() if module not in unused for weight in module.parameters(recurse=False)}
    share = {
        weight: mixture.top_k / mixture.count
        for mixture in find_mixtures(model).values()
        if mixture.top_k
        for weight in mixture.parameters()
    }
    active = {weight: weight.numel() * share.get(weight, 1) for weight in used}
    return round(sum(active.values())), round(sum(size for weight, size in active.items() if not weight.requires_grad))
