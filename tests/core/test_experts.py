"""Experts and routers are found by structure."""

import pytest
import torch
from torch import nn
from transformers import AutoConfig, AutoModelForCausalLM

from composer_ext.core.experts import find_mixtures
from composer_ext.train.models.hf_active import active_and_frozen
from tests.mixtures import FAMILIES, mixture
from tests.tiny import Tiny


def size(model):
    return sum(parameter.numel() for parameter in model.parameters())


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("count", [4, 32])  # 32 is also the width of the attention and of the shared expert.
def test_experts_and_routers_are_found_on_meta(family, count):
    with torch.device("meta"):
        model = mixture(family, experts=count)
    mixtures = find_mixtures(model)
    assert len(mixtures) == (1 if family == "deepseek_v3" else 2)
    for name, found in mixtures.items():
        assert (found.count, found.top_k, list(found.experts)) == (count, 2, [f"{name}.experts"])
        assert found.router_name in (f"{name}.gate", f"{name}.router")
        assert found.router is model.get_submodule(found.router_name)
    one_expert = 3 * 32 * 64 + (2 * 64 + 32 if family == "gpt_oss" else 0)
    only_looked_up = model.get_input_embeddings().weight.numel()
    assert active_and_frozen(model)[0] == size(model) - only_looked_up - len(mixtures) * (count - 2) * one_expert


def test_mixtral_has_its_published_active_parameters():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model("mixtral"))
    active = active_and_frozen(model)[0] + model.get_input_embeddings().weight.numel()
    assert (round(size(model) / 1e9, 1), round(active / 1e9, 1)) == (46.7, 12.9)


def test_blocks_beside_a_head_with_as_many_classes_are_no_mixture():
    model = Tiny(depth=3)
    model.model.head = nn.Linear(32, 3)
    assert not find_mixtures(model)
    assert not find_mixtures(nn.Linear(4, 4))


def test_stacked_shared_experts_are_not_routed_ones():
    def layer():
        module = nn.Module()
        module.shared, module.routed = (nn.ParameterList([torch.empty(count, 8, 8)]) for count in (2, 6))
        module.router = nn.Linear(8, 2 + 6)
        module.router.top_k = 3
        return module

    model = nn.ModuleList([layer(), layer()])
    assert [list(found.experts) for found in find_mixtures(model).values()] == [["0.routed"], ["1.routed"]]
    assert [(found.count, found.top_k) for found in find_mixtures(model).values()] == [(6, 3)] * 2
