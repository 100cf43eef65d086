"""Choose a Hugging Face model's attention and loss, by comparing each candidate with the model's own code.

The oracle is the next-token cross-entropy of the logits that its eager code gives, plus whatever its own loss adds.
All of it runs on a miniature, so it costs the same for any model, needs no weights, and gives every rank one answer.
"""

import re
import warnings
from contextlib import suppress
from copy import deepcopy
from itertools import product
from math import isclose
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional
from transformers import PretrainedConfig

from composer_ext.errors import ComposerExtError, ComposerExtWarning, first_line, warn
from composer_ext.parallel.sequence_split import SequenceSplit
from composer_ext.train.config.model import HFConfig
from composer_ext.train.models.hf_attention import HFAttention
from composer_ext.train.models.hf_balance import balance_loss
from composer_ext.train.models.hf_config import construct_model
from composer_ext.train.models.hf_loss import LossPlan, add_loss, batch_outputs, linear_head
from composer_ext.train.models.hf_miniature import SIZES, VOCABULARY, miniature, small_config
from composer_ext.train.models.loss_kernel import LogitShape

_LENGTH, _SHARED = 12, 6
# fp32's rounding moves a loss of about 5 by 1e-6.
_TOLERANCE = 2e-5


class Path(NamedTuple):
    attention: HFAttention
    plan: LossPlan
    not_fused: str = ""
    """Why the plan is not the fused loss."""


def choose_path(settings: HFConfig, config: PretrainedConfig) -> Path:
    """The fastest attention and loss that agree with the oracle. If none does, the run stops."""
    attention = HFAttention(settings, config)
    with torch.no_grad(), torch.random.fork_rng(devices=[]), warnings.catch_warnings(action="ignore"):
        # The libraries' warnings would be about the miniature.
        warnings.simplefilter("always", ComposerExtWarning)
        oracle = _find_oracle(settings, config)
        path = None if isinstance(oracle, str) else _choose(oracle, settings, config, attention)
    if path is None:
        warn(
            f"The loss and attention of this {config.model_type} model can't be compared with its eager code, because "
            f"no miniature of it runs on a CPU ({oracle}). The run trains on the next-token loss of all its logits, "
            "and on no other term but a router's.",
            id="loss-not-compared",
        )
        weights = _numbers(config, r"aux_loss_coef|moe_loss_weight")
        text, plan = config.get_text_config(), LossPlan()
        if weights and getattr(text, "output_router_logits", False):
            plan = LossPlan(auxiliary_weight=weights[0], top_k=getattr(text, "num_experts_per_tok", 0))
        return Path(attention, plan, "it could not be compared")
    if path.attention is not attention:
        cause = f"Only eager attention gives this {config.model_type} model's logits, as when its scores are capped."
        fix = "Set model.attn_implementation=eager."
        if settings.attn_implementation:
            problem = f"model.attn_implementation: {settings.attn_implementation} would train another model."
            raise ComposerExtError(problem, cause, fix, id="attention-differs")
        warn(f"{cause} So that runs, though it holds every score. {fix}", id="attention-differs")
    return path


def _find_oracle(settings: HFConfig, config: PretrainedConfig) -> "_Oracle | str":
    """On the first miniature that runs, or else why the smallest does not."""
    errors = []
    for heads, shallow in SIZES:
        try:
            return _Oracle(settings, small_config(config, heads, shallow))
        except Exception as error:  # Models refuse sizes in ways of their own.
            errors.append(error.cause if isinstance(error, ComposerExtError) else first_line(error))
    return errors[0]


class _Oracle:
    def __init__(self, settings: HFConfig, config: PretrainedConfig) -> None:
        self._settings, self._config = settings, config
        self.model = self.build("eager")
        vocabulary = min(VOCABULARY, len(self.model.get_input_embeddings().weight))
        self.ids = torch.randint(3, vocabulary, (2, _LENGTH), generator=torch.Generator().manual_seed(0))
        self.ids[1, :_SHARED] = self.ids[0, :_SHARED]
        outputs = self.model(input_ids=self.ids)
        self.logits = outputs.logits
        self.auxiliary: Any = getattr(outputs, "aux_loss", None)
        self._router_logits: Any = getattr(outputs, "router_logits", ())
        if not self.logits.isfinite().any(-1).all():
            raise ArithmeticError("Random weights give it no finite logits.")
        self.next_token_loss = _cross_entropy(self.logits[:, :-1], self.ids[:, 1:])

    def build(self, attention: str | None) -> Any:
        return miniature(lambda: construct_model(self._settings, deepcopy(self._config), attention))

    def top_k(self) -> int:
        """The number of experts a token with which `balance_loss` is the model's auxiliary loss, or else 0."""
        with suppress(RuntimeError, IndexError, TypeError, AttributeError):  # Its routers' logits have another form.
            for top_k in range(1, self._router_logits[0].shape[-1] + 1):
                ours = balance_loss(self._router_logits, top_k, torch.ones_like(self.ids), SequenceSplit())
                if _same(float(ours), float(self.auxiliary)):
                    return top_k
        return 0

    def own_loss(self, labels: Tensor) -> float:
        try:
            return float(self.model(input_ids=self.ids, labels=labels).loss)
        except (TypeError, ValueError, NotImplementedError):  # It has no loss of its own.
            return self.next_token_loss


def _choose(oracle: _Oracle, settings: HFConfig, config: PretrainedConfig, attention: HFAttention) -> Path:
    name = type(oracle.model).__name__
    if not _close(oracle.logits[0, :_SHARED], oracle.logits[1, :_SHARED]):
        raise ComposerExtError(
            f"{name} is not causal with these settings.",
            "Its logits depend on later tokens, so it would learn to read the answer.",
            "For an encoder such as BERT, set model.config_overrides.is_decoder=true. Otherwise choose another model.",
            id="model-not-causal",
        )
    plan, expected = _plain_plan(oracle, config)
    shape = None if plan.own else _logit_shape(oracle, config)
    model, implementation = oracle.model, attention.implementation
    # transformers' other kernels need a GPU.
    if implementation in (None, "sdpa") or str(implementation).startswith("composer_ext"):
        faster = oracle.build(implementation)
        with suppress(ValueError):  # transformers 5 raises it for what a kernel can't do.
            model = faster if _close(faster(input_ids=oracle.ids).logits, oracle.logits) else model
        if model is not faster:
            eager = settings.model_copy(update={"attn_implementation": "eager", "use_flash_attention_2": False})
            attention = HFAttention(eager, config)

    def loss_by(plan: LossPlan) -> float:
        add_loss(model, plan)
        batch = {"input_ids": oracle.ids, "labels": oracle.ids}
        return float(batch_outputs(model, plan, attention, batch, SequenceSplit())["loss"])

    if not _same(actual := loss_by(plan), expected):
        raise _disagreement(name, f"Ours is {actual:.6f}, and that of its logits {expected:.6f}.")
    if plan.own:
        return Path(attention, plan, f"{name}'s own has a further term")
    if shape is None:
        return Path(attention, plan, f"{name}'s logits are more than a linear layer's, scaled and capped")
    if not _same(actual := loss_by(plan._replace(shape=shape)), expected):
        warn(
            f"On a miniature of {name}, the fused loss is {actual:.6f} and not {expected:.6f}. The run takes the loss "
            "of all logits at once, which needs more memory. Please report this.",
            id="fused-loss-differs",
        )
        return Path(attention, plan, "the fused loss differs from it")
    return Path(attention, plan._replace(shape=shape))


def _plain_plan(oracle: _Oracle, config: PretrainedConfig) -> tuple[LossPlan, float]:
    """How to get what the model's own loss adds to the cross-entropy, and the loss that must result."""
    own, ids = oracle.own_loss(oracle.ids), oracle.ids
    if isinstance(oracle.auxiliary, Tensor):
        for weight in sorted(_numbers(config, r"aux|loss"), reverse=True):
            if _same(own, oracle.next_token_loss + weight * float(oracle.auxiliary)):
                return LossPlan(auxiliary_weight=weight, top_k=oracle.top_k()), own
    # Some models, such as BART, expect labels that are shifted already.
    if _same(own, oracle.next_token_loss) or _same(own, _cross_entropy(oracle.logits, ids)):
        return LossPlan(), oracle.next_token_loss
    # A further term is one that stays the same when the labels change.
    labels = ids.flip(1)
    if _same(
        own - oracle.next_token_loss, oracle.own_loss(labels) - _cross_entropy(oracle.logits[:, :-1], labels[:, 1:])
    ):
        return LossPlan(own=True), own
    raise _disagreement(
        type(oracle.model).__name__, f"Its own is {own:.6f}, and that of its logits {oracle.next_token_loss:.6f}."
    )


def _logit_shape(oracle: _Oracle, config: PretrainedConfig) -> LogitShape | None:
    """The scale and cap, from the real model's settings, that turn the output layer's result into the logits."""
    if (head := linear_head(oracle.model)) is None:
        return None
    results = []

    def spread(module: Any, inputs: Any, result: Tensor) -> Tensor:
        # From small to very large, so that any cap or clamp shows.
        results.append(result * torch.logspace(0, 4, _LENGTH)[:, None])
        return results[-1].clone()

    with head.register_forward_hook(spread):
        logits = oracle.model(input_ids=oracle.ids).logits
    if [result.shape for result in results] != [logits.shape]:
        return None
    numbers = [number for number in _numbers(config, r"logit|lm_head|output_mult") if number > 0]
    for scale, cap in product([1.0, *numbers, *(1 / number for number in numbers)], [None, *numbers]):
        if torch.allclose(LogitShape(scale, cap).apply(results[0]), logits, rtol=1e-5, atol=0):
            return LogitShape(scale, cap)
    return None


def _numbers(config: PretrainedConfig, pattern: str) -> list[float]:
    """The values of the numeric settings whose names have this pattern, in the config and those inside it."""
    found = []
    for key, value in vars(config).items():
        if isinstance(value, PretrainedConfig):
            found += _numbers(value, pattern)
        elif type(value) in (int, float) and re.search(pattern, key):
            found.append(float(value))
    return found


def _cross_entropy(logits: Tensor, labels: Tensor) -> float:
    return float(functional.cross_entropy(logits.float().transpose(1, 2), labels))


def _same(first: float, second: float) -> bool:
    return isclose(first, second, rel_tol=_TOLERANCE / 10, abs_tol=_TOLERANCE)


def _close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-3, atol=1e-3 * float(second.nan_to_num(0, 0, 0).abs().median()))


def _disagreement(name: str, figures: str) -> ComposerExtError:
    return ComposerExtError(
        f"The loss of {name} is not the next-token loss of its logits.",
        f"They were compared on a miniature of the model. {figures}",
        "Try another release of transformers, or another model. If neither helps, please report it.",
        id="loss-disagrees",
    )
