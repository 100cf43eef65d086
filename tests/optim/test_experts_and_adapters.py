"""Adam-mini's blocks for experts, routers and LoRA."""

import warnings

import pytest
import torch

from composer_ext import AdamMini
from composer_ext.optim.partition import UNPLACED, partition_model
from tests.optim.models import KEPT, hugging_face, logits, train, with_experts


@pytest.mark.parametrize("form", ["stacked", "transposed"])
def test_stacked_experts_take_the_steps_of_a_list_of_linear_layers(form):
    models = [with_experts(form), with_experts("listed")]
    for model in models:
        with warnings.catch_warnings(action="error"):  # Every role is known.
            optimizer = AdamMini(model, lr=0.01)
        train(model, optimizer, range(5))
    torch.testing.assert_close(*map(logits, models), rtol=0, atol=1e-5)


def test_the_first_releases_moment_for_each_element_of_an_expert_loads_as_the_rows_own():
    """That release wrote the file after the same three steps."""
    model = with_experts("transposed")
    unbroken, resumed = AdamMini(model, lr=0), AdamMini(model)
    train(model, unbroken, range(3))
    resumed.load_state_dict(torch.load(KEPT / "adam-mini-1-experts.pt"))
    torch.testing.assert_close(resumed.state_dict()["state"], unbroken.state_dict()["state"])


def counts(model):
    placed = partition_model(model)
    assert UNPLACED not in {blocks.role for _, blocks in placed.values()}
    return {name: blocks.count(parameter.shape) for parameter, (name, blocks) in placed.items()}


def test_mixtrals_experts_have_a_block_for_each_output():
    found = counts(hugging_face("mixtral", num_key_value_heads=2, num_local_experts=3, intermediate_size=12))
    assert sum(count for name, count in found.items() if "experts" in name) == 3 * (12 + 12 + 24)
    assert [count for name, count in found.items() if name.endswith("gate.weight")] == [3]


@pytest.mark.parametrize(
    ("kind", "targets", "expected"),
    [
        (
            "llama",
            ["q_proj", "v_proj", "embed_tokens"],
            {"q_proj.lora_B": 4, "q_proj.lora_A": 2, "v_proj.lora_B": 24, "q_proj.base": 4, "embedding_A": 74},
        ),
        ("gpt2", ["c_attn"], {"c_attn.lora_B": 4 + 4 + 24, "c_attn.base_layer.weight": 4 + 4 + 24}),
    ],
)
def test_an_adapters_outputs_are_cut_as_its_layers_are(kind, targets, expected):
    from peft import LoraConfig, inject_adapter_in_model

    config = LoraConfig(r=2, target_modules=targets, fan_in_fan_out=kind == "gpt2", use_dora=kind == "gpt2")
    model = inject_adapter_in_model(config, hugging_face(kind, intermediate_size=8))
    found = counts(model)
    assert {part: next(count for name, count in found.items() if part in name) for part in expected} == expected
    optimizer = AdamMini(model)
    train(model, optimizer, range(1))
    assert set(optimizer.state) == {parameter for parameter in model.parameters() if parameter.requires_grad}
