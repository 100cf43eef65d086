"""The blocks of the parameters in a mixture of experts that no linear layer owns."""

from torch import Tensor, nn

from composer_ext.core.blocks import is_list
from composer_ext.core.experts import Mixture, find_mixtures
from composer_ext.optim.blocks import Blocks, Run


def mixture_blocks(model: nn.Module) -> dict[Tensor, Blocks]:
    """Stacked experts are cut as a list of linear layers would be."""
    found: dict[Tensor, Blocks] = {}
    for mixture in find_mixtures(model).values():
        for owner in mixture.router.modules():
            for weight in owner.parameters(recurse=False):
                if weight.ndim == 2 and len(weight) == mixture.count:
                    bare = not isinstance(owner, nn.Linear)
                    found[weight] = Blocks("router: by expert", (Run(mixture.count, 1),), was_unplaced=bare)
        stacks = [module for module in mixture.experts.values() if not is_list(module)]
        for name, parameter in (item for module in stacks for item in module.named_parameters(recurse=False)):
            if parameter.ndim == 3:
                axis = _output_axis(mixture, stacks)
                runs = (Run(mixture.count * parameter.shape[axis], 1),)
                found[parameter] = Blocks("experts: by row", runs, axis, stacked=True, was_unplaced=True)
            elif "bias" in name:
                found[parameter] = Blocks("bias: by element", decays=False)
    return found


def _output_axis(mixture: Mixture, stacks: list[nn.Module]) -> int:
    """1 where an expert's matrix is stored as a linear layer's weight is, and 2 where it is transposed."""
    if isinstance(transposed := getattr(stacks[0], "is_transposed", None), bool):  # transformers 5 says which.
        return 2 if transposed else 1
    width = next(weight.shape[1] for weight in mixture.router.parameters() if weight.ndim == 2)
    shapes = [weight.shape for module in stacks for weight in module.parameters(recurse=False) if weight.ndim == 3]
    # The first matrix reads the tokens that the router reads, and the last writes tokens of that width.
    return 1 if shapes[0][2] == width == shapes[-1][1] else 2
