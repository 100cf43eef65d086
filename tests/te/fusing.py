"""Small models, and one microbatch of them through the fused layers."""

from functools import partial

import torch
import transformers

from composer_ext.core.fp8.convert import load_backend
from composer_ext.core.transform import compare_fused_blocks, transform
from tests.te.conftest import RECIPES
from tests.tiny import Tiny, algorithm, tokens
from tests.train.models.small import mpt

SIZES = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
TANH = {"ffn_act_fn": {"name": "gelu", "approximate": "tanh"}}
MPT = {"d_model": 128, "n_heads": 4, "n_layers": 1, "max_seq_len": 32}
STATELESS = RECIPES[-1]


def hugging_face(family, **settings):
    sizes = SIZES | {"num_hidden_layers": 1, "vocab_size": 64, "head_dim": 32, "pad_token_id": 0} | settings
    return transformers.AutoModelForCausalLM.from_config(transformers.AutoConfig.for_model(family, **sizes))


MODELS = {
    "mpt": partial(mpt, **MPT, ffn_config=TANH),
    "mpt without biases": partial(mpt, **MPT, no_bias=True, ffn_config=TANH),
    "gated mpt": partial(
        mpt,
        **MPT,
        norm_type="rmsnorm",
        attn_config={"fused_qkv": False},
        ffn_config={"ffn_type": "mptglu", "ffn_act_fn": {"name": "relu"}},
    ),
    **{name: partial(hugging_face, name) for name in ("llama", "qwen2", "gemma2", "phi3", "starcoder2")},
}


def prepared(model, recipe=STATELESS, fp8=(), **checkpoint):
    options = algorithm("te", recipe, fp8, **checkpoint).options
    backend = load_backend(options)
    compare_fused_blocks(model, options, backend, torch.device("cpu"))
    return transform(model.train(), options, backend=backend)


def loss_of(model, length=19):
    ids = tokens(2, length)
    batch = {"input_ids": ids, "labels": ids}
    if isinstance(model, Tiny):
        return model.loss(model(ids), ids)
    return model(**batch).loss if isinstance(model, transformers.PreTrainedModel) else model.loss(model(batch), batch)


def gradients(model):
    return {name: parameter.grad for name, parameter in model.named_parameters()}


def move_apart(model):
    """As FSDP has the weights."""
    for parameter in model.parameters():
        parameter.data = parameter.data.clone()


def worst_gap(actual, expected):
    largest = max(tensor.norm() for tensor in expected.values())
    return max((actual[name] - tensor).norm() / max(tensor.norm(), largest / 100) for name, tensor in expected.items())
