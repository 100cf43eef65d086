"""The variable into which transformers 5 collects a model's further outputs."""

import pytest
import torch

from composer_ext.compat.collected_outputs import collecting_nothing
from composer_ext.compat.hf import IS_5
from tests.mixtures import mixture, token_ids


@pytest.mark.skipif(not IS_5, reason="transformers 4 returns these outputs from its blocks")
def test_a_forward_that_collects_nothing_adds_no_router_logits():
    def run_again(layer, args, output):
        with collecting_nothing():
            layer.gate(torch.zeros(1, 32))

    model = mixture("mixtral")
    model.model.layers[0].mlp.register_forward_hook(run_again)
    assert [len(logits) for logits in model(token_ids()).router_logits] == [32, 32]
