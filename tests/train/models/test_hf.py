import copy
import json

import pytest
import torch
import transformers
from composer import Trainer
from torch.utils.data import DataLoader
from transformers import AutoModelForCausalLM

from composer_ext.compat.hf import IN_FP32
from composer_ext.core.validation import validate
from composer_ext.train.config.model import HFConfig
from tests.expect import raises, refuses, warns
from tests.memory import peak_bytes
from tests.train.models.small import tokens
from tests.train.models.small_hf import SIZES, build, config_of, from_config


def tensors_of(model):
    return dict(model.named_parameters()) | dict(model.named_buffers())


def test_generation_and_copies_still_work(tmp_path):
    model, batch = from_config(tmp_path), tokens()
    generated = model.model.generate(batch["input_ids"], max_new_tokens=1, do_sample=False)
    assert torch.equal(generated[:, -1], model({"input_ids": batch["input_ids"]})["logits"][:, -1].argmax(-1))
    copy.deepcopy(model)(batch)["loss"].backward()
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("family", ["gpt2", "gemma", "llama", "mixtral"])
def test_random_weights_start_as_the_models_own_code_starts_them(tmp_path, family):
    keys = {"hidden_size": 128, "num_hidden_layers": 2}
    model = from_config(tmp_path, family, keys)
    ours, theirs = tensors_of(model.model), tensors_of(AutoModelForCausalLM.from_config(config_of(family, **keys)))
    assert ours.keys() == theirs.keys()  # and so tied alike
    for name, expected in theirs.items():
        if isinstance(expected, torch.nn.Parameter) and expected.ndim >= 2:
            assert ours[name].std().item() == pytest.approx(expected.std().item(), rel=0.08), name
        else:
            assert torch.equal(ours[name], expected), name
    corners = [value[1, :4].tolist() for value in model.parameters() if value.ndim == 2]
    assert len(set(map(tuple, corners))) == len(corners)
    on_meta = build(tmp_path, pretrained=False, meta=True)
    assert all(tensor.is_meta for tensor in tensors_of(on_meta).values())
    torch.testing.assert_close(dict(on_meta.initial_tensors(17)), tensors_of(model), rtol=0, atol=0)


def test_random_initialisation_never_holds_the_whole_model(tmp_path):
    model = from_config(tmp_path, config_keys={"num_hidden_layers": 8}, meta=True)
    peak = peak_bytes(lambda: [name for name, _ in model.initial_tensors(0)])
    assert peak < sum(parameter.nbytes for parameter in model.parameters()) / 3


@pytest.mark.parametrize(
    "saving", [{}, {"max_shard_size": "8KB"}, {"safe_serialization": False}], ids=["one file", "shards", "pickle"]
)
@pytest.mark.parametrize("family", ["gpt2", "llama"])
def test_pretrained_weights_are_those_that_transformers_loads(tmp_path, family, saving):
    model = AutoModelForCausalLM.from_config(config_of(family)).bfloat16()
    (model.base_model if family == "gpt2" else model).save_pretrained(tmp_path, **saving)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, **IN_FP32)
    torch.testing.assert_close(tensors_of(build(tmp_path).model), tensors_of(expected), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("mixtral", {"num_local_experts": 12}),
        ("qwen3_moe", {"num_experts": 12, "moe_intermediate_size": 8}),
        ("gpt_neox", {}),
    ],
)
def test_tensors_that_transformers_renames_or_stacks_as_it_loads(tmp_path, family, keys):
    AutoModelForCausalLM.from_config(config_of(family, **keys)).save_pretrained(tmp_path, max_shard_size="20KB")
    expected = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(tensors_of(build(tmp_path).model), tensors_of(expected), rtol=0, atol=0)


def test_a_state_space_model_that_assigns_to_its_parameters_data(tmp_path):
    keys = {"mamba_n_heads": 4, "mamba_d_head": 16, "mamba_d_state": 4, "mamba_chunk_size": 4, "num_hidden_layers": 2}
    saved = AutoModelForCausalLM.from_config(config_of("bamba", attn_layer_indices=[1], **keys))
    saved.save_pretrained(tmp_path)
    torch.testing.assert_close(build(tmp_path).model.state_dict(), saved.state_dict(), rtol=0, atol=0)


def test_weights_are_read_only_when_needed(tmp_path):
    config_of("llama").save_pretrained(tmp_path)
    assert build(tmp_path, meta=True).vocab_size == 64
    assert build(tmp_path, build_keys={"weights": False})(tokens())["loss"].isfinite()
    with raises("weights-missing"):
        build(tmp_path)


@pytest.mark.parametrize(
    ("overrides", "id", "naming"),
    [
        ({"num_hidden_layers": 2}, "weights-mismatch", "model.layers.1"),
        ({"vocab_size": 80}, "weights-mismatch", "[80, 32]"),
        ({"num_hiden_layers": 2}, "config-override-unknown", "`num_hidden_layers`"),
    ],
)
def test_overrides_that_cannot_hold_are_refused(tmp_path, overrides, id, naming):
    AutoModelForCausalLM.from_config(config_of("llama")).save_pretrained(tmp_path)
    with raises(id, naming):
        build(tmp_path, config_overrides=overrides)


def test_the_embedding_grows_to_the_tokenizer_when_allowed(tmp_path):
    saved = AutoModelForCausalLM.from_config(config_of("llama"))
    saved.save_pretrained(tmp_path)
    with warns("embedding-resized", naming="70"):
        tokenizer = transformers.PretrainedConfig(vocab_size=70)
        model = build(tmp_path, allow_embedding_resizing=True, build_keys={"tokenizer": tokenizer})
    assert model.vocab_size == len(model.model.lm_head.weight) == 70
    assert torch.equal(model.model.lm_head.weight[:64], saved.lm_head.weight)


def test_a_repositorys_code_runs_only_when_the_yaml_and_the_environment_ask(tmp_path, monkeypatch):
    ran = tmp_path / "ran"
    (tmp_path / "own.py").write_text(
        f"import transformers\nopen({str(ran)!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    (tmp_path / "config.json").write_text(json.dumps(SIZES | {"model_type": "own", "auto_map": classes}))
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.syspath_prepend(tmp_path / "modules")
    with raises("model-load", naming="model.trust_remote_code=true"):
        build(tmp_path, pretrained=False)
    with refuses("trust_remote_code", naming="COMPOSER_EXT_TRUST_REMOTE_CODE=1"):
        validate(HFConfig, {"pretrained_model_name_or_path": str(tmp_path), "trust_remote_code": True})
    assert not ran.exists()
    monkeypatch.setenv("COMPOSER_EXT_TRUST_REMOTE_CODE", "1")
    assert "on all logits" in build(tmp_path, pretrained=False, trust_remote_code=True).describe()["loss"]
    assert ran.exists()


def test_it_trains_evaluates_and_saves_in_composers_trainer(tmp_path):
    model, batch = from_config(tmp_path), tokens()
    loader = DataLoader([{"input_ids": row, "labels": row} for row in batch["input_ids"]], 2)
    before = model.model(**batch).loss.item()
    trainer = Trainer(
        model=model,
        train_dataloader=loader,
        eval_dataloader=loader,
        optimizers=torch.optim.SGD(model.parameters(), lr=0.5),
        max_duration="2ep",
        save_folder=str(tmp_path / "run"),
        device="cpu",
        progress_bar=False,
    )
    trainer.fit()
    after = model.model(**batch).loss.item()
    assert trainer.state.eval_metric_values["LanguageCrossEntropy"].item() == pytest.approx(after)
    assert after < before
    saved = torch.load(tmp_path / "run/latest-rank0.pt", weights_only=False)["state"]
    assert saved["integrations"]["huggingface"]["model"]["config"]["content"]["model_type"] == "llama"
