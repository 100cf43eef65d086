import os

import pytest
import torch

from tests.gpus import selects_only_gpu_tests


def test_an_unmarked_test_sees_no_gpu():
    assert os.environ["CUDA_VISIBLE_DEVICES"] == ""
    assert not torch.cuda.is_available()


@pytest.mark.parametrize("expression", ["", "not slow", "slow", "not gpu", "gpu or slow", "gpu and slow or slow"])
def test_a_run_that_may_hold_unmarked_tests_gets_no_gpu(expression):
    assert not selects_only_gpu_tests(expression)


@pytest.mark.parametrize("expression", ["gpu", "gpu and not slow"])
def test_a_run_of_marked_tests_does(expression):
    assert selects_only_gpu_tests(expression)
