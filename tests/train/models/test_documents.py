"""Packed documents: each gets the logits that it gets alone, or the model is refused."""

import pytest
import torch
from transformers import AutoConfig

from composer_ext.compat.tracing import FakeTensorMode
from composer_ext.planner.fakes import storageless_copy
from composer_ext.train.models.hf_documents import positions_in_documents
from tests.expect import raises
from tests.train.models.kernels import on_machine
from tests.train.models.small import each_alone, mpt, tokens, with_documents
from tests.train.models.small_hf import build, from_config

TEXT = with_documents({"input_ids": tokens()["input_ids"]})
EXAMPLES = TEXT | {"position_ids": positions_in_documents(TEXT["sequence_id"])}


def alone(model):
    return each_alone(lambda ids: model({"input_ids": ids})["logits"], TEXT)


def test_positions_restart_with_each_document():
    assert positions_in_documents(torch.tensor([[4, 4, 4, 5, 0, 0]])).tolist() == [[0, 1, 2, 0, 0, 1]]


@pytest.mark.parametrize("attention", [{}, {"rope": True}, {"alibi": True, "sliding_window_size": 2}])
def test_mpt_keeps_packed_examples_apart_and_text_only_if_asked(attention):
    model = mpt(attn_config=attention)
    torch.testing.assert_close(model(EXAMPLES)["logits"], alone(model), rtol=1e-4, atol=1e-4)
    assert torch.equal(model(TEXT)["logits"], model({"input_ids": TEXT["input_ids"]})["logits"])


def test_mpt_takes_a_kernel_for_documents_once_it_meets_packed_examples(monkeypatch):
    on_machine(monkeypatch)
    model = mpt(attn_config={"attn_impl": "auto"})
    model(EXAMPLES)
    assert model.model.transformer.choice.kernel == "FA2"


@pytest.mark.parametrize(
    ("family", "keys", "attention"),
    [("gpt2", {}, None), ("gptj", {}, None), ("llama", {}, "eager"), ("mistral", {"sliding_window": 3}, "sdpa")],
)
def test_a_model_with_its_own_attention_keeps_documents_apart(tmp_path, family, keys, attention):
    model = from_config(tmp_path, family, keys | {"initializer_range": 0.2}, attn_implementation=attention).eval()
    for batch in (TEXT, EXAMPLES):
        torch.testing.assert_close(model(batch)["logits"], alone(model), rtol=1e-4, atol=1e-4)
    assert "dense mask" in model.describe()["attention"]


@pytest.mark.parametrize(
    ("family", "keys"),
    [
        ("mamba", {}),
        ("bloom", {}),
        # A hybrid, whose attention layers alone would keep them apart.
        ("jamba", {"num_hidden_layers": 6, "attn_layer_period": 2, "attn_layer_offset": 0, "use_mamba_kernels": False}),
    ],
)
def test_a_model_whose_documents_would_meet_is_refused(tmp_path, family, keys):
    model = from_config(tmp_path, family, keys, meta=True)
    with raises("documents-not-apart", naming="eos_token_id"):
        model.keep_documents_apart()


def test_the_trial_needs_no_weights_and_draws_no_random_number(tmp_path):
    AutoConfig.for_model("gpt2", n_embd=16384, n_head=128, n_layer=3, vocab_size=1000).save_pretrained(tmp_path)
    model, state = build(tmp_path, meta=True, pretrained=False), torch.get_rng_state()
    model.keep_documents_apart()
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize(
    ("family", "attention"), [("mistral", {}), ("mpt", {}), ("mpt", {"attn_impl": "torch"}), ("mpt", {"alibi": True})]
)
def test_a_trace_needs_no_process_group_and_has_a_mask_only_if_a_gpu_would(tmp_path, family, attention):
    keys = {"sliding_window": 5, "num_key_value_heads": 1}
    model = mpt(attn_config=attention) if family == "mpt" else from_config(tmp_path, family, keys, meta=True)
    model.split_sequences(2, 24)
    mode, shapes = FakeTensorMode(allow_non_fake_inputs=True), set()
    model, _ = storageless_copy(model, (), mode, torch.bfloat16)
    with mode, torch.autograd.graph.saved_tensors_hooks(lambda it: shapes.add(it.shape) or it, lambda it: it):
        batch = {key: torch.empty(2, 24, dtype=torch.long) for key in (*EXAMPLES, "labels")}
        model(batch)["loss"].backward()
    assert any(shape[:2] == (2, 12) for shape in shapes)
    assert any(shape[-2:] == (24, 24) for shape in shapes) == bool(attention)
