"""The monitor's figures for experts."""

import pytest
import torch
import transformers
from composer.loggers import InMemoryLogger
from composer.models import HuggingFaceModel

from composer_ext import FP8Monitor
from composer_ext.core.experts import find_mixtures
from composer_ext.core.grouped.observer import ExpertObserver
from tests.mixtures import mixture, token_ids
from tests.tiny import algorithm, assert_identical, train

BATCH = {"input_ids": token_ids(), "labels": token_ids()}


def run(model, fp8_ckpt, callbacks):
    log = InMemoryLogger()
    keywords = {"train_dataloader": [BATCH], "max_duration": "1ba", "loggers": log, "callbacks": callbacks}
    weights = train(fp8_ckpt, HuggingFaceModel(model), **keywords)
    return weights, {name: points[0][1] for name, points in log.data.items()}


def loads_of(model, top_k):
    with torch.no_grad():
        logits = model(token_ids(), output_router_logits=True).router_logits[0]
    return logits.topk(top_k).indices.flatten().bincount(minlength=logits.shape[-1])


@pytest.mark.parametrize("settings", [{"backend": "none"}, {"reentrant": True, "fp8": {"exclude": ["self_attn"]}}])
def test_the_load_is_that_of_transformers_router_and_watching_changes_nothing(settings):
    loads = loads_of(mixture("qwen3_moe", experts=40), 2)
    weights, log = run(mixture("qwen3_moe", experts=40), algorithm(**settings), [FP8Monitor()])
    name = "model.model.layers.0.mlp.experts"
    assert log[f"experts/idle/{name}"] == (loads == 0).sum() > 0
    assert log[f"experts/max_load/{name}"] == pytest.approx(loads.max() / loads.float().mean())
    assert (f"fp8/flushed/{name}.down" in log) == ("fp8" in settings)
    assert_identical(weights, run(mixture("qwen3_moe", experts=40), algorithm(**settings), [])[0])


def test_an_underflow_in_the_experts_is_named():
    model = mixture("qwen3_moe")
    model.model.layers[1].post_attention_layernorm.weight.data[0] = 1e9
    log = run(model, algorithm(), [FP8Monitor()])[1]
    assert log["fp8/most_flushed/model.model.layers.1.mlp.experts.up/input"] == pytest.approx(31 / 32)


@pytest.mark.parametrize("family", ["mixtral", "granitemoe", "llama4_text"])
def test_experts_that_are_not_grouped_are_counted_too(family):
    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_attention_heads": 2, "num_key_value_heads": 2}
    keys = {
        "vocab_size": 64,
        "num_hidden_layers": 1,
        "num_local_experts": 6,
        "num_experts_per_tok": 2,
        "pad_token_id": 0,
    }
    model = transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes, **keys))
    (found,) = find_mixtures(model).values()
    inputs = []
    found.module.register_forward_pre_hook(lambda _, args: inputs.append(args[0].flatten(0, -2)))
    observer = ExpertObserver({"": found}, {}, False, torch.device("cpu"))
    model(token_ids(), use_cache=False)
    expected = (inputs[0] @ next(found.router.parameters()).T).topk(2).indices.flatten().bincount(minlength=6)
    assert torch.equal(*observer.loads.values(), expected)
