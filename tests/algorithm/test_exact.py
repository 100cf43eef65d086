from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from torch import nn
from torch.profiler import profile

from composer_ext.core.fp8.convert import load_backend
from tests.algorithm.numerics import EMULATED, REAL
from tests.awkward import CASES
from tests.drawn import draws, gradients
from tests.tiny import algorithm, assert_identical, differs, train

# The cases that concern a layer's arithmetic. The others run by default on the first recipe alone.
FOR_EVERY_RECIPE = {"lora", "tied_weights", "odd_token_count_and_last_short_batch", "hugging_face_with_its_cache_on"}


def matrix():
    for numerics in (*EMULATED, *REAL):
        for name in CASES:
            slow = [] if numerics is EMULATED[0] or name in FOR_EVERY_RECIPE else [pytest.mark.slow]
            yield pytest.param(*numerics.values, name, marks=[*numerics.marks, *slow])


@pytest.mark.parametrize(("backend", "recipe", "name"), list(matrix()))
def test_checkpointing_changes_no_bit(name, backend, recipe):
    expected = CASES[name](algorithm(backend, recipe, targets="none"))
    for reentrant in (False, True):
        assert_identical(CASES[name](algorithm(backend, recipe, reentrant=reentrant)), expected)


@pytest.mark.parametrize("name", CASES)
def test_with_no_backend_the_result_is_plain_composers(name):
    expected = CASES[name](None)
    for reentrant in (False, True):
        assert_identical(CASES[name](algorithm("none", reentrant=reentrant)), expected)


def test_fp8_changes_the_result_and_so_does_its_recipe():
    plain, in_fp8 = train(None), [train(algorithm(*numerics.values)) for numerics in EMULATED]
    assert all(differs(one, other) for one, other in combinations([plain, *in_fp8], 2))
    assert all((plain[name] - weights[name]).abs().max() < 0.05 for name in plain for weights in in_fp8)


@pytest.mark.parametrize(("backend", "recipe"), REAL)
def test_torchaos_own_path_agrees_with_the_emulation(backend, recipe):
    plain, x, gradient = nn.Linear(64, 48), torch.randn(3, 7, 64, requires_grad=True), torch.randn(3, 7, 48)

    def results(name):
        with profile() as profiler:
            output = load_backend(algorithm(name, recipe).options).convert(plain)(x)
            tensors = output, *torch.autograd.grad(output, (x, plain.weight), gradient)
        return tensors, sum(event.name == "aten::_scaled_mm" for event in profiler.events())

    (real, real_matmuls), (emulated, emulated_matmuls) = results(backend), results("emulated")
    assert (real_matmuls, emulated_matmuls) == (3, 0)
    # Rowwise results pass through bf16. FP8's own rounding is 4% or more.
    limit = 2**-8 if recipe == "rowwise" else 1e-6
    assert all((one - other).norm() < limit * other.norm() for one, other in zip(real, emulated, strict=True))


@settings(max_examples=60)
@given(draws)
def test_any_signature_output_selector_and_mode(drawn):
    expected = gradients(drawn, "emulated", "tensorwise", targets="none")
    assert_identical(gradients(drawn, "emulated", "tensorwise", **drawn["checkpoint"]), expected)
