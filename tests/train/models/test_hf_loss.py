"""Our loss for Hugging Face models against their own, and the start-up comparison that chooses it."""

from contextlib import nullcontext

import pytest
import torch
import transformers
from torch.nn import functional
from torch.utils.flop_counter import FlopCounterMode
from transformers import AutoConfig, AutoModelForCausalLM, LlamaForCausalLM

from composer_ext.compat.hf import IS_5
from composer_ext.train.models import hf_comparison, hf_loss, hf_miniature
from tests.expect import raises, warns
from tests.train.models.small import gradients, tokens
from tests.train.models.small_hf import SIZES, build, config_of, from_config

DENSE = ("cohere", "falcon", "gemma2", "gemma3_text", "gpt2", "gpt_neox", "gptj", "granite", "llama", "opt", "phi")
BALANCED = {"output_router_logits": True, "router_aux_loss_coef": 0.5, "num_experts_per_tok": 2}
MIXTURES = {
    "mixtral": BALANCED | {"num_local_experts": 4},
    "qwen3_moe": BALANCED | {"num_experts": 4, "moe_intermediate_size": 8},
    "gpt_oss": BALANCED | {"num_local_experts": 4},
    "deepseek_v3": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 2, "topk_group": 1}
    | {"first_k_dense_replace": 0, "moe_intermediate_size": 8, "q_lora_rank": 16, "kv_lora_rank": 16}
    | {"qk_rope_head_dim": 16, "qk_nope_head_dim": 16, "v_head_dim": 16},
}
BART = {"decoder_layers": 1, "decoder_attention_heads": 2, "decoder_ffn_dim": 48}


def perturbed(model):
    """So that a bias or a cap would show."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def next_token_loss(model, batch):
    logits = model.model(batch["input_ids"]).logits
    return functional.cross_entropy(logits[:, :-1].transpose(1, 2), batch["labels"][:, 1:])


def assert_the_models_own(model, batch):
    ours, theirs = model(batch)["loss"], model.model(**batch).loss
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(gradients(model, ours), gradients(model, theirs))


@pytest.mark.parametrize("family", DENSE)
def test_the_fused_loss_is_the_models_own(tmp_path, family):
    model, batch = perturbed(from_config(tmp_path, family, {"ffn_dim": 48}).eval()), tokens()
    batch["labels"][0, :7] = -100
    assert "in chunks" in model.describe()["loss"]
    assert_the_models_own(model, batch)


@pytest.mark.parametrize("loss_fn", ["fused_crossentropy", "torch_crossentropy"])
@pytest.mark.parametrize("family", MIXTURES)
def test_a_mixtures_loss_includes_its_auxiliary_loss(tmp_path, family, loss_fn):
    if family not in transformers.CONFIG_MAPPING:
        pytest.skip(f"This transformers has no {family}.")
    model, batch = perturbed(from_config(tmp_path, family, MIXTURES[family], loss_fn=loss_fn)), tokens(samples=4)
    assert ("in chunks" in model.describe()["loss"]) == (loss_fn == "fused_crossentropy")
    assert_the_models_own(model, batch)
    outputs = model(batch)
    metric = outputs["summed"] / outputs["tokens"]
    torch.testing.assert_close(metric, next_token_loss(model, batch))
    assert (outputs["loss"] > metric + 0.4) == (family != "deepseek_v3")
    no_targets = model(batch | {"labels": torch.full_like(batch["labels"], -100)})["loss"]
    assert all(not gradient.any() for gradient in gradients(model, no_targets).values())


@pytest.mark.parametrize(
    ("family", "keys"),
    [("qwen3_moe", MIXTURES["qwen3_moe"]), ("olmoe", BALANCED | {"num_experts": 4, "num_experts_per_tok": 3})],
)
def test_padding_does_not_count_in_the_auxiliary_loss_and_prompts_do(tmp_path, family, keys):
    model, batch = perturbed(from_config(tmp_path, family, keys)), tokens()
    mask = torch.arange(24) < torch.tensor([[9], [20]])
    batch = {"input_ids": batch["input_ids"] * mask, "labels": batch["labels"].where(mask, -100)}
    batch["labels"][:, :5] = -100
    ours, theirs = model(batch)["loss"], model.model(**batch, attention_mask=mask.long()).loss
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(gradients(model, ours), gradients(model, theirs))
    assert "padding" not in model.describe()["loss"]


def test_an_auxiliary_loss_of_another_kind_stays_the_models_own(tmp_path, monkeypatch):
    module = transformers.models.mixtral.modeling_mixtral
    monkeypatch.setattr(module, "load_balancing_loss_func", lambda logits, *_: logits[0].square().mean())
    model = perturbed(from_config(tmp_path, "mixtral", MIXTURES["mixtral"]))
    assert_the_models_own(model, tokens())
    assert "padding counts" in model.describe()["loss"]
    with raises("context-parallel-unsupported"):
        model.split_sequences(2, 24)


def test_a_mixture_from_scratch_is_warned_of_no_auxiliary_loss(tmp_path, recwarn):
    AutoModelForCausalLM.from_config(config_of("mixtral", output_router_logits=False)).save_pretrained(tmp_path)
    build(tmp_path)
    build(tmp_path, pretrained=False, config_overrides={"output_router_logits": True})
    assert not [it for it in recwarn if "auxiliary-loss-off" in str(it.message)]
    for overrides in ({}, {"output_router_logits": True, "router_aux_loss_coef": 0.0}):
        with warns("auxiliary-loss-off", "output_router_logits"):
            build(tmp_path, pretrained=False, config_overrides=overrides)


def test_bart_learns_the_next_token_though_its_own_loss_does_not_shift(tmp_path):
    model, batch = perturbed(from_config(tmp_path, "bart", BART).eval()), tokens()
    torch.testing.assert_close(model(batch)["loss"], next_token_loss(model, batch))


def test_a_multimodal_model_trains_its_text(tmp_path):
    text = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision | {"image_size": 32})
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model, batch = build(tmp_path).train(), tokens()
    assert "in chunks" in model.describe()["loss"]
    torch.testing.assert_close(model(batch)["loss"], AutoModelForCausalLM.from_pretrained(tmp_path)(**batch).loss)
    text_model = sum(weight.numel() for name, weight in model.named_parameters() if "language_model" in name)
    assert text_model <= model.active_parameters < 1.05 * text_model


def test_a_model_that_sees_later_tokens_is_refused(tmp_path):
    with raises("model-not-causal", "is_decoder"):
        from_config(tmp_path, "bert")
    assert build(tmp_path, pretrained=False, config_overrides={"is_decoder": True})(tokens())["loss"].isfinite()


def test_a_planted_wrong_loss_is_caught(tmp_path, monkeypatch):
    right = hf_loss.fused_cross_entropy
    monkeypatch.setattr(hf_loss, "fused_cross_entropy", lambda *arguments: 1.0001 * right(*arguments))
    with warns("fused-loss-differs"):
        model, batch = from_config(tmp_path), tokens()
    assert "on all logits" in model.describe()["loss"]
    torch.testing.assert_close(model(batch)["loss"], next_token_loss(model, batch))
    monkeypatch.setattr(hf_loss, "plain_cross_entropy", lambda logits, targets: logits.square().sum())
    with raises("loss-disagrees"):
        from_config(tmp_path)


def ending_in(monkeypatch, change):
    """Llama, with its outputs changed as another family's code might."""
    forward = LlamaForCausalLM.forward

    def changed(self, input_ids, labels=None, **keywords):
        outputs = forward(self, input_ids, **keywords)
        logits, term = change(self, outputs.logits)
        loss = None if labels is None else self.loss_function(logits, labels, logits.shape[-1]) + term
        return type(outputs)(loss=loss, logits=logits)

    monkeypatch.setattr(LlamaForCausalLM, "forward", changed)


@pytest.mark.parametrize(
    "change",
    [
        lambda model, logits: (logits.clamp(-50, 50), 0),
        lambda model, logits: (logits * model.config.hidden_size**-0.5, 0),
        lambda model, logits: (logits - 9 * (torch.arange(logits.shape[-1]) >= model.config.true_vocab_size), 0),
        lambda model, logits: (logits, 1e-3 * logits.logsumexp(-1).square().mean()),
    ],
    ids=["a clamp", "a scale by width", "a padded vocabulary", "a z-loss"],
)
def test_what_the_fused_loss_would_miss_is_kept(tmp_path, monkeypatch, change):
    ending_in(monkeypatch, change)
    model = from_config(tmp_path, config_keys={"vocab_size": 300, "true_vocab_size": 290})
    assert "on all logits" in model.describe()["loss"]
    assert_the_models_own(perturbed(model), tokens())


def test_a_model_whose_own_loss_is_of_another_kind_stops_the_run(tmp_path, monkeypatch):
    monkeypatch.setattr(LlamaForCausalLM, "loss_function", staticmethod(lambda logits, labels, **_: labels.sum() / 9))
    with raises("loss-disagrees", "LlamaForCausalLM"):
        from_config(tmp_path)


def test_attention_that_drops_a_cap_is_not_taken(tmp_path, monkeypatch):
    monkeypatch.setattr("composer_ext.train.models.hf_attention.FAMILIES", ())  # Then transformers' own is tried.
    with nullcontext() if IS_5 else warns("attention-differs"):  # transformers 5 turns to eager by itself.
        model, batch = perturbed(from_config(tmp_path, "gemma2", {"attn_logit_softcapping": 2.0})), tokens()
    eager = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path), attn_implementation="eager")
    eager.load_state_dict(model.model.state_dict())
    torch.testing.assert_close(model(batch)["loss"], eager(**batch).loss)
    with raises("model-load" if IS_5 else "attention-differs", "eager"):
        build(tmp_path, pretrained=False, attn_implementation="sdpa")


def test_a_model_with_no_miniature_says_so(tmp_path, monkeypatch):
    monkeypatch.setattr(hf_miniature, "_MOST_PARAMETERS", 0)
    with warns("loss-not-compared"):
        model = from_config(tmp_path, "mixtral")
    assert_the_models_own(model, tokens(samples=4))


def test_the_comparison_of_a_70b_model_is_small_and_leaves_the_generator_alone(tmp_path, monkeypatch):
    built, miniature = [], hf_comparison.miniature
    monkeypatch.setattr(hf_comparison, "miniature", lambda construct: built.append(miniature(construct)) or built[-1])
    sizes = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    AutoConfig.for_model("llama", **sizes, num_attention_heads=64, num_key_value_heads=8).save_pretrained(tmp_path)
    before = torch.get_rng_state()
    assert "in chunks" in build(tmp_path, meta=True).describe()["loss"]
    assert 0 < sum(model.num_parameters() for model in built) < 3e6
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize(
    ("family", "config", "lora"),
    [
        ("llama", {}, None),
        ("llama", {"tie_word_embeddings": True}, None),
        ("mixtral", {}, None),
        ("llama", {}, {"target_modules": "all-linear"}),
        ("llama", {"tie_word_embeddings": True}, {"modules_to_save": ["lm_head"]}),
    ],
)
def test_flops_are_those_that_torch_counts(tmp_path, family, config, lora):
    """With LoRA this also shows that the fused loss spends nothing on a frozen head's gradient."""
    model = from_config(tmp_path, family, config | {"vocab_size": 256}, peft_config=lora, attn_implementation="eager")
    if hasattr(model.model, "set_experts_implementation") and family == "mixtral":
        model.model.set_experts_implementation("eager")  # torch counts no grouped matmul.
    # The first block is like any other only if its input needs a gradient.
    model.model.get_input_embeddings().register_forward_hook(lambda *arguments: arguments[-1].requires_grad_())
    in_place = {torch.ops.aten.addmm_: lambda _, left, right, **unused: 2 * left[0] * left[1] * right[1]}
    with FlopCounterMode(display=False, custom_mapping=in_place) as counter:
        model(batch := tokens())["loss"].backward()
    assert model.flops_per_batch(batch) == pytest.approx(counter.get_total_flops(), rel=0.01)


def test_the_fused_loss_compiles_without_a_break(tmp_path):
    model, batch = from_config(tmp_path), tokens()
    torch.compiler.reset()
    torch.testing.assert_close(torch.compile(model, backend="eager", fullgraph=True)(batch), model(batch))
