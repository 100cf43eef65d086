"""Our tensors to Hugging Face's files and back, held against transformers' own saving and loading."""

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

from composer_ext.train.models.hf_adapter import HFAdapter
from tests.expect import raises
from tests.memory import peak_bytes
from tests.train.models.small import tokens
from tests.train.models.small_hf import SIZES, build, config_of, from_config

KINDS = {
    "dense": ("llama", {}),
    "tied": ("llama", {"tie_word_embeddings": True}),
    "experts": ("mixtral", {"num_local_experts": 12}),
}


def saved(folder, family="llama", **keys):
    AutoModelForCausalLM.from_config(config_of(family, **keys)).save_pretrained(folder)
    return folder / "model.safetensors"


def write(tensors, path):
    save_file({key: tensor.contiguous().clone() for key, tensor in tensors.items()}, path, {"format": "pt"})


@pytest.mark.parametrize(("family", "keys"), KINDS.values(), ids=KINDS)
def test_to_files_and_back(tmp_path, family, keys):
    ours, ids = from_config(tmp_path, family, keys).eval(), tokens()["input_ids"]
    adapter, state = HFAdapter(build(tmp_path, meta=True).model), ours.model.state_dict()
    files = {}
    for name, tensor in state.items():
        files |= adapter.to_files({name: tensor})
    assert files.keys() == load_file(saved(tmp_path / "theirs", family, **keys)).keys()
    assert files.keys() == {key for keys in adapter.file_keys().values() for key in keys}
    write(files, tmp_path / "model.safetensors")

    theirs = AutoModelForCausalLM.from_pretrained(tmp_path)
    torch.testing.assert_close(theirs(ids).logits, ours({"input_ids": ids})["logits"])
    torch.testing.assert_close(build(tmp_path).model.state_dict(), state, rtol=0, atol=0)


def test_neither_direction_holds_the_whole_model(tmp_path):
    config = config_of("mixtral", num_hidden_layers=8, num_local_experts=4)
    # The profiler counts a mapped file whole, so the files are small.
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path, max_shard_size="20KB")
    model = build(tmp_path, meta=True)
    adapter, state = HFAdapter(model.model), model.model.state_dict()

    def there_and_back():
        for name, tensor in model.initial_tensors(0):
            if name.removeprefix("model.") in state:
                assert adapter.to_files({name.removeprefix("model."): tensor})

    assert 0 < peak_bytes(there_and_back) < sum(tensor.nbytes for tensor in state.values()) / 3


def test_a_missing_expert_is_named_as_the_files_name_it(tmp_path):
    path, key = saved(tmp_path, "mixtral"), "model.layers.0.block_sparse_moe.experts.3.w3.weight"
    write({other: tensor for other, tensor in load_file(path).items() if other != key}, path)
    with raises("weights-mismatch", naming=key):
        build(tmp_path)


def test_files_with_the_models_own_names_or_a_tied_weights_other_name(tmp_path):
    state = from_config(tmp_path, "mixtral", {"tie_word_embeddings": True}).model.state_dict()
    write({name: value for name, value in state.items() if "embed_tokens" not in name}, tmp_path / "model.safetensors")
    torch.testing.assert_close(build(tmp_path).model.state_dict(), state, rtol=0, atol=0)


def test_older_names_of_a_norms_weights(tmp_path):
    path = saved(tmp_path, "bert", is_decoder=True)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
    write({key.replace("LayerNorm.weight", "LayerNorm.gamma"): value for key, value in load_file(path).items()}, path)
    torch.testing.assert_close(build(tmp_path).model.state_dict(), expected, rtol=0, atol=0)


def test_a_multimodal_model_whose_modules_have_moved(tmp_path):
    text = SIZES | {"intermediate_size": 48, "num_key_value_heads": 2, "head_dim": 16}
    vision = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = AutoConfig.for_model("gemma3", text_config=text, vision_config=vision | {"image_size": 32})
    model = AutoModelForCausalLM.from_config(config)
    model.save_pretrained(tmp_path)
    ours = build(tmp_path).model
    torch.testing.assert_close(ours.state_dict(), model.state_dict(), rtol=0, atol=0)
    keys = HFAdapter(ours).to_files(ours.state_dict()).keys()
    assert keys == load_file(tmp_path / "model.safetensors").keys()


@pytest.mark.parametrize(
    ("name", "id"),
    [
        ("model.safetensors", "weights-unreadable"),
        ("pytorch_model.bin", "weights-unreadable"),
        ("model.safetensors.index.json", "weights-missing"),
    ],
)
def test_a_file_that_is_not_weights(tmp_path, name, id):
    config_of("llama").save_pretrained(tmp_path)
    (tmp_path / name).write_text("version 1\nsize 269060552\n")
    with raises(id, naming=name):
        build(tmp_path)


def test_a_model_in_the_home_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    expected = load_file(saved(tmp_path / "mine"))["lm_head.weight"]
    assert torch.equal(build("~/mine").model.lm_head.weight, expected)
