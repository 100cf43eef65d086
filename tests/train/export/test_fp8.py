"""FP8 exports, against transformers' own quantizer and its choice of layers."""

import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, FineGrainedFP8Config
from transformers.integrations import finegrained_fp8

from composer_ext.compat.hf import IN_FP32, IS_5
from composer_ext.train.export.fp8 import quantized
from composer_ext.train.models.hf_adapter import HFAdapter
from tests.expect import raises
from tests.train.export.runs import EXPERTS, TOKENS, export, load, save_base, train

WIDE = {"hidden_size": 128, "head_dim": 64, "intermediate_size": 256, "initializer_range": 0.02}
UNTRAINED = ("save_folder=saved", "only_composer_checkpoint=true")
CASES = {
    "dense": ("llama", WIDE | {"tie_word_embeddings": True}, {"q", "k", "v", "o", "gate", "up", "down"}),
    # Keys and values are 64 wide, and vLLM can't load queries in FP8 without them.
    "narrow keys": ("llama", WIDE | {"num_key_value_heads": 1}, {"gate", "up", "down"}),
    "experts": ("qwen3_moe", WIDE | EXPERTS | {"moe_intermediate_size": 128, "head_dim": 16}, {"gate", "up", "down"}),
    "narrow experts": ("qwen3_moe", WIDE | EXPERTS, {"q", "k", "v", "o"}),
}


def dequantized(values, scales):
    return values.float() * scales.repeat_interleave(128, 0).repeat_interleave(128, 1)


def test_each_block_has_a_scale_of_its_own():
    sizes = torch.tensor([[1e-4, 1.0, 0.0], [300.0, 1e-30, 2.0]])
    weight = dequantized(torch.randn(256, 384), sizes)
    stored = quantized("x.weight", weight)
    values, scales = stored["x.weight"], stored["x.weight_scale_inv"]
    assert (values.dtype, scales.dtype, scales.shape) == (torch.float8_e4m3fn, torch.float32, (2, 3))
    # e4m3 rounds to 1 part in 16, and its smallest step is 2 ** -9.
    bound = torch.maximum(weight.abs() / 16, dequantized(torch.full_like(weight, 2**-10), scales)) * 1.001
    assert ((dequantized(values, scales) - weight).abs() <= bound).all()
    assert values.float()[:128, :128].abs().max() == 448


@pytest.mark.parametrize("case", CASES)
def test_the_files_are_what_transformers_fp8_model_expects(case):
    family, keys, layers = CASES[case]
    logits = train(*save_base("base", family, **keys), *UNTRAINED)
    export("saved", "out", "--fp8")
    stored, base = load_file("out/model.safetensors"), load_file("base/model.safetensors")
    in_fp8 = {key for key, tensor in stored.items() if tensor.dtype == torch.float8_e4m3fn}
    assert {key.split(".")[-2].removesuffix("_proj") for key in in_fp8} == layers
    assert stored.keys() == base.keys() | {f"{key}_scale_inv" for key in in_fp8}
    assert {stored[key].dtype for key in base.keys() - in_fp8} == {torch.bfloat16}
    for key in in_fp8:
        assert (dequantized(stored[key], stored[f"{key}_scale_inv"]) - base[key]).norm() < 0.04 * base[key].norm()

    # On a GPU, transformers swaps these layers for its own. They must be just those that were stored in FP8.
    settings = FineGrainedFP8Config(**json.loads(Path("out/config.json").read_text())["quantization_config"])
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained("base"))
    file_keys = HFAdapter(model).file_keys()
    finegrained_fp8.replace_with_fp8_linear(model, settings.modules_to_not_convert, quantization_config=settings)
    swapped = [name for name, it in model.named_parameters() if it.dtype == torch.float8_e4m3fn]
    assert {key for name in swapped for key in file_keys[name]} == in_fp8
    for name, scales in model.named_parameters():
        if name.endswith("_scale_inv"):
            parts = file_keys[name.removesuffix("_scale_inv")]
            assert scales.numel() == sum(stored[f"{key}_scale_inv"].numel() for key in parts)

    if IS_5:  # It dequantizes on a CPU, where transformers 4 refuses to load.
        error = load("out", **IN_FP32)(input_ids=TOKENS).logits - logits
        assert 0 < error.norm() < 0.08 * logits.norm()


def test_an_mpt_exports_in_fp8_during_a_run():
    callback = "callbacks.hf_checkpointer={save_folder: ., save_interval: 1ba, fp8: true}"
    train("model.d_model=128", callback, "only_hf_checkpoint=true")
    assert sum(it.dtype == torch.float8_e4m3fn for it in load_file("huggingface/ba0/model.safetensors").values()) == 6


def test_a_model_with_no_whole_blocks_is_refused():
    train(*UNTRAINED)
    with raises("export-fp8-unsupported", naming="128"):
        export("saved", "out", "--fp8")
    assert not Path("out").exists()
