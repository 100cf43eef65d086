"""Our attention in a Hugging Face model, through transformers' two registries.

transformers' own `sdpa` can't be told which kernel to run. In transformers 4 it also copies queries, keys and values,
ignores a cap on the scores, and builds a dense mask for every batch, which rules out the fast kernels.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface, PretrainedConfig
from transformers.masking_utils import sdpa_mask

from composer_ext.compat.hf import attention_in_use, queries_of_mask, whole_model_setting
from composer_ext.core.autocast import compute_dtype
from composer_ext.errors import ComposerExtError
from composer_ext.parallel.sequence_split import SequenceSplit
from composer_ext.train.config.model import HFConfig
from composer_ext.train.models.attention import AttentionInputs, attend, same_document, visible_keys, without_mask
from composer_ext.train.models.attention_choice import Choice, Needs, prepare
from composer_ext.train.models.hf_documents import Way, find_way, positions_in_documents
from composer_ext.train.models.hf_rotary import WholeRowRotary
from composer_ext.train.models.language_model import real_tokens

# Their attention is no more than `Needs` can say, and a test holds each against transformers' eager one.
FAMILIES = (
    *("cohere", "gemma", "gemma2", "gemma3", "gemma3_text", "gpt_neox", "granite", "llama", "mistral", "mixtral"),
    *("olmo", "olmo2", "phi", "phi3", "qwen2", "qwen3", "qwen3_moe", "smollm3", "starcoder2"),
)
_OFFERED = f"Our attention replaces a model's own only in transformers' code for: {', '.join(FAMILIES)}."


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
        whole_model_setting(config, "num_key_value_heads") or heads,
        heads and (whole_model_setting(config, "head_dim") or config.hidden_size // heads),
        window=bool(getattr(config, "sliding_window", None)) and "sliding_attention" in kinds,
        softcap=bool(getattr(config, "attn_logit_softcapping", None)),
        dropout=bool(getattr(config, "attention_dropout", 0)),
    )


class HFAttention:
    """Which attention a model has, and how a batch's documents and its split among ranks reach it."""

    def __init__(self, settings: HFConfig, config: PretrainedConfig) -> None:
        self.needs: Needs = hf_needs(config.get_text_config())
        self._family = config.model_type
        self._way: Way | None = None
        self._rotary: WholeRowRotary | None = None
        self._not_flash = ""
        asked = "flash_attention_2" if settings.use_flash_attention_2 else settings.attn_implementation
        orders = {None: "auto", "cudnn": "cudnn", "flash_attention_2": "flash"}
        if self.needs.softcap:
            orders["sdpa"] = "torch"  # transformers' `sdpa` can't cap the scores.
        self._offered = has_our_attention(config, settings)
        self._order = orders.get(asked) if self._offered else None
        self._choices: tuple[Choice, ...] = ()
        if self._order:
            self._choose_kernels()
            asked = _register(self._choices)
        elif asked == "cudnn":
            raise ComposerExtError(
                f"model.attn_implementation: cudnn is not offered for this {self._family} model.",
                _OFFERED,
                "Set model.attn_implementation=null.",
                id="attention-unsupported",
            )
        elif asked == "flash_attention_2":
            flash: Choice = prepare("flash", self.needs)
            if flash.kernel != "FA2":
                asked, self._not_flash = None, flash.reason
        self.implementation = asked
        """The `attn_implementation` to build the model with."""

    def _choose_kernels(self) -> None:
        """For layers that see every earlier token, and for those whose window is shorter than the batch."""
        assert self._order is not None
        full = prepare(self._order, replace(self.needs, window=False))
        windowed = prepare("auto" if self._order == "cudnn" else self._order, self.needs) if self.needs.window else full
        self._choices = full, windowed

    def describe(self, model: nn.Module) -> str:
        if not self._order:
            notes = "; ".join(filter(None, (self._not_flash, self._way and self._way.title)))
            own = f"transformers' {attention_in_use(model.config)}"
            return f"{own} ({notes})" if notes else own
        on_gpu = next(model.parameters()).is_cuda
        full = self._choices[0].describe(replace(self.needs, window=False), on_gpu)
        windowed = self._choices[1].describe(self.needs, on_gpu)
        return full if windowed == full else f"{full}; beyond a sliding window, {windowed}"

    def keep_documents_apart(self, construct: Callable[[], nn.Module]) -> None:
        """`construct` builds the model anew."""
        if self.needs.documents:
            return
        if not self._order:
            self._way = find_way(construct)
        self.needs = replace(self.needs, documents=True)
        if self._order:
            self._choose_kernels()

    def attach(self, model: nn.Module) -> None:
        """Only in our families is the rotary embedding known to run before the blocks, where no recompute meets it."""
        if self._offered and (rotary := WholeRowRotary(model)).depends_on_length:
            self._rotary = rotary

    def require_splittable(self) -> None:
        if self._order:
            return
        cause, fix = _OFFERED, "Set cp_config=null."
        if self._offered:
            cause, fix = f"This run has transformers' `{self.implementation}`.", "Set model.attn_implementation=null."
        raise ComposerExtError(
            f"This {self._family} model can't split its sequences among ranks.",
            f"Only our attention exchanges tokens between ranks. {cause}",
            fix,
            id="context-parallel-unsupported",
        )

    def call(
        self, model: Callable[..., Any], batch: Mapping[str, Tensor], split: SequenceSplit, **keywords: Any
    ) -> Any:
        """Run the model on this rank's tokens of the batch. Documents need `keep_documents_apart` first."""
        inputs = {key: batch[key] for key in ("input_ids", "attention_mask", "position_ids") if key in batch}
        documents = batch.get("sequence_id")
        if documents is not None and "position_ids" not in inputs:
            inputs["position_ids"] = positions_in_documents(documents)
        if self._rotary:
            self._rotary.last_position = (_positions(inputs) * real_tokens(batch)).max()
        try:
            return self._call(model, inputs, documents, split, keywords)
        finally:
            if self._rotary:
                self._rotary.last_position = None

    def _call(
        self,
        model: Callable[..., Any],
        inputs: dict[str, Tensor],
        documents: Tensor | None,
        split: SequenceSplit,
        keywords: dict[str, Any],
    ) -> Any:
        if not self._order:
            if documents is not None:
                assert self._way is not None
                inputs = self._way.inputs(inputs, documents)
            return model(**inputs, **keywords)
        if documents is None and split.degree == 1:
            if len(inputs) == 1:
                inputs["attention_mask"] = no_padding(inputs["input_ids"])
            return model(**inputs, **keywords)

        inputs |= {"input_ids": split.own(inputs["input_ids"]), "position_ids": split.own(_positions(inputs))}
        inputs.setdefault("attention_mask", no_padding(inputs["input_ids"]))
        _RUNNING.append(_Rows(self._choices, None if documents is None else split.padded(documents), split, masks=[]))
        try:
            outputs = model(**inputs, **keywords)
        finally:
            rows = _RUNNING.pop()
        if not rows.masks:
            raise _own_mask("It does not ask transformers' registry for its mask.")
        return outputs


def _positions(inputs: Mapping[str, Tensor]) -> Tensor:
    ids = inputs["input_ids"]
    return inputs.get("position_ids", torch.arange(ids.shape[1], device=ids.device)[None])


class _Rows(NamedTuple):
    """What transformers has no argument for. Only `_mask` reads it, before the blocks, so a recompute needs none."""

    choices: tuple[Choice, ...]
    documents: Tensor | None
    split: SequenceSplit
    masks: list[AttentionInputs]


_RUNNING: list[_Rows] = []


def _register(choices: tuple[Choice, ...]) -> str:
    """The `attn_implementation` that runs these kernels."""
    kernels = "_".join(f"{choice.kernel}_{choice.fused_on_gpu:d}" for choice in choices)
    name = f"composer_ext_{kernels}".replace("sdpa", "torch")  # transformers looks for `sdpa` in the name.
    AttentionInterface.register(name, _attention)
    AttentionMaskInterface.register(name, partial(_mask, choices))
    return name


def no_padding(input_ids: Tensor) -> Tensor:
    """An `attention_mask` of ones that `_mask` knows by its strides, without reading it.

    Given no mask, transformers looks for packed documents in the positions, and under a trace assumes some.
    """
    return torch.ones((), dtype=torch.bool, device=input_ids.device).expand(input_ids.shape)


def _mask(choices: tuple[Choice, ...], **arguments: Any) -> AttentionInputs:
    """Runs once a batch for each kind of layer. What it returns reaches `_attention` as the mask."""
    rows = _RUNNING[-1] if _RUNNING else _Rows(choices, None, SequenceSplit(), masks=[])
    length, device = queries_of_mask(arguments)
    padding, size = arguments["attention_mask"], arguments.get("local_size")
    unpadded = padding is None or padding.stride() == (0, 0)
    # transformers forbids the skip when it has added anything to the causal or sliding mask.
    if arguments["allow_is_causal_skip"] and unpadded and length == arguments["kv_length"]:
        length *= rows.split.degree
        window = -1 if size is None or length <= size else size - 1
        dtype = compute_dtype(torch.empty(0, dtype=arguments["dtype"], device=device))
        shape = torch.empty((), device=device).expand(arguments["batch_size"], length)
        layout = without_mask(rows.choices[window >= 0], shape, dtype, rows.documents, window)
        layout = layout or AttentionInputs(bias=visible_keys(length, device, rows.documents, window))
    elif rows.split.degree > 1:
        raise _own_mask("The batch has an `attention_mask`, or the model's attention is not causal.")
    else:
        never_skipped: dict[str, Any] = {"allow_is_causal_skip": False, "allow_is_bidirectional_skip": False}
        visible = sdpa_mask(**arguments | never_skipped)
        assert visible is not None
        layout = AttentionInputs(bias=visible if rows.documents is None else visible & same_document(rows.documents))
    rows.masks.append(layout)
    return layout.on_rank(rows.split)


def _own_mask(cause: str) -> ComposerExtError:
    return ComposerExtError(
        "Our attention can't split this model's sequences or keep its documents apart.",
        cause,
        "Set cp_config=null and model.attn_implementation=sdpa.",
        id="attention-unsupported",
    )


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
