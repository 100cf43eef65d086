"""Our attention in a Hugging Face model, through transformers' two registries.

transformers' own `sdpa` can't be told which kernel to run. In transformers 4 it also copies queries, keys and values,
ignores a cap on the scores, and builds a dense mask for every batch, which rules out the fast kernels.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PretrainedConfig
from transformers.masking_utils import sdpa_mask

from composer_ext.compat.hf import queries_of_mask
from composer_ext.train.config.model import HFConfig
from composer_ext.train.models.attention import AttentionInputs, attend, kernel_for
from composer_ext.train.models.attention_choice import Choice, Kernel, Needs, prepare

# Their attention is no more than `Needs` can say, and a test holds each against transformers' eager one.
FAMILIES = (
    *("cohere", "gemma", "gemma2", "gemma3_text", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo", "olmo2", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3", "starcoder2"),
)


def has_our_attention(config: PretrainedConfig, settings: HFConfig) -> bool:
    """Remote code never has: it may reuse a family's name."""
    remote = settings.trust_remote_code and hasattr(config, "auto_map")
    return not remote and config.model_type in FAMILIES


def hf_needs(config: PretrainedConfig) -> Needs:
    # Families differ in which of these settings they have.
    heads = getattr(config, "num_attention_heads", 0)
    kinds = getattr(config, "layer_types", None) or ["sliding_attention"]
    return Needs(
        heads,
        getattr(config, "num_key_value_heads", None) or heads,
        heads and (getattr(config, "head_dim", None) or config.hidden_size // heads),
        window=bool(getattr(config, "sliding_window", None)) and "sliding_attention" in kinds,
        softcap=bool(getattr(config, "attn_logit_softcapping", None)),
        dropout=bool(getattr(config, "attention_dropout", 0)),
    )


def choose_kernels(asked: str, needs: Needs) -> tuple[Choice, Choice]:
    """The choice for layers that see every earlier token, and for those whose window is shorter than the batch."""
    full = prepare(asked, replace(needs, window=False))
    return full, prepare("auto" if asked == "cudnn" else asked, needs) if needs.window else full


def register(full: Kernel, windowed: Kernel) -> str:
    """The `attn_implementation` that runs these kernels."""
    name = f"composer_ext_{full}_{windowed}".replace("sdpa", "torch")  # transformers looks for `sdpa` in the name.
    AttentionInterface.register(name, _attention)
    AttentionMaskInterface.register(name, partial(_mask, full, windowed))
    return name


def model_inputs(model: nn.Module, batch: Mapping[str, Tensor], *, our_attention: bool) -> dict[str, Any]:
    """The keywords of the model's call for a batch, labels aside."""
    inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "position_ids") if key in batch}
    if our_attention and len(inputs) == 1:
        inputs["attention_mask"] = no_padding(batch["input_ids"])
    return inputs


def no_padding(input_ids: Tensor) -> Tensor:
    """An `attention_mask` of ones that `_mask` knows by its strides, without reading it.

    Given no mask, transformers looks for packed documents in the positions, and under a trace assumes some.
    """
    return torch.ones((), dtype=torch.bool, device=input_ids.device).expand(input_ids.shape)


def _mask(full: Kernel, windowed: Kernel, **arguments: Any) -> AttentionInputs:
    """Runs once a batch for each kind of layer. What it returns reaches `_attention` as the mask."""
    length, device = queries_of_mask(arguments)
    padding, size = arguments["attention_mask"], arguments.get("local_size")
    unpadded = padding is None or padding.stride() == (0, 0)
    # transformers forbids the skip when it has added anything to the causal or sliding mask.
    if not (arguments["allow_is_causal_skip"] and unpadded and length == arguments["kv_length"]):
        never_skipped: dict[str, Any] = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        return AttentionInputs(bias=sdpa_mask(**arguments | never_skipped))
    dtype = torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else arguments["dtype"]
    if size is None or length <= size:
        return AttentionInputs(kernel_for(full, device, dtype, length))
    if kernel_for(windowed, device, dtype, length) == "FA2":
        return AttentionInputs("FA2", window=size - 1)
    return AttentionInputs(bias=torch.ones(length, length, dtype=torch.bool, device=device).tril().triu(1 - size))


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: AttentionInputs | Tensor | None,
    *,
    scaling: float,
    dropout: float = 0.0,
    softcap: float | None = None,
    **unused: Any,
) -> tuple[Tensor, None]:
    """transformers passes [batch, heads, length, width], and takes back [batch, length, heads, width]."""
    # A caller's own four-dimensional mask comes as it is.
    layout = attention_mask if isinstance(attention_mask, AttentionInputs) else AttentionInputs(bias=attention_mask)
    query, key, value = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return attend(query, key, value, layout, dropout=dropout, scale=scaling, cap=softcap), None
