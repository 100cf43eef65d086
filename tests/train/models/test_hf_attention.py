"""Our attention in Hugging Face models, against transformers' eager one."""

from dataclasses import replace

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from composer_ext.train.config.model import HFConfig
from composer_ext.train.models.attention_choice import attention_variants
from composer_ext.train.models.hf_attention import FAMILIES
from tests.expect import raises
from tests.train.models.kernels import H100, as_on_a_gpu, on_machine
from tests.train.models.small import each_alone, gradients, tokens, with_documents
from tests.train.models.small_hf import build, config_of, from_config

MIXED = {"num_hidden_layers": 2, "sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
WINDOWED = {
    **{family: {"sliding_window": 5} for family in ("mistral", "mixtral", "phi3", "starcoder2")},
    **dict.fromkeys(("qwen2", "qwen3", "smollm3"), MIXED | {"use_sliding_window": True}),
    "qwen3_moe": {"sliding_window": 5, "use_sliding_window": True, "num_experts": 8, "moe_intermediate_size": 8},
    "gemma2": MIXED | {"attn_logit_softcapping": 0.3},
    **dict.fromkeys(("gemma3", "gemma3_text"), MIXED),
}


def ours_and_config(folder, family, keys, **settings):
    keys = {"num_attention_heads": 4, "hidden_size": 64, "initializer_range": 0.1} | WINDOWED.get(family, {}) | keys
    keys |= {} if family == "gpt_neox" else {"num_key_value_heads": 2}
    config = config_of("gemma3_text" if family == "gemma3" else family, **keys)
    if family == "gemma3":
        vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
        keys = {"text_config": config.to_dict(), "vision_config": vision | {"image_size": 32}, "initializer_range": 0.1}
        config = AutoConfig.for_model(family, **keys)
    config.save_pretrained(folder)
    return build(folder, pretrained=False, **settings).eval(), config


def ours_and_eager(folder, family, **settings):
    ours, config = ours_and_config(folder, family, {}, **settings)
    eager = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    eager.load_state_dict(ours.model.state_dict())
    return ours, eager


@pytest.mark.parametrize("family", FAMILIES)
def test_it_computes_what_the_models_own_does(tmp_path, family, monkeypatch):
    on_machine(monkeypatch)
    (ours, eager), batch = ours_and_eager(tmp_path, family), tokens()
    assert ours.describe()["attention"].startswith("plain matmuls" if family == "gemma2" else "torch SDPA")
    expected = gradients(eager, eager(**batch, use_cache=False).loss)
    torch.testing.assert_close(gradients(ours.model, ours(batch)["loss"]), expected, rtol=1e-3, atol=1e-5)

    ids = batch["input_ids"]
    with torch.no_grad():
        with as_on_a_gpu(monkeypatch) as ran:
            actual = ours({"input_ids": ids})["logits"].float()
        # Rounding can send a token to other experts, so the typical token is compared.
        expected = eager(ids, use_cache=False).logits
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.03
    assert ran <= {"cudnn", "FA2"} and ("FA2" in ran) == (family in WINDOWED)

    packed = with_documents({"input_ids": ids})
    with torch.no_grad():
        expected = each_alone(lambda ids: eager(ids, use_cache=False).logits, packed)
        torch.testing.assert_close(ours(packed)["logits"], expected, rtol=1e-4, atol=1e-4)
        with as_on_a_gpu(monkeypatch) as ran:
            actual = ours(packed)["logits"].float()
    assert ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median() < 0.03
    assert ran == {"FA2"}


@pytest.mark.parametrize("family", ["llama", "gemma2"])
def test_padding_packed_documents_and_generation(tmp_path, family):
    (ours, eager), ids = ours_and_eager(tmp_path, family), tokens()["input_ids"]
    real = (torch.arange(24) >= torch.tensor([[0], [7]])).long()
    for more in ({"attention_mask": real}, {"position_ids": (torch.arange(24) % 10).expand(2, -1)}):
        actual, expected = ours({"input_ids": ids, **more})["logits"], eager(ids, **more, use_cache=False).logits
        torch.testing.assert_close(actual[:, 7:], expected[:, 7:], rtol=1e-4, atol=1e-4)
        assert actual.isfinite().all()
    keywords = {"max_new_tokens": 3, "do_sample": False, "use_cache": True, "disable_compile": True}
    actual, expected = (model.generate(ids, attention_mask=real, **keywords) for model in (ours.model, eager))
    assert torch.equal(actual, expected)


def test_a_traced_model_gets_no_dense_mask_and_no_break(tmp_path, monkeypatch):
    model, masks = from_config(tmp_path, loss_fn="torch_crossentropy"), []

    def record(graph, inputs):
        attention = torch.nn.functional.scaled_dot_product_attention
        masks.extend(node.args[3] for node in graph.graph.nodes if node.target is attention)
        return graph

    torch.compiler.reset()
    torch.compile(model, backend=record, fullgraph=True)({"input_ids": tokens()["input_ids"]})
    assert masks == [None]


def test_transformers_own_attention_can_be_asked_for(tmp_path):
    for name in ("eager", "sdpa"):
        assert from_config(tmp_path, attn_implementation=name).describe()["attention"] == f"transformers' {name}"
    assert from_config(tmp_path, use_flash_attention_2=True).describe()["attention"].startswith("torch SDPA")


def test_sdpa_still_caps_the_scores(tmp_path):
    (ours, eager), ids = ours_and_eager(tmp_path, "gemma2", attn_implementation="sdpa"), tokens()["input_ids"]
    torch.testing.assert_close(ours({"input_ids": ids})["logits"], eager(ids, use_cache=False).logits)


def test_another_family_keeps_its_own_attention(tmp_path):
    assert from_config(tmp_path, "gptj").describe()["attention"].startswith("transformers'")
    with raises("attention-unsupported", naming="gptj"):
        from_config(tmp_path, "gptj", attn_implementation="cudnn")


@pytest.mark.parametrize(
    ("family", "values"),
    [
        (
            "llama",
            {"torch SDPA": "sdpa", "flash-attn 2": "flash_attention_2", "cuDNN": "cudnn", "FlashAttention 3": "null"},
        ),
        (
            "mistral",
            {"torch SDPA": "sdpa", "flash-attn 2": "flash_attention_2", "cuDNN": "cudnn", "FlashAttention 3": "null"},
        ),
        ("gemma2", {"torch SDPA": "sdpa", "flash-attn 2": "flash_attention_2"}),
        ("gptj", {"torch SDPA": "null", "flash-attn 2": "flash_attention_2"}),
    ],
)
def test_the_variants_to_compare(tmp_path, family, values, monkeypatch):
    on_machine(monkeypatch, replace(H100, later_flash=("FA3",)))
    config_of(family).save_pretrained(tmp_path)
    variants = attention_variants(HFConfig(pretrained_model_name_or_path=str(tmp_path)))
    assert {name: overrides[-1].partition("=")[2] for name, overrides in variants.items()} == values
