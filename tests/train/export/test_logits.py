"""What plain transformers and peft load computes what was trained."""

import json
import os
from pathlib import Path

import pytest
import tokenizers
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from composer_ext.train.export import writing
from composer_ext.train.export.in_run import export_now
from composer_ext.train.run import run
from tests.expect import raises, warns
from tests.memory import peak_bytes
from tests.ranks import run_ranks
from tests.train.data.chats import GEMMA, chat, save_chat_tokenizer, write_rows
from tests.train.export.runs import (
    EXPERTS,
    LORA,
    assert_same_logits,
    config_for,
    export,
    load,
    logits_of,
    save_base,
    train,
)


@pytest.mark.parametrize(
    ("family", "keys"),
    [("llama", {"tie_word_embeddings": True}), ("gpt2", {}), ("qwen3_moe", EXPERTS), ("mixtral", {})],
)
def test_a_full_checkpoint_exports_without_its_base_model(family, keys, monkeypatch):
    monkeypatch.setattr(writing, "_SMALLEST_SHARD", 1)
    logits = train(*save_base("base", family, **keys), "save_folder=saved")
    Path("base").rename("moved")
    export("saved", "out")
    model = load("out")
    assert_same_logits(model, logits)
    assert model.config.use_cache and not getattr(model.config, "output_router_logits", False)
    # The files have the keys that transformers itself writes: a tied weight once, and each expert apart.
    index = json.loads(Path("out/model.safetensors.index.json").read_text())["weight_map"]
    assert index.keys() == load_file("moved/model.safetensors").keys() and len(set(index.values())) > 2
    assert len({file.stat().st_mode for file in Path("out").iterdir()}) == 1


@pytest.mark.parametrize(
    ("family", "adapters"),
    [
        ("llama", "target_modules: [q_proj, down_proj], use_rslora: true, rank_pattern: {down_proj: 3}"),
        ("llama", "target_modules: [up_proj, down_proj], alpha_pattern: {mlp.down_proj: 12, '.*_proj': 3}"),
        ("llama", "target_modules: [embed_tokens, v_proj]"),
        ("llama", "target_modules: [lm_head]"),
        ("llama", "target_modules: [v_proj], modules_to_save: [lm_head, norm]"),
        ("gpt2", "target_modules: [c_proj], fan_in_fan_out: true, bias: all"),
    ],
)
def test_lora_exports_merged_or_alone(family, adapters):
    base = save_base("base", family, tie_word_embeddings=True)
    logits = train(*base, f"model.peft_config={{r: 2, lora_alpha: 6, {adapters}}}", "save_folder=saved")
    with pytest.raises(AssertionError):
        assert_same_logits(load("base"), logits, 1e-2)
    export("saved", "merged")
    assert_same_logits(load("merged"), logits)
    export("saved", "alone", "--adapter")
    assert_same_logits(PeftModel.from_pretrained(load("base"), "alone"), logits)
    assert not Path("alone/config.json").exists() and Path("alone/tokenizer.json").exists()


def test_adapters_of_a_changed_base_model_are_exported_with_a_warning():
    train(*save_base("base"), LORA, "model.pretrained=false", "save_folder=saved")
    with warns("adapter-base-changed", naming="model.pretrained"):
        export("saved", "alone", "--adapter")


def test_a_saved_adapter_that_brings_its_own_frozen_embedding_changes_the_base_model(recwarn):
    base = save_base("base")
    adapted = get_peft_model(load("base"), LoraConfig(target_modules=["q_proj"], modules_to_save=["lm_head"]))
    for name, with_embedding in (("plain", False), ("more", True)):
        adapted.save_pretrained(name, save_embedding_layers=with_embedding)
        train(*base, f"model.pretrained_lora_id_or_path={name}", f"save_folder={name}/saved")
    export("plain/saved", "plain/alone", "--adapter")
    assert not [it for it in recwarn if "adapter-base-changed" in str(it.message)]
    with warns("adapter-base-changed", naming="model.pretrained_lora_id_or_path"):
        export("more/saved", "more/alone", "--adapter")


def chats_with_a_new_token():
    """The overrides for a base model that gets a template, whose answers end in a token that it did not have."""
    size = len(AutoTokenizer.from_pretrained(save_chat_tokenizer(Path("tokenizer"), None)))
    write_rows(Path("chats.jsonl"), [chat("France" * (number % 3 + 1), "Paris") for number in range(12)])
    keywords = {"chat_template": GEMMA.replace("</turn>", "<end>"), "additional_special_tokens": ["<end>"]}
    return (
        *save_base("plain", vocab_size=size, tie_word_embeddings=True, eos_token_id=1),
        *(
            "tokenizer.name=tokenizer",
            f"tokenizer.kwargs={json.dumps(keywords)}",
            "model.allow_embedding_resizing=true",
        ),
        *("train_loader=null", "train_loader={name: finetuning, dataset: {local: chats.jsonl, packing_ratio: auto}}"),
        *("max_seq_len=48", "device_train_microbatch_size=1", LORA),
    )


def test_a_base_model_learns_a_new_template_and_generation_stops_where_its_answers_do(recwarn):
    overrides = chats_with_a_new_token()
    with warns("new-tokens-frozen", naming="modules_to_save=[embed_tokens,lm_head]"):
        train(*overrides)
    train(
        *overrides, "model.peft_config.modules_to_save=[embed_tokens,lm_head]", "max_duration=30ba", "save_folder=run"
    )
    assert not [it for it in recwarn if "new-tokens-frozen" in str(it.message)]
    export("run", "out")
    tokenizer = AutoTokenizer.from_pretrained("out")
    text = tokenizer.apply_chat_template(chat("France")["messages"], add_generation_prompt=True, tokenize=False)
    prompt = tokenizer(text, add_special_tokens=False, return_tensors="pt")["input_ids"]
    assert tokenizer.decode(load("out").generate(prompt, max_new_tokens=9)[0]) == f"{text}Paris<end>"


def test_a_run_without_lora_is_adapted_through_its_export_and_never_loaded_in_part():
    base = save_base("base")
    logits = train(*base, "save_folder=saved")
    for strict in (True, False):
        with raises("checkpoint-other-adapters", naming="composer-ext export"):
            train(*base, LORA, *_only_weights("saved/latest-rank0.pt", strict))
    export("saved/latest-rank0.pt", "out")
    adapted = train(*base, LORA, "model.pretrained_model_name_or_path=out", "optimizer.lr=1e-12")
    torch.testing.assert_close(adapted, logits)


def _only_weights(path, strict):
    return f"load_path={path}", "load_weights_only=true", f"load_strict_model_weights={strict}"


def _sharded_runs(folder, cases):
    os.chdir(folder)
    logits = {}
    for name, overrides in cases.items():
        callback = f"callbacks.hf_checkpointer={{save_folder: {name}, save_interval: 1ba}}"
        config = config_for(*overrides, callback, f"save_folder={name}/saved", fp8=name == "fp8")
        logits[name] = logits_of(run(config).state.model)
    # The description is no part of a run's state, and a resume does not ask for it.
    resumed = run(config_for(*cases["mpt"], "save_folder=mpt/saved", "autoresume=true"))
    assert torch.equal(logits_of(resumed.state.model), logits["mpt"])

    resumed = run(config_for(*cases["chats"], "load_path=chats/saved/ep0-ba1"))
    assert torch.equal(logits_of(resumed.state.model), logits["chats"])
    for path in ("tied/saved/ep0-ba2", "full/saved/ep0-ba2-rank0.pt"):
        with raises("checkpoint-other-adapters"):
            run(config_for(*cases["lora"], *_only_weights(path, strict=False)))

    writing._SMALLEST_SHARD = 1
    callback = "callbacks.hf_checkpointer={save_folder: deep, save_interval: 1ba}"
    state = run(config_for(*cases["mpt"], "model.n_layers=8", callback, "only_hf_checkpoint=true")).state
    size = sum(parameter.numel() * 4 for parameter in state.model.parameters())
    assert 0 < peak_bytes(lambda: export_now(state)) < size / 2

    # Only rank 0 writes. Its failure reaches both, and neither is left waiting.
    with raises("export-exists"):
        run(
            config_for(*cases["mpt"], "callbacks.hf_checkpointer={save_folder: mpt, save_interval: 1ba, overwrite: no}")
        )
    return logits


@pytest.mark.slow
def test_sharded_runs_export_from_their_checkpoints_and_as_they_train(tmp_path):
    sharded = ("fsdp_config.state_dict_type=sharded", "model.init_device=meta")
    llama = save_base("llama", tie_word_embeddings=True, vocab_size=257)  # Its shards are uneven.
    cases = {
        "mpt": sharded,
        "tied": (*llama, *sharded, "save_weights_only=true"),
        "experts": (*save_base("moe", "qwen3_moe", **EXPERTS), *sharded, "save_in_background=true"),
        "lora": (*llama, LORA, *sharded),
        "chats": (
            *chats_with_a_new_token(),
            "model.peft_config.modules_to_save=[lm_head]",
            "save_interval=1ba",
            *sharded,
        ),
        "full": (*llama, "fsdp_config.state_dict_type=full"),
        "ddp": llama,
        "fp8": (*sharded, "algorithms.fp8_ckpt.fp8.all_gather=true"),
    }
    for name, logits in run_ranks(2, _sharded_runs, tmp_path, cases)[0].items():
        export(f"{name}/saved", f"{name}/out")
        if name == "chats":  # Its adapters alone would need a base model that has grown.
            assert_same_logits(load("chats/out"), logits)
            continue
        during = f"{name}/huggingface/ba2"
        models = (
            load(f"{name}/out"),
            PeftModel.from_pretrained(load("llama"), during) if name == "lora" else load(during),
        )
        for model in models:
            assert_same_logits(model, logits, 0.2 if name == "fp8" else 2e-5)  # That run's logits came through FP8.
        if name != "lora":
            torch.testing.assert_close(*(model.state_dict() for model in models), rtol=0, atol=0)


def test_the_bytes_tokenizer_exports_and_the_model_generates():
    train("save_folder=saved")
    export("saved", "out", "--precision", "bfloat16")
    tokenizer, text = AutoTokenizer.from_pretrained("out"), "".join(map(chr, range(1, 400))) + " 東京 .\n\0"
    assert tokenizer(text)["input_ids"] == list(text.encode()) and tokenizer.decode(list(text.encode())) == text
    model = load("out")
    assert model.generation_config.eos_token_id == tokenizer.eos_token_id == 0
    assert model.generate(**tokenizer("To be", return_tensors="pt"), min_new_tokens=3, max_new_tokens=3).shape == (1, 8)
    assert {tensor.dtype for tensor in load_file("out/model.safetensors").values()} == {torch.bfloat16}


def test_the_tokenizer_its_template_and_the_generation_config_come_from_the_checkpoint():
    train("only_hf_checkpoint=true", "callbacks.hf_checkpointer={save_folder: ., save_interval: 1ba}")
    base = save_base("base")
    Path("base/generation_config.json").write_text(
        '{"eos_token_id": [7], "do_sample": true, "temperature": 0.6}', "utf-8-sig"
    )
    keywords = "tokenizer.kwargs={chat_template: '<{{ messages[0].content }}>', token: hf_secret}"
    train(*base, "tokenizer.name=huggingface/ba0", keywords, "save_folder=saved")
    Path("huggingface").rename("gone")
    export("saved", "out")
    chat = [{"role": "user", "content": "hi"}]
    assert AutoTokenizer.from_pretrained("out").apply_chat_template(chat, tokenize=False) == "<hi>"
    generation = load("out").generation_config
    assert (generation.eos_token_id, generation.temperature) == ([7, 0], 0.6) and generation.use_cache is not False
    assert not any(b"hf_secret" in file.read_bytes() for file in Path("out").iterdir())


@pytest.mark.parametrize("family", ["llama", "qwen2"])
def test_an_export_warns_where_transformers_would_give_it_another_tokenizer(family, recwarn):
    """transformers 5 gives every Qwen2 the tokenizer of Qwen2, which splits numbers into digits."""
    trained = tokenizers.ByteLevelBPETokenizer()
    trained.train_from_iterator(["in 2048 " * 4], 300, special_tokens=["</s>"], show_progress=False)
    PreTrainedTokenizerFast(tokenizer_object=trained._tokenizer, eos_token="</s>").save_pretrained("words")
    train(*save_base("base", family, vocab_size=300), "tokenizer.name=words", "save_folder=saved")
    export("saved", "out")
    ids = trained.encode("in 2048").ids
    replaced = AutoTokenizer.from_pretrained("out")("in 2048")["input_ids"] != ids
    assert replaced == (family == "qwen2" and not transformers.__version__.startswith("4."))
    assert any("[tokenizer-rebuilt]" in str(it.message) for it in recwarn) == replaced
    assert PreTrainedTokenizerFast.from_pretrained("out")("in 2048")["input_ids"] == ids


def test_an_unreadable_generation_config_gets_a_warning():
    base = save_base("base", eos_token_id=9)
    Path("base/generation_config.json").write_text("{")
    with warns("generation-config-unreadable"):
        train(*base, "save_folder=saved", "only_composer_checkpoint=true")
    export("saved", "out")
    assert load("out").generation_config.eos_token_id == [9, 0]


@pytest.mark.parametrize("name", ["mpt", "lora-experts"])
def test_a_kept_description_exports(name):
    """Written under transformers 4, whose experts are apart where 5 stacks them."""
    for kept in Path(__file__).parent.glob(f"kept/*/{name}.pt"):
        export(kept, kept.parent.name)
        assert_same_logits(load(kept.parent.name), load_file(kept.with_suffix(".safetensors"))["logits"])
    assert Path("1/tokenizer.json").exists()
