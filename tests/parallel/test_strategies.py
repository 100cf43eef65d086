"""Several ranks against one process, on the same global batch and seed."""

from collections import Counter
from functools import cache
from types import SimpleNamespace
from unittest.mock import patch

import pytest
import torch
from composer import Callback
from torch import nn
from torch.profiler import ProfilerActivity, profile

from composer_ext.parallel.fsdp_options import FSDPSettings
from composer_ext.parallel.layout import RankLayout
from composer_ext.parallel.mesh import build_mesh
from composer_ext.parallel.shard import shard
from composer_ext.train.build import _microbatch_size, build_trainer
from composer_ext.train.config.load import parse_config
from composer_ext.train.context import run_context
from tests.expect import raises
from tests.memory import peak_bytes
from tests.parallel.jobs import EVAL, gap, on_ranks, settings, train

NO_FP8 = {"fp8": {"backend": "none"}}


def clipping(kind, threshold):
    return {"algorithms": {"gradient_clipping": {"clipping_type": kind, "clipping_threshold": threshold}}}


# What one process runs too, and the fsdp_config of the ranks.
VARIANTS = {
    "plain": {},
    "eval": EVAL,
    "norm": clipping("norm", 0.1),
    "value": clipping("value", 0.001),
}
CASES = {
    "FULL_SHARD": ("plain", {}),
    "SHARD_GRAD_OP": ("eval", {"fsdp_config": {"sharding_strategy": "SHARD_GRAD_OP"}}),
    "NO_SHARD": ("norm", {"fsdp_config": {"sharding_strategy": "NO_SHARD"}}),
    "reduce_every_microbatch": ("plain", {"fsdp_config": {"reduce_every_microbatch": True}}),
    "uneven microbatches": ("plain", {"device_train_microbatch_size": 3}),
    "init on the CPU": ("plain", {"model": {"init_device": "cpu"}}),
    "activation_checkpointing alone": ("plain", {"fsdp_config": {"activation_checkpointing": True}}),
    "nested units": ("eval", {"fp8_ckpt": {**NO_FP8, "fsdp_units": ["blocks.?", "ffn", "norm_1"]}}),
    "clipping by norm": ("norm", {}),
    "clipping by value": ("value", {}),
}


@cache
def one_process(variant):
    return train(settings(**VARIANTS[variant]))


class Collectives(Callback):
    """FSDP's gathers and reductions in each microbatch of the second step."""

    def __init__(self):
        self.counts = []

    def before_forward(self, state, logger):
        self.profiler = profile(activities=[ProfilerActivity.CPU])
        self.profiler.start()

    def after_backward(self, state, logger):
        self.profiler.stop()
        names = Counter(event.name() for event in self.profiler.profiler.kineto_results.events())
        if state.timestamp.batch == 1:
            self.counts.append((names["c10d::_allgather_base_"], names["c10d::_reduce_scatter_base_"]))


def count_collectives(keys):
    collectives = Collectives()
    train(settings(**{"fsdp_config": {}, "max_duration": "2ba", **keys}), [collectives])
    return collectives.counts


def peak_while_building(init_device):
    model = {"init_device": init_device, "n_layers": 12, "d_model": 64}
    config, trainers = parse_config(settings(model=model, fsdp_config={})), []
    peak = peak_bytes(lambda: trainers.append(build_trainer(config)))
    return peak / sum(parameter.numel() * 4 for parameter in trainers[0].state.model.parameters())


def llama(folder, **keys):
    """Pretrained, with a tied head and with buffers that no checkpoint holds."""
    model = {"name": "hf_causal_lm", "pretrained_model_name_or_path": str(folder), "pretrained": True}
    return settings(model={**model, "init_device": "meta"}, **keys)


def mixed_precision():
    """The dtype that a unit computes in, and its gradient after a large microbatch and a small one."""
    unit = nn.Linear(1, 2, bias=False)
    root = nn.Sequential(unit)
    shard(root, {"0": unit}, build_mesh("cpu", 1, 2), dtypes=FSDPSettings(mixed_precision="PURE").dtypes("amp_bf16", 2))
    for value, last in ((256.0, False), (1.0, True)):
        root.set_requires_gradient_sync(last)
        output = root(torch.tensor([[value]], dtype=torch.bfloat16))
        output.sum().backward()
    return output.dtype, unit.weight.grad.full_tensor().flatten().tolist()


def with_nccls_one_rank_mean(yaml):
    """Before 2.29.7, it can leave the last values of its output unwritten."""
    reduce_scatter = torch.distributed.reduce_scatter_tensor

    def faulty(output, input, op, group, **keywords):
        work = reduce_scatter(output, input, op, group, **keywords)
        if group.size() == 1 and op == torch.distributed.ReduceOp.AVG and len(output) > 8:
            output[-8:] = 77
        return work

    with patch("torch.distributed.reduce_scatter_tensor", faulty):
        return train(yaml)


@pytest.fixture(scope="module")
def llama_folder(tmp_path_factory):
    from transformers import LlamaConfig, LlamaForCausalLM

    widths = {"vocab_size": 257, "hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    folder = tmp_path_factory.mktemp("llama")
    torch.manual_seed(0)
    LlamaForCausalLM(LlamaConfig(**widths, num_hidden_layers=2, tie_word_embeddings=True)).save_pretrained(folder)
    return folder


@pytest.fixture(scope="module")
def two_ranks(llama_folder):
    jobs = {name: settings(**{"fsdp_config": {}, **VARIANTS[base], **keys}) for name, (base, keys) in CASES.items()}
    jobs |= {
        "count": (count_collectives, {}),
        "count, every microbatch": (count_collectives, {"fsdp_config": {"reduce_every_microbatch": True}}),
        "count, SHARD_GRAD_OP": (count_collectives, {"fsdp_config": {"sharding_strategy": "SHARD_GRAD_OP"}}),
        "count, fsdp_reshard": (count_collectives, {"fp8_ckpt": {**NO_FP8, "fsdp_reshard": "first-1"}}),
        "llama": llama(llama_folder, fsdp_config={}),
        "mixed precision": (mixed_precision,),
        "faulty mean": (with_nccls_one_rank_mean, settings(fsdp_config={"sharding_strategy": "NO_SHARD"})),
        "peak, meta": (peak_while_building, "meta"),
        "peak, cpu": (peak_while_building, "cpu"),
        "FSDP1's key": settings(fsdp_config={"forward_prefetch": True}, max_duration="1ba"),
    }
    return on_ranks(2, jobs)


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_match_one_process(two_ranks, case):
    expected = one_process(CASES[case][0])
    assert gap(two_ranks[case], expected) < 1e-5


@pytest.mark.parametrize("variant", ["norm", "value"])
def test_clipping_matters_in_these_runs(variant):
    assert gap(one_process(variant), one_process("plain")) > 1e-3


def test_a_tied_hugging_face_model_matches_one_process(two_ranks, llama_folder):
    assert gap(two_ranks["llama"], train(llama(llama_folder))) < 1e-5


def test_bf16_gradients_that_wait_are_summed_in_fp32(two_ranks):
    assert two_ranks["mixed precision"] == (torch.bfloat16, [257, 257])  # In bf16, 256 + 1 is 256.


def test_a_rank_that_holds_whole_weights_asks_nccl_for_no_mean_over_itself(two_ranks):
    alone = with_nccls_one_rank_mean(settings(fsdp_config={"state_dict_type": "sharded"}))
    assert max(gap(run, one_process("plain")) for run in (alone, two_ranks["faulty mean"])) < 1e-5


def test_four_ranks_in_hybrid_match_one_process():
    hybrid = {"sharding_strategy": "HYBRID_SHARD", "data_parallel_shard_degree": 2}
    job = settings(fsdp_config=hybrid, device_train_microbatch_size=1, **VARIANTS["norm"])
    unclipped = settings(fsdp_config={**hybrid, "sharding_strategy": "_HYBRID_SHARD_ZERO2"})
    results = on_ranks(4, {"norm": job, "plain": unclipped})
    for variant, result in results.items():
        assert gap(result, one_process(variant)) < 1e-5


def test_gradients_are_reduced_only_after_the_last_microbatch(two_ranks):
    """Three units: the root, gathered once a microbatch, and two blocks, gathered again for backward."""
    assert two_ranks["count"] == [(5, 0), (5, 3)]
    assert two_ranks["count, every microbatch"] == [(5, 3), (5, 3)]


def test_a_unit_that_does_not_reshard_is_gathered_once(two_ranks):
    assert two_ranks["count, SHARD_GRAD_OP"] == [(3, 0), (3, 3)]
    assert two_ranks["count, fsdp_reshard"] == [(4, 0), (4, 3)]


def test_under_meta_init_no_rank_holds_the_whole_model(two_ranks):
    assert 0.5 <= two_ranks["peak, meta"] < 0.6
    assert two_ranks["peak, cpu"] >= 1


def test_a_key_that_does_nothing_is_named(two_ranks):
    assert any("fsdp_config.forward_prefetch" in message for message in two_ranks["FSDP1's key"].warnings)


@pytest.mark.parametrize(
    "keys", [clipping("adaptive", 0.01), {"algorithms": {"ema": {}}}, {"callbacks": {"optimizer_monitor": {}}}]
)
def test_what_needs_whole_weights_is_refused(keys):
    with raises("needs-whole-weights"):
        train(settings(fsdp_config={"state_dict_type": "sharded"}, **keys))


def test_auto_microbatching_on_sharded_gpus_points_to_the_planner():
    config = parse_config(settings(fsdp_config={"state_dict_type": "sharded"}, device_train_microbatch_size="auto"))
    with raises("auto-microbatch-with-fsdp"):
        _microbatch_size(
            config, run_context(config, RankLayout.of(config.fsdp_config, 1, 1)), SimpleNamespace(name="gpu")
        )


def test_one_device_says_that_nothing_is_sharded(capsys):
    assert gap(train(settings(fsdp_config={})), one_process("plain")) == 0
    assert "nothing is sharded" in capsys.readouterr().err
