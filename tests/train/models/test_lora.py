"""LoRA's model, held against peft's own PeftModel."""

import json
from types import SimpleNamespace

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from composer_ext.compat import hf_peft
from composer_ext.compat.hf import IS_5
from composer_ext.core.validation import validate
from composer_ext.train.config.model import HFConfig
from tests.expect import raises, refuses
from tests.train.models.small import tokens
from tests.train.models.small_hf import build, config_of

CASES = {
    "peft's choice": ("llama", {}, {}),
    "all linear": ("llama", {}, {"target_modules": "all-linear", "use_rslora": True, "rank_pattern": {"q_proj": 2}}),
    "experts": ("mixtral", {"output_router_logits": False}, {"target_modules": ["q_proj"]}),
    "both ends": ("llama", {}, {"target_modules": ["embed_tokens", "lm_head"]}),
    "copies of tied weights": (
        "llama",
        {"tie_word_embeddings": True},
        {"modules_to_save": ["embed_tokens", "lm_head"]},
    ),
    "Conv1D and biases": ("gpt2", {}, {"bias": "lora_only", "fan_in_fan_out": True}),
}
pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")


def save_base(folder, family="llama", **keys):
    AutoModelForCausalLM.from_config(config_of(family, **keys)).save_pretrained(folder)
    return AutoModelForCausalLM.from_pretrained(folder)


def save_adapter(folder, base, **keys):
    model = get_peft_model(base, LoraConfig(task_type="CAUSAL_LM", **keys))
    with torch.no_grad():
        for parameter in trainable(model).values():
            parameter.add_(0.1 * torch.randn_like(parameter))
    model.save_pretrained(folder)
    return str(folder)


def trainable(model):
    return {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}


def loss_and_gradients(model, loss):
    names = trainable(model)
    return loss, dict(zip(names, torch.autograd.grad(loss, list(names.values())), strict=True))


@pytest.mark.parametrize(("family", "config", "keys"), CASES.values(), ids=CASES)
def test_new_adapters_add_nothing_and_saved_ones_are_pefts(tmp_path, family, config, keys):
    base, batch = save_base(tmp_path, family, **config), tokens()
    new = build(tmp_path, peft_config=keys).eval()
    torch.testing.assert_close(new(batch)["loss"], base(**batch).loss)

    folder = save_adapter(tmp_path / "adapter", base, **keys)
    theirs = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(tmp_path), folder, is_trainable=True).eval()
    ours = build(tmp_path, pretrained_lora_id_or_path=folder).eval()
    expected = loss_and_gradients(theirs.get_base_model(), theirs(**batch).loss)
    torch.testing.assert_close(loss_and_gradients(ours.model, ours(batch)["loss"]), expected)
    assert trainable(new).keys() == trainable(ours).keys()


@pytest.mark.parametrize("copies", [["embed_tokens", "lm_head"], ["embed_tokens"], ["lm_head"]])
def test_an_adapter_that_peft_saved_with_new_tokens_loads(tmp_path, copies):
    base, batch = save_base(tmp_path, tie_word_embeddings=True, vocab_size=60), tokens()
    base.resize_token_embeddings(64, mean_resizing=False)
    folder = save_adapter(tmp_path / "adapter", base, modules_to_save=copies)
    keys = {"allow_embedding_resizing": True, "build_keys": {"tokenizer": SimpleNamespace(vocab_size=64)}}
    ours = build(tmp_path, pretrained_lora_id_or_path=folder, **keys).eval()
    torch.testing.assert_close(ours(batch)["loss"], base(**batch).loss)


@pytest.mark.parametrize("init", [True, "gaussian", False])
def test_adapters_start_as_pefts_do_and_follow_the_seed(tmp_path, init):
    keys = {"r": 32, "init_lora_weights": init}
    theirs = trainable(get_peft_model(save_base(tmp_path), LoraConfig(**keys)).get_base_model())
    model = build(tmp_path, peft_config=keys)
    for name, parameter in trainable(model.model).items():
        assert parameter.std().item() == pytest.approx(theirs[name].std().item(), rel=0.15), name
    same, other = (dict(model.initial_tensors(seed)) for seed in (17, 18))
    q, v = (f"model.model.layers.0.self_attn.{layer}_proj.lora_A.default.weight" for layer in "qv")
    assert torch.equal(same[q], model.get_parameter(q))
    assert not torch.equal(same[q], other[q])
    assert not torch.equal(same[q], same[v])


def test_the_checkpoint_has_a_config_that_peft_reads(tmp_path, caplog):
    save_base(tmp_path)
    content = build(tmp_path, meta=True, peft_config={"r": 4, "lora_alpha": 16}).get_metadata()["model"]["peft_config"][
        "content"
    ]
    (tmp_path / "adapter_config.json").write_text(json.dumps(content))
    config = LoraConfig.from_pretrained(tmp_path)
    assert (config.r, repr(config.lora_alpha), config.target_modules) == (4, "16", {"q_proj", "v_proj"})
    assert "tokenizer" not in caplog.text


@pytest.mark.parametrize(
    ("keys", "naming"),
    [
        ({"target_modules": ["q_proj", "v_prj"]}, "`v_proj`"),
        ({"target_modules": "q_proj,v_proj"}, "down_proj"),
        ({"target_modules": ["mlp"]}, "down_proj"),
        ({"modules_to_save": ["lm_haed"]}, "`lm_head`"),
    ],
)
def test_names_that_match_nothing_are_refused(tmp_path, keys, naming):
    config_of("llama").save_pretrained(tmp_path)
    with raises("lora-targets", naming):
        build(tmp_path, meta=True, peft_config=keys)


@pytest.mark.skipif(not IS_5, reason="Only transformers 5 stacks Mixtral's experts.")
def test_stacked_experts_are_refused(tmp_path):
    config_of("mixtral").save_pretrained(tmp_path)
    with raises("lora-targets", "q_proj"):
        build(tmp_path, meta=True, peft_config={"target_modules": ["q_proj", "w2"]})


@pytest.mark.parametrize(
    ("key", "value"),
    [("peft_type", "IA3"), ("use_dora", True), ("init_lora_weights", "pissa"), ("target_modules", "*proj"), ("r", 0)],
)
def test_settings_that_are_refused(key, value):
    with refuses(f"peft_config.{key}"):
        validate(HFConfig, {"pretrained_model_name_or_path": "x", "peft_config": {key: value}})


def test_saved_adapters_that_do_not_fit(tmp_path):
    folder = save_adapter(tmp_path / "adapter", save_base(tmp_path, num_hidden_layers=2))
    with refuses("peft_config"):
        validate(HFConfig, {"pretrained_model_name_or_path": "x", "peft_config": {}, "pretrained_lora_id_or_path": "y"})
    with raises("lora-load", "adapter_config.json"):
        build(tmp_path, pretrained_lora_id_or_path=str(tmp_path))
    for overrides, naming in [({"num_hidden_layers": 1}, "layers.1"), ({"hidden_size": 64}, "[8, 64]")]:
        with raises("lora-load", naming):
            build(tmp_path, pretrained=False, config_overrides=overrides, pretrained_lora_id_or_path=folder)
    path = f"{folder}/adapter_model.safetensors"
    save_file({key: value.clone() for key, value in load_file(path).items() if "1.self_attn.v" not in key}, path)
    with raises("lora-load", "layers.1.self_attn.v_proj"):
        build(tmp_path, pretrained_lora_id_or_path=folder)
    dora = save_adapter(tmp_path / "dora", AutoModelForCausalLM.from_pretrained(tmp_path), use_dora=True)
    with raises("settings", "use_dora"):
        build(tmp_path, pretrained_lora_id_or_path=dora)


def test_settings_that_fit_a_smaller_model(tmp_path):
    folder = save_adapter(tmp_path / "adapter", save_base(tmp_path, num_hidden_layers=2), r=4, layers_to_transform=[1])
    whole = build(tmp_path, meta=True, pretrained_lora_id_or_path=folder)
    keys = {"peft_config": whole.lora.for_any_size(whole.model), "config_overrides": {"num_hidden_layers": 1}}
    shapes = [[it.shape for it in trainable(model).values()] for model in (whole, build(tmp_path, meta=True, **keys))]
    assert shapes[0] == shapes[1]


def test_pefts_unnamed_arrangement(tmp_path):
    base = save_base(tmp_path)
    model = build(tmp_path, peft_config={"modules_to_save": ["lm_head"]}).model
    parts = [part for layer in model.modules() for part in hf_peft.adapter_parts(layer)]
    adapters = {parameter for part in parts for parameter in part.parameters()}
    rest = {hf_peft.plain_name(name) for name, parameter in model.named_parameters() if parameter not in adapters}
    assert rest == base.state_dict().keys()
    assert adapters | {hf_peft.running_module(model.lm_head).weight} == set(trainable(model).values())
    assert [module.weight.requires_grad for module in hf_peft.replaced_modules(model)] == [False]
    layer, seen = model.model.layers[0].self_attn.q_proj, []
    layer.lora_A["default"].register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0].dtype))
    with torch.autocast("cpu", torch.bfloat16):
        layer(torch.ones(1, 32, dtype=torch.bfloat16))
    assert seen == [torch.bfloat16]
