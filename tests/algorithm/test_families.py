"""Every causal-LM family of transformers is exact in both modes, or refused with a reason."""

import copy

import pytest
import torch

from composer_ext.core.transform import transform
from composer_ext.errors import ComposerExtError
from tests.algorithm.families import FAMILIES, tiny_model
from tests.tiny import algorithm, assert_identical, differs, tokens

# They run a block several times, each with a place of its own in the cache.
LOOPED = {"dory", "hrm_text"}
# On every release, these must build: a sweep that skipped everything would prove nothing.
BY_DEFAULT = {"opt", "falcon", "stablelm", "gemma3n_text"}
REQUIRED = BY_DEFAULT | {"llama", "gpt2", "gpt_neox", "bloom", "mixtral", "qwen3", "phi3", "mamba", "deepseek_v3"}


def step(model, **keywords):
    """The logits, the gradients and the buffers of one forward and backward."""
    torch.manual_seed(1)
    logits = model(input_ids=tokens(2, 7) + 3, **keywords).logits
    logits.float().logsumexp(-1).mean().backward()
    gradients = {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}
    buffers = {name: buffer.nan_to_num() for name, buffer in model.named_buffers()}
    return {"logits": logits.detach(), **gradients, **buffers}


def refusal(model, family, reentrant):
    """The id with which this family may be refused."""
    if family in LOOPED:
        return "kv-cache"
    shares_keys = any(getattr(module, "is_kv_shared_layer", False) for module in model.modules())
    return "tensor-escaped" if reentrant and shares_keys else None


@pytest.mark.parametrize(
    "family", [pytest.param(family, marks=[] if family in BY_DEFAULT else pytest.mark.slow) for family in FAMILIES]
)
def test_a_family_is_exact_in_both_modes(family):
    try:
        original = tiny_model(family)
        expected = step(copy.deepcopy(original))
        assert all(tensor.isfinite().all() for tensor in expected.values()), "it is not finite"
    except Exception as error:
        if family in REQUIRED:
            raise
        pytest.skip(f"transformers alone can't run a tiny {family}: {str(error)[:80]}")
    for reentrant in (False, True):
        model = copy.deepcopy(original)
        applied = transform(model, algorithm("none", reentrant=reentrant).options)
        applied.guard.arm()
        try:
            actual = step(model)
        except ComposerExtError as error:
            assert error.id == refusal(original, family, reentrant), str(error)
        else:
            # An idle expert has a gradient of zeros when grouped, and none in the loop of transformers 4.
            idle = {name: torch.zeros_like(actual[name]) for name in actual if name.startswith((*applied.experts,))}
            torch.testing.assert_close(actual, idle | expected, rtol=1e-4, atol=1e-6)
            if applied.experts or differs(actual, expected):
                plain = copy.deepcopy(original)
                if applied.experts:  # Grouped, they add in another order.
                    transform(plain, algorithm("none", targets="none").options)
                # On transformers 5 a cache copies the keys, and their other layout changes the last bit.
                assert_identical(actual, step(plain, use_cache=False))
            assert not applied.guard.mismatches("cpu").any()
