"""Training on examples: packing, the weight of each token, resuming and the rehearsal."""

import os

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM

from composer_ext.cli.trials.rehearse import rehearse
from composer_ext.environment.findings import errors
from composer_ext.train.build import build_trainer
from composer_ext.train.config.load import parse_config
from composer_ext.train.config.model import MPTConfig
from composer_ext.train.data import finetuning as finetuning_module
from composer_ext.train.data import processes
from composer_ext.train.data.examples import Example
from composer_ext.train.data.packing import pack
from composer_ext.train.models.build import build_model
from tests.environment.machines import only
from tests.expect import raises
from tests.ranks import run_ranks
from tests.train.data.chats import GEMMA, chat, finetuning, marked, save_chat_tokenizer, write_rows
from tests.train.data.loaders import batches
from tests.train.models.small_hf import config_of, from_config
from tests.train.small import small

NO = -100
# Packed, these take four samples of 16 tokens. Their answers differ widely in length.
PAIRS = [("a", "bcdefghijklmn"), ("opqrstuvw", "x"), ("yz", "ABC"), ("DEFGH", "IJKLMNO"), ("P", "Q"), ("RST", "U")]
PAIRS += [("VW", "XYZ"), ("0", "1")]


@pytest.fixture
def pairs(tmp_path):
    return write_rows(tmp_path / "a.jsonl", [{"prompt": prompt, "response": answer} for prompt, answer in PAIRS])


@given(st.lists(st.integers(1, 20), max_size=40), st.integers(1, 20))
def test_packing_keeps_every_example_whole_and_leaves_little_room(sizes, most):
    rows = list(pack((Example(np.full(size, at), None) for at, size in enumerate(sizes)), 20, most))
    assert sorted((it.ids[0], len(it.ids)) for row in rows for it in row) == list(enumerate(sizes))
    used = [sum(len(it.ids) for it in row) for row in rows]
    assert all(len(row) <= most and size <= 20 for row, size in zip(rows, used, strict=True))
    assert sum(size <= 10 and len(row) < most for row, size in zip(rows, used, strict=True)) <= 1


def test_a_packed_batch(tmp_path):
    rows = [{"prompt": "", "response": "a"}, {"prompt": "bc", "response": "d"}, {"prompt": "", "response": "e"}]
    path = write_rows(tmp_path / "a.jsonl", rows)
    (batch,) = batches(finetuning(path, length=10, packing_ratio="auto"))
    assert {key: np.array(value)[0].tolist() for key, value in batch.items()} == {
        "input_ids": [97, 0, 98, 99, 100, 0, 101, 0, 0, 0],
        "labels": [NO, 0, NO, NO, 100, 0, NO, 0, NO, NO],
        "sequence_id": [0, 0, 1, 1, 1, 1, 2, 2, 2, 2],
        "position_ids": [0, 1, 0, 1, 2, 3, 0, 1, 2, 3],
        "lengths": 8,
        "target_counts": 4,
    }
    assert marked(finetuning(path, length=10, packing_ratio=2)) == ["a[\0]bc[d\0]", "e[\0]"]


@pytest.mark.parametrize("family", ["mpt", "llama", "gpt2"])
def test_packed_equals_unpacked(tmp_path, pairs, family):
    if family == "mpt":
        model = build_model(MPTConfig(d_model=16, n_heads=2, n_layers=1, max_seq_len=16, vocab_size=128), meta=False)
    else:
        model = from_config(tmp_path / "model", family, {"vocab_size": 128, "initializer_range": 0.3}).eval()
    results = []
    for size, ratio in ((8, None), (4, "auto")):
        (batch,) = batches(finetuning(pairs, length=16, batch=size, packing_ratio=ratio))
        loss = model(batch)["loss"]
        results.append([loss, *torch.autograd.grad(loss, list(model.parameters()))])
    torch.testing.assert_close(*results, rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize(("kind", "ratio"), [("longrope", None), ("longrope", 2), ("dynamic", None)])
def test_padding_does_not_turn_on_the_rotary_frequencies_for_long_rows(tmp_path, kind, ratio):
    scaling = {"type": kind, "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
    family, keys = "phi3", {"rope_scaling": scaling, "original_max_position_embeddings": 8}
    if kind == "dynamic":
        family, keys = "llama", {"rope_scaling": {"type": kind, "factor": 9.0}, "max_position_embeddings": 8}
    model = from_config(tmp_path / "model", family, keys | {"vocab_size": 128, "initializer_range": 0.3}).eval()
    for prompt in ("ab", "abcdefghij"):
        path = write_rows(tmp_path / f"{prompt}.jsonl", [{"prompt": prompt, "response": "xyz"}] * (ratio or 1))
        (batch,) = batches(finetuning(path, length=32, packing_ratio=ratio))
        alone = {key: batch[key][:, : len(prompt) + 4].clone() for key in ("input_ids", "labels")}
        expected = model.model(**alone).loss
        torch.testing.assert_close(model(batch)["loss"], expected)


def run_settings(folder, size, dataset, **more):
    return {
        "max_seq_len": 16,
        "model": {"name": "hf_causal_lm", "pretrained_model_name_or_path": str(folder / "model")},
        "tokenizer": {"name": "bytes"},
        "train_loader": {"name": "finetuning", "dataset": {"local": str(folder / "a.jsonl"), **dataset}},
        "optimizer": {"name": "decoupled_sgdw", "lr": 1.0, "weight_decay": 0},
        "scheduler": {"name": "constant_with_warmup", "t_warmup": "0ba"},
        "max_duration": "1ba",
        "global_train_batch_size": size,
        "device_train_microbatch_size": 1,
        "precision": "fp32",
        "log_to_console": False,
    } | more


def trained(settings):
    trainer = build_trainer(parse_config(settings))
    trainer.fit()
    trainer.close()
    return list(trainer.state.model.parameters()), trainer.state.total_loss_dict["loss/train/total"]


def one_step_each_way(folder, cache):
    os.environ["COMPOSER_EXT_CACHE"] = cache
    return [trained(run_settings(folder, *way)) for way in ((8, {}), (4, {"packing_ratio": "auto"}))]


@pytest.fixture
def plain(tmp_path):
    model = AutoModelForCausalLM.from_config(config_of("llama", vocab_size=128, pad_token_id=None))
    model.save_pretrained(tmp_path / "model")
    return model


def test_every_learnt_token_weighs_alike_across_microbatches_and_ranks(tmp_path, pairs, plain):
    ids, labels = torch.zeros(8, 16, dtype=torch.long), torch.full((8, 16), NO)
    for row, (prompt, answer) in enumerate(PAIRS):
        whole = torch.tensor(list(f"{prompt}{answer}\0".encode()))
        ids[row, : len(whole)], labels[row, len(prompt) : len(whole)] = whole, whole[len(prompt) :]
    loss = torch.nn.functional.cross_entropy(plain(ids).logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())
    loss.backward()
    torch.optim.SGD(plain.parameters(), lr=1).step()

    arguments = (tmp_path, os.environ["COMPOSER_EXT_CACHE"])
    for ways in (one_step_each_way(*arguments), *run_ranks(2, one_step_each_way, *arguments)):
        for result in ways:
            torch.testing.assert_close(result, (list(plain.parameters()), loss.item()), rtol=1e-5, atol=1e-6)


def test_a_packed_run_resumes_exactly_even_without_its_cache(tmp_path, pairs, plain, monkeypatch):
    settings = run_settings(tmp_path, 1, {"packing_ratio": "auto", "shuffle": True}, max_duration="6ba")
    whole = trained(settings | {"save_folder": "saves", "save_interval": "3ba", "save_filename": "{batch}.pt"})
    monkeypatch.setenv("COMPOSER_EXT_CACHE", str(tmp_path / "another node"))
    torch.testing.assert_close(trained(settings | {"load_path": "saves/3.pt"}), whole, rtol=0, atol=0)


def test_an_end_of_text_token_inside_an_example_does_not_divide_it(tmp_path):
    path = write_rows(tmp_path / "a.jsonl", [{"input_ids": [1, 0, 2], "labels": [NO, NO, 2]}] * 4)
    loader = f"train_loader={{name: finetuning, dataset: {{local: {path}}}}}"
    config = small(
        loader, "train_loader.dataset.split=null", "eval_loader=null", "model.attn_config.attn_uses_sequence_id=true"
    )
    trainer = build_trainer(config)
    assert not next(iter(trainer.state.train_dataloader))["sequence_id"].any()
    trainer.close()


def test_all_cores_give_what_one_gives(tmp_path, monkeypatch):
    rows = [{"prompt": "?", "response": str(number)} for number in range(30)]
    monkeypatch.setattr(finetuning_module, "_JOB_ROWS", 2)
    monkeypatch.setattr(processes, "_cores", lambda: 2)
    assert len(set(processes.on_all_cores(lambda _: os.getpid(), range(6))) - {os.getpid()}) == 2
    assert marked(finetuning(write_rows(tmp_path / "a.jsonl", rows))) == [f"?[{number}\0]" for number in range(30)]
    with raises("row-not-example", naming="line 31"):
        finetuning(write_rows(tmp_path / "a.jsonl", [*rows, {}]))


def test_the_rehearsal_marks_an_example_at_its_real_length(tmp_path):
    folder = save_chat_tokenizer(tmp_path / "tokenizer", GEMMA)
    path = write_rows(tmp_path / "a.jsonl", [chat("#" * 80, "Paris"), chat("a")])
    loader = ("train_loader.name=finetuning", "train_loader.dataset.packing_ratio=auto", "eval_loader=null")
    config = small(
        *loader, f"variables.data_local={path}", f"tokenizer.name={folder}", "max_seq_len=128", "model.vocab_size=304"
    )
    findings = rehearse(config, config.fp8_ckpt)
    assert errors(findings) == []
    assert only("rehearsal-example", findings).message.endswith(
        rf"<s><turn>user\n{'#' * 80}</turn>\n<turn>model\n⟦Paris</turn>⟧"
    )
    assert any(f"{path}, line 2" in found.message and "[answers-missing]" in found.message for found in findings)
