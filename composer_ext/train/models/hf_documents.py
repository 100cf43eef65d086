"""Packed documents in a Hugging Face model that keeps its own attention.

Some models find the documents in positions that restart, some take a dense mask, and in others tokens also meet in a
convolution or a recurrence. Nothing declares which. So each way is tried on a stand-in of the model, and one is taken
only if every document then gets the logits that it gets alone.
"""

from collections.abc import Callable
from copy import deepcopy
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from composer_ext.compat.attention import use_plain_experts
from composer_ext.compat.dispatch import TorchDispatchMode
from composer_ext.compat.hf import attention_in_use
from composer_ext.core.autocast import compute_dtype
from composer_ext.core.fusion.replica import leaving_no_trace
from composer_ext.errors import ComposerExtError, first_line
from composer_ext.train.models.attention import visible_keys
from composer_ext.train.models.hf_weights import without_weights

# Two rows, because some code handles packing only in a batch of one.
_DOCUMENTS = ((0, 0, 0, 0, 0, 1, 1, 1), (0, 0, 0, 1, 1, 1, 1, 1))
_TOLERANCE = 1e-4
# How many of a weight's input columns the stand-in multiplies.
_COLUMNS = 32
_PRODUCTS = (torch.ops.aten.mm.default, torch.ops.aten.addmm.default, torch.ops.aten.bmm.default)


def positions_in_documents(documents: Tensor) -> Tensor:
    """Each token's distance from the start of its document."""
    index = torch.arange(documents.shape[1], device=documents.device)
    starts = documents.diff(dim=1, prepend=documents[:, :1]) != 0
    return index - (index * starts).cummax(1).values


class Way(NamedTuple):
    title: str
    gives_mask: bool

    def inputs(self, inputs: dict[str, Tensor], documents: Tensor) -> dict[str, Tensor]:
        """`inputs` have positions that restart. A mask of padding would make transformers overlook that."""
        if "attention_mask" in inputs:
            raise _refusal("The batch has both a `sequence_id` and an `attention_mask`.", "Leave the mask out.")
        if not self.gives_mask:
            return inputs
        zero = torch.zeros((), device=documents.device)
        zero = zero.to(compute_dtype(zero))
        visible = visible_keys(documents.shape[1], documents.device, documents, window=-1)
        return inputs | {"attention_mask": zero.where(visible, torch.finfo(zero.dtype).min)}


WAYS = (
    Way("it finds documents by their positions, and builds a dense mask", gives_mask=False),
    Way("a dense mask keeps documents apart", gives_mask=True),
)


def find_way(construct: Callable[[], nn.Module]) -> Way:
    with leaving_no_trace(torch.device("cpu")), torch.no_grad(), torch.autocast("cpu", enabled=False):
        # A copy, since the model would share its config with the stand-in.
        model: Any = without_weights(deepcopy(construct)).eval()
        if (kernel := attention_in_use(model.config)) not in ("eager", "sdpa"):
            raise _refusal(
                f"transformers' `{kernel}` does so only for some models and batches, and it can't be tried on a CPU.",
                "Set model.use_flash_attention_2=false model.attn_implementation=null.",
            )
        use_plain_experts(model)
        config = model.config.get_text_config()
        # transformers uses a dense mask as it comes, and would drop the window.
        windowed = getattr(config, "sliding_window", None) or getattr(config, "attention_chunk_size", None)
        causes = []
        with _StandIn(model):
            for way in (way for way in WAYS if not (windowed and way.gives_mask)):
                try:
                    gap = _gap(model, way)
                except Exception as error:  # The model's own code, on inputs that it may not take.
                    causes.append(f"Given documents, it fails: {first_line(error)}")
                    continue
                if gap <= _TOLERANCE:
                    return way
                causes.append(
                    f"Packed with another, a document's logits change by {gap:.2%}. Its tokens meet outside attention, "
                    "as in a state-space layer, or the model does not take a mask and positions."
                )
    raise _refusal(causes[0], "Remove the datasets' eos_token_id and bos_token_id, and their packing_ratio.")


def _gap(model: Any, way: Way) -> float:
    """The largest relative difference between a document's logits in a packed batch and alone."""
    documents = torch.tensor(_DOCUMENTS)
    ids = torch.randint(model.config.get_text_config().vocab_size, documents.shape)
    inputs = way.inputs({"input_ids": ids, "position_ids": positions_in_documents(documents)}, documents)
    both = torch.stack((model(**inputs).logits, model(input_ids=ids).logits))
    gaps = []
    for row, last in enumerate(documents == 1):
        alone = model(input_ids=ids[row, last][None]).logits[0]
        gaps.append((both[:, row, last] - alone).norm(dim=(1, 2)) / alone.norm())
    packed, as_one_document = torch.stack(gaps).amax(0).tolist()
    if not as_one_document > 10 * _TOLERANCE:
        raise ValueError("The trial shows nothing, as earlier tokens do not change the stand-in's logits.")
    return packed


class _StandIn(TorchDispatchMode):
    """Runs a model of any size in a moment, with its own code. Unlike a miniature, it has every layer.

    Every matrix becomes an overlapping view of one random vector, and a product with one takes only a few columns.
    Neither changes which tokens depend on which.
    """

    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self._values = torch.randn(max(sum(weight.shape) for weight in model.parameters())) * _COLUMNS**-0.5
        for module in model.modules():
            for name, weight in module.named_parameters(recurse=False):
                if sum(size > 1 for size in weight.shape) > 1:
                    values = self._values.as_strided(weight.shape, [1] * weight.dim())
                else:
                    values = 0.7 + 0.3 * torch.rand(weight.shape)
                setattr(module, name, nn.Parameter(values, requires_grad=False))

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if operation in _PRODUCTS and args[-1].untyped_storage() is self._values.untyped_storage():
            *bias, x, weight = args
            step = max(x.shape[-1] // _COLUMNS, 1)
            args = *bias, x[..., ::step].contiguous(), weight[..., ::step, :].contiguous()
        return operation(*args, **(kwargs or {}))


def _refusal(cause: str, fix: str) -> ComposerExtError:
    return ComposerExtError("This model can't keep packed documents apart.", cause, fix, id="documents-not-apart")
