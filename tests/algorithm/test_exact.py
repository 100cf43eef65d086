import pytest
from hypothesis import given, settings

from tests.awkward import CASES
from tests.drawn import draws, gradients
from tests.tiny import algorithm, assert_identical, differs, train


@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize(("backend", "recipe"), [("emulated", "tensorwise"), ("emulated", "rowwise")])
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
    plain, tensorwise, rowwise = train(None), train(algorithm()), train(algorithm(recipe="rowwise"))
    assert differs(plain, tensorwise) and differs(plain, rowwise) and differs(tensorwise, rowwise)
    assert all((plain[name] - tensorwise[name]).abs().max() < 0.05 for name in plain)


@settings(max_examples=60)
@given(draws)
def test_any_signature_output_selector_and_mode(drawn):
    expected = gradients(drawn, "emulated", "tensorwise", targets="none")
    assert_identical(gradients(drawn, "emulated", "tensorwise", **drawn["checkpoint"]), expected)
