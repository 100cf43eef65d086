"""Models that split their sequences between two ranks, against the same models on whole rows."""

import pytest
import torch
import torch.distributed as dist

from composer_ext.parallel.cp_options import allowed_degrees
from composer_ext.parallel.layout import RankLayout
from composer_ext.parallel.sequence_split import connect
from composer_ext.train.models.hf_attention import FAMILIES
from composer_ext.train.models.hf_documents import positions_in_documents
from tests.expect import raises
from tests.ranks import run_ranks
from tests.train.models.kernels import as_on_a_gpu, on_machine
from tests.train.models.small import GROUPED, mpt, tokens, with_documents
from tests.train.models.small_hf import from_config
from tests.train.models.test_hf_attention import ours_and_config

XPOS = {"rope": True, "rope_dail_config": {"type": "xpos", "xpos_scale_base": 8}}
MPTS = {
    "learned positions": {},
    "alibi, a window": {"attn_config": {"alibi": True, "alibi_bias_max": 2, "sliding_window_size": 14}},
    "xpos, grouped, normed": {"attn_config": GROUPED | XPOS | {"qk_ln": True}},
    "three key heads, capped": {"attn_config": GROUPED | {"kv_n_heads": 3, "attn_logit_softcapping": 0.5}},
    "one key head, all logits": {"attn_config": {"attn_type": "multiquery_attention"}, "loss_fn": "torch_crossentropy"},
}
# Only the second rank's positions are beyond the original length.
LONGROPE = {"type": "longrope", "short_factor": [1.0] * 8, "long_factor": [9.0] * 8}
HF = {
    **{family: (family, {}, {}) for family in FAMILIES},
    "longrope": ("phi3", {"rope_scaling": LONGROPE, "original_max_position_embeddings": 16}, {}),
    "qwen3_moe, balanced": ("qwen3_moe", {"output_router_logits": True}, {}),
    "lora": ("llama", {}, {"peft_config": {"r": 2, "target_modules": ["q_proj"], "init_lora_weights": False}}),
}
QUICK = [*MPTS, "gemma2", "mixtral", "longrope"]


def batches():
    """Plain rows; packed examples of odd length, whose targets are all on the second rank; no target at all."""
    plain, packed = tokens(), with_documents(tokens(length=23))
    packed["position_ids"] = positions_in_documents(packed["sequence_id"])
    packed["labels"][:, :13] = packed["labels"][0, 19:] = -100
    return {"plain": plain, "packed": packed, "no target": plain | {"labels": torch.full((2, 24), -100)}}


def results(model, batch, degree):
    """The loss, the metrics' sums and the gradients, as the Trainer would combine them."""
    model.split_sequences(degree, 24, dist.get_rank() % degree)
    model.zero_grad()
    outputs = model(batch)
    outputs["loss"].backward()
    weights = [weight for weight in model.parameters() if weight.requires_grad]
    gradients = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
    sums = torch.stack((outputs["summed"], outputs["tokens"])) * degree / batch["labels"].numel()
    flat = torch.cat([part.detach().flatten() for part in (outputs["loss"], sums, *gradients)])
    dist.all_reduce(flat)
    return flat / 2


def gap(model, batch):
    return (results(model, batch, 2) - results(model, batch, 1)).abs().max().item()


def gaps_on_ranks(folder, names):
    connect(RankLayout(2, 1, dist.get_rank(), None, 2), "cpu")
    gaps = {}
    for name in names:
        if name in MPTS:
            model = mpt(**MPTS[name])
        else:
            family, keys, settings = HF[name]
            model, _ = ours_and_config(folder / f"{name}{dist.get_rank()}", family, keys, **settings)
        gaps[name] = {kind: gap(model, batch) for kind, batch in batches().items()}
    if names != QUICK:
        return gaps
    with pytest.MonkeyPatch.context() as monkeypatch:
        on_machine(monkeypatch)
        model = mpt(**MPTS["alibi, a window"])
        with as_on_a_gpu(monkeypatch) as ran:
            gaps["flash-attn"] = [gap(model, batch) for batch in batches().values()], ran
    return gaps


@pytest.fixture(scope="module")
def gaps(tmp_path_factory):
    return run_ranks(2, gaps_on_ranks, tmp_path_factory.mktemp("models"), QUICK)[0]


@pytest.mark.parametrize("name", QUICK)
def test_two_ranks_give_the_loss_and_gradients_of_whole_rows(gaps, name):
    assert all(gap < 1e-5 for gap in gaps[name].values()), gaps[name]


@pytest.mark.slow
def test_so_do_the_other_families(tmp_path):
    others = sorted(HF.keys() - set(QUICK))
    gaps = run_ranks(2, gaps_on_ranks, tmp_path, others)[0]
    assert [name for name in others if not all(gap < 1e-5 for gap in gaps[name].values())] == []


def test_flash_attn_gets_its_ranks_heads_and_slopes(gaps):
    found, ran = gaps["flash-attn"]
    assert ran == {"FA2"} and all(gap < 0.01 for gap in found), found  # In bf16.


def test_the_degrees_that_a_run_allows():
    assert allowed_degrees(heads=64, sequence_length=131072, world_size=64) == [1, 2, 4, 8, 16, 32, 64]
    assert allowed_degrees(heads=12, sequence_length=2046, world_size=24) == [1, 2, 3, 6]
    for degree, length, naming in [(4, 24, "has 6"), (3, 16, "is 16")]:
        with raises("context-parallel-degree", naming):
            mpt().split_sequences(degree, length)
    with raises("context-parallel-degree", naming="is 6"):
        RankLayout.of(None, 6, 6, context_parallel_size=4)


@pytest.mark.parametrize(("family", "attention"), [("gpt2", None), ("mamba", None), ("llama", "eager")])
def test_a_model_with_its_own_attention_is_refused(tmp_path, family, attention):
    model = from_config(tmp_path, family, meta=True, attn_implementation=attention)
    model.split_sequences(1, 24)
    with raises("context-parallel-unsupported", naming=attention or family):
        model.split_sequences(2, 24)
