import math

import pytest
import torch
from composer import Trainer
from composer.metrics import LanguageCrossEntropy
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader

from composer_ext.train.config.load import load_config
from composer_ext.train.config.model import MPTConfig
from composer_ext.train.models import loss as loss_module
from composer_ext.train.models.build import build_model
from composer_ext.train.models.loss import next_tokens
from composer_ext.train.models.positions import rotary_tables, rotate
from tests.expect import raises
from tests.train.models.small import GROUPED, SIZES, gradients, mpt, tokens, with_documents

BUSY = {
    "resid_pdrop": 0.1,
    "emb_pdrop": 0.1,
    "norm_type": "low_precision_rmsnorm",
    "ffn_config": {"ffn_type": "mptglu", "ffn_act_fn": {"name": "silu"}},
    "attn_config": GROUPED
    | {"alibi": True, "rope": True, "qk_ln": True, "clip_qkv": 4, "attn_pdrop": 0.1, "attn_uses_sequence_id": True},
}


def logits(model, ids, **more):
    return model({"input_ids": ids, **more})["logits"]


def test_the_3b_yaml_builds_its_parameters_on_meta():
    model = build_model(load_config("mpt-3b").model, meta=True)
    assert sum(parameter.numel() for parameter in model.parameters()) == 2_651_837_440
    assert all(parameter.is_meta for parameter in model.parameters())


def test_initial_tensors_are_those_of_a_whole_build_and_follow_only_the_seed():
    before = torch.get_rng_state()
    whole = mpt(seed=3, tie_word_embeddings=False).state_dict()
    on_meta = build_model(MPTConfig(**SIZES, tie_word_embeddings=False), meta=True)
    torch.testing.assert_close(dict(on_meta.initial_tensors(3)), dict(whole), rtol=0, atol=0)
    assert torch.equal(before, torch.get_rng_state())
    first, second = (f"model.transformer.blocks.{index}.ffn.up_proj.weight" for index in range(2))
    assert not torch.equal(whole[first], whole[second])
    assert not torch.equal(whole[first], mpt(seed=4).state_dict()[first])


@pytest.mark.parametrize("keys", [{}, BUSY], ids=["default", "busy"])
def test_one_graph_with_no_break_serves_every_block(keys):
    model, graphs = mpt(**keys | {"n_layers": 3}), []
    torch.compiler.reset()

    def record(graph, inputs):
        graphs.append(graph)
        return graph

    for block in model.model.transformer.blocks:
        assert [name for name, _ in block.named_children()] == ["norm_1", "attn", "norm_2", "ffn"]
        block.compile(fullgraph=True, backend=record)
    for seed in range(2):
        model(with_documents(tokens(seed=seed)))["loss"].backward()
    assert len(graphs) == 1


def test_the_whole_model_compiles_as_compile_config_would(monkeypatch):
    monkeypatch.setattr(loss_module, "_FEWEST_ROWS", 128)
    model, batch = mpt(), tokens(samples=12)
    torch.compiler.reset()
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    torch.testing.assert_close(gradients(model, compiled(batch)["loss"]), gradients(model, model(batch)["loss"]))


@pytest.mark.parametrize("keys", [{}, BUSY], ids=["default", "busy"])
def test_a_step_and_its_metrics_never_read_a_value_on_the_host(keys):
    # A tensor on meta has no values, so `.item()`, `if tensor` and `nonzero` all raise.
    model = build_model(MPTConfig(**SIZES | keys), meta=True, eos_token_id=5)
    batch = {key: value.to("meta") for key, value in tokens().items()}
    outputs = model(batch)
    model.loss(outputs, batch).backward()
    for metric in model.get_metrics(is_train=True).values():
        model.update_metric(batch, model.eval_forward(batch, outputs), metric.to("meta"))
        assert metric.update_count == 1
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_under_autocast_matmuls_and_norms_run_in_bf16():
    model, batch, seen = mpt(), tokens(), set()

    class Watch(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args, kwargs=None):
            if function.__name__.split(".")[0] in ("mm", "addmm", "native_layer_norm"):
                seen.add(args[0].dtype)
            return function(*args, **(kwargs or {}))

    exact = gradients(model, model(batch)["loss"])
    with Watch(), torch.autocast("cpu", torch.bfloat16):
        loss = model(batch)["loss"]
    assert seen == {torch.bfloat16}
    torch.testing.assert_close(gradients(model, loss), exact, rtol=0.05, atol=0.01)


def test_trainer_metrics_are_composers_own_on_the_full_logits():
    model, batch = mpt(), tokens(samples=5)
    batch["labels"][0, 4:] = -100
    batch["labels"][4] = -100  # a microbatch with no target
    expected = LanguageCrossEntropy()(logits(model, batch["input_ids"]), next_tokens(batch["labels"])).item()
    rows = [{key: value[index] for key, value in batch.items()} for index in range(5)]
    trainer = Trainer(
        model=model,
        train_dataloader=DataLoader(rows, 5),
        eval_dataloader=DataLoader(rows, 2),
        optimizers=torch.optim.SGD(model.parameters(), lr=0),
        device_train_microbatch_size=2,
        max_duration="1ba",
        device="cpu",
        progress_bar=False,
    )
    trainer.fit()
    for values in (trainer.state.train_metric_values, trainer.state.eval_metric_values):
        assert values["LanguageCrossEntropy"].item() == pytest.approx(expected, rel=1e-5)
        assert values["LanguagePerplexity"].item() == pytest.approx(math.exp(expected), rel=1e-4)
    assert all(parameter.isfinite().all() for parameter in model.parameters())
    assert mpt(use_train_metrics=False).get_metrics(is_train=True) == {}


@pytest.mark.parametrize("keys", [{"resid_pdrop": 0.5}, {"emb_pdrop": 0.5}, {"attn_config": {"attn_pdrop": 0.5}}])
def test_each_dropout_acts_in_training_only(keys):
    model, ids = mpt(**keys), tokens()["input_ids"]
    assert not torch.equal(logits(model, ids), logits(mpt(), ids))
    assert torch.equal(logits(model.eval(), ids), logits(mpt(), ids))


def test_documents_are_found_from_the_end_of_text_token():
    config = MPTConfig(**SIZES, attn_config={"attn_uses_sequence_id": True, "alibi": True})
    model, ids = build_model(config, meta=False, eos_token_id=0), tokens()["input_ids"]
    ids[:, 9] = 0
    torch.testing.assert_close(logits(model, ids)[:, 10:], logits(model, ids[:, 10:]))
    with raises("eos-token-missing"):
        logits(build_model(config, meta=False), ids)


def test_left_padding_changes_nothing_for_the_real_tokens():
    model, ids = mpt(), tokens()["input_ids"]
    padded = logits(model, ids, attention_mask=(torch.arange(24) >= 5).long().expand(2, -1))
    torch.testing.assert_close(padded[:, 5:], logits(model, ids[:, 5:]))


def test_xpos_scores_depend_on_distance_alone_and_shrink_with_it():
    def scores(kind):
        rope = {"rope": True, "rope_dail_config": {"type": kind, "xpos_scale_base": 8}}
        tables = rotary_tables(MPTConfig(**SIZES, attn_config=rope), torch.arange(24)[None])
        first_pair = torch.eye(8)[0].expand(1, 24, 1, 8)
        query, key = (rotate(first_pair, table)[0, :, 0] for table in tables)
        return query @ key.T

    torch.testing.assert_close(scores("xpos").diagonal(-8), scores("original").diagonal(-8) * 0.4 / 1.4)


def test_a_sequence_beyond_max_seq_len_is_refused():
    with raises("sequence-too-long", naming="25"):
        mpt()(tokens(length=25))


def test_describe_says_which_attention_and_loss_run():
    assert mpt().describe()["attention"].startswith("torch SDPA")
    assert "fused" in mpt().describe()["loss"]
    assert "all logits" in mpt(loss_fn="torch_crossentropy").describe()["loss"]
