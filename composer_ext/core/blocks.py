"""Find a model's repeated blocks, and the parts of one."""

import re
from collections import defaultdict

from torch import nn

from composer_ext.errors import ComposerExtError, did_you_mean

_PART_PATTERNS = {"attn": r"attn|attention", "ffn": r"ffn|mlp|feed_?forward|moe(block)?\b"}


def find_blocks(model: nn.Module, class_name: str | None = None) -> dict[str, nn.Module]:
    """The outermost modules of that class or, with none named, of the repeated class with the most parameters."""
    if class_name is not None:
        chosen = {module for module in model.modules() if type(module).__name__ == class_name}
        if not chosen:
            raise ComposerExtError(
                f"`blocks: {class_name}` matches nothing.",
                "The model has no module of that class.",
                did_you_mean(class_name, (type(module).__name__ for module in model.modules())),
                id="blocks-unknown",
            )
    else:
        chosen = _repeated(model)
    blocks: dict[str, nn.Module] = {}
    inside: set[nn.Module] = set()
    for name, module in model.named_modules():
        if module in chosen and module not in inside:
            blocks[name] = module
            inside.update(module.modules())
    return blocks


def parts(block: nn.Module) -> dict[str, nn.Module]:
    """A block's children by name. Whatever they are called, `attn` and `ffn` name the usual two."""
    children = {name: child for name, child in block.named_children() if not is_list(child)}
    for alias, pattern in _PART_PATTERNS.items():
        for name, child in list(children.items()):
            if re.search(pattern, f"{name} {type(child).__name__}".lower()) and _has_matrix(child):
                children.setdefault(alias, child)
    return children


def _repeated(model: nn.Module) -> set[nn.Module]:
    groups: dict[type, set[nn.Module]] = defaultdict(set)
    for parent in model.modules():
        children = [child for child in parent.children() if _could_be_block(child)]
        for child in children:
            if is_list(parent):
                groups[type(child)].update(children)  # A list may mix kinds of block.
            elif sum(type(other) is type(child) for other in children) > 1:
                groups[type(child)].add(child)
    # Two models side by side, as a policy and its reference are, are not blocks.
    within_models = [group for group in groups.values() if not all(map(_has_embedding, group))]
    if not groups:
        raise ComposerExtError(
            f"Found no repeated block in {type(model).__name__}.",
            "Blocks are modules of one class, side by side or in an nn.ModuleList, with layers inside them.",
            "Name their class with `blocks: ClassName`.",
            id="blocks-not-found",
        )
    # Among equals the finer split wins: two towers of blocks hold the same parameters as the blocks do.
    return max(within_models or groups.values(), key=lambda group: (_size(group), len(group)))


def _size(group: set[nn.Module]) -> int:
    return sum(parameter.numel() for parameter in {p for module in group for p in module.parameters()})


def is_list(module: nn.Module) -> bool:
    return isinstance(module, nn.ModuleList | nn.ModuleDict)


def _could_be_block(module: nn.Module) -> bool:
    return not is_list(module) and any(_has_matrix(child) for child in module.children())


def _has_embedding(module: nn.Module) -> bool:
    return any(isinstance(inner, nn.Embedding) for inner in module.modules())


def _has_matrix(module: nn.Module) -> bool:
    return any(parameter.dim() >= 2 for parameter in module.parameters())
