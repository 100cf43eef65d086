"""Families of transformers 5 whose blocks share more than their hidden states."""

import pytest
import torch
import transformers

from composer_ext.core.transform import transform
from tests.expect import raises
from tests.tiny import algorithm, assert_identical, tokens

SIZES = {"vocab_size": 48, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 4, "head_dim": 16}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}
FAMILIES = {
    # Later blocks read earlier ones' keys and values, and have no entry of their own in the cache.
    "gemma4_text": {
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": 48,
        "hidden_size_per_layer_input": 16,
        "global_head_dim": 16,
        "layer_types": ["sliding_attention", "full_attention"] * 2,
    },
    # The cache holds a convolution's state.
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
}


def build(family, **checkpoint):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"transformers {transformers.__version__} has no {family}")
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(family, **SIZES, **HEADS, **FAMILIES[family])
    model = transformers.AutoModelForCausalLM.from_config(config).train()
    if checkpoint:
        transform(model, algorithm("none", **checkpoint).options)
    return model


def gradients(model):
    model(input_ids=tokens(2), labels=tokens(2)).loss.backward()
    return {name: parameter.grad for name, parameter in model.named_parameters() if parameter.grad is not None}


@pytest.mark.parametrize("family", FAMILIES)
def test_checkpointing_changes_no_bit(family):
    expected = gradients(build(family))
    for settings in ({"targets": "all"}, {"targets": "last-1"}, {"keep": "matmuls", "offload": True}):
        assert_identical(gradients(build(family, **settings)), expected)


def test_the_reentrant_checkpoint_refuses_shared_keys_and_values():
    with raises("tensor-escaped"):
        gradients(build("gemma4_text", reentrant=True))


def test_a_cache_that_holds_a_convolutions_state_is_refused():
    model = build("lfm2", targets=0)
    with torch.no_grad():
        cache = model(tokens(1), use_cache=True).past_key_values
    with raises("kv-cache"):
        model(tokens(1), past_key_values=cache)
