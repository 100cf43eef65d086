"""FP8, checkpointing, compile and our sharding together, on two ranks."""

import pytest
import torch
from composer import Callback
from torch.profiler import ProfilerActivity, profile

from composer_ext.train.build import build_trainer
from composer_ext.train.config.load import parse_config
from tests.expect import raises
from tests.memory import peak_bytes
from tests.parallel.exactness import MODES, ours
from tests.parallel.jobs import EVAL, gap, on_ranks, train, weights_of
from tests.tiny import QUICK_COMPILE

FP8, NONE = {"backend": "emulated"}, {"targets": "none"}
GATHER = {**FP8, "all_gather": True}
LAYERS = ["Wqkv", "out_proj", "up_proj", "down_proj"]
CHECKPOINTED = {
    "blocks": ({}, {}),
    "units down to one layer": ({}, {"fsdp_units": ["blocks.?", "attn", *LAYERS]}),
    "kept matmuls, offloaded, round units": ({"keep": "matmuls", "offload": True}, {"fsdp_units": ["attn", "ffn"]}),
}


class SecondStep(Callback):
    """The second step's ops."""

    def batch_start(self, state, logger):
        if state.timestamp.batch == 1:
            self.profiler = profile(activities=[ProfilerActivity.CPU], record_shapes=True)
            self.profiler.start()

    def batch_end(self, state, logger):
        if state.timestamp.batch == 2:
            self.profiler.stop()


def traffic(yaml):
    step = SecondStep()
    result = train(yaml, [step])
    events = step.profiler.profiler.kineto_results.events()
    gathers = [event for event in events if event.name() == "c10d::_allgather_base_"]
    return {
        "result": result,
        "host reads": sum(event.name() == "aten::_local_scalar_dense" for event in events),
        "gathered bytes": sum(event.shapes()[0][0] * (4 if event.dtypes()[0] == "float" else 1) for event in gathers),
    }


def compiled_peak(fp8, checkpoint):
    torch._dynamo.reset()
    torch._dynamo.utils.counters.clear()
    yaml = ours(fp8, checkpoint, compile=QUICK_COMPILE) | {"device_train_microbatch_size": 4}
    yaml["model"] |= {"n_layers": 4, "max_seq_len": 128}
    trainer = build_trainer(parse_config(yaml | {"max_seq_len": 128, "max_duration": "1ba"}))
    trainer.fit()
    peak = peak_bytes(lambda: trainer.fit(duration="1ba"))
    trainer.close()
    counters = torch._dynamo.utils.counters
    return {"peak": peak, "graphs": counters["stats"]["unique_graphs"], "weights": weights_of(trainer)}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("gathered")


@pytest.fixture(scope="module")
def runs(folder):
    jobs = {
        (case, mode): ours(FP8, {**checkpoint, "reentrant": reentrant}, **options)
        for case, (checkpoint, options) in CHECKPOINTED.items()
        for mode, reentrant in MODES.items()
    }
    jobs |= {
        "none": (traffic, ours(FP8, NONE)),
        "DDP": (traffic, ours(FP8, NONE) | {"fsdp_config": None}),
        "no FP8": ours({"backend": "none"}, NONE),
        "gather": (traffic, ours(GATHER, {})),
        "gather, layers": ours(GATHER, {"reentrant": True}, fsdp_units=LAYERS) | EVAL,
        "eval": ours(FP8, {}) | EVAL,
        "gather, monitored": ours(GATHER, {}) | {"callbacks": {"fp8_monitor": {"interval": "1ba"}}},
    }
    for kind in ("full", "sharded"):
        keys = {"save_folder": str(folder / kind), "autoresume": True, "fsdp_config": {"state_dict_type": kind}}
        jobs["gather, saved", kind] = ours(GATHER, {}) | keys | {"max_duration": "1ba"}
        jobs["gather, resumed", kind] = ours(GATHER, {}) | keys
    return on_ranks(2, jobs)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("case", CHECKPOINTED)
def test_checkpointing_changes_no_bit(runs, case, mode):
    assert gap(runs[case, mode], runs["none"]["result"]) == 0


def test_these_runs_are_in_fp8(runs):
    assert gap(runs["no FP8"], runs["none"]["result"]) > 1e-4


def test_sharding_adds_no_host_synchronisation(runs):
    assert runs["none"]["host reads"] == runs["gather"]["host reads"] == runs["DDP"]["host reads"] > 0


def test_fp8_all_gather_sends_less_and_changes_no_bit(runs):
    assert runs["gather"]["gathered bytes"] < 0.5 * runs["none"]["gathered bytes"]
    assert gap(runs["gather"]["result"], runs["none"]["result"]) == 0
    assert gap(runs["gather, layers"], runs["none"]["result"]) == 0
    assert gap(runs["gather, monitored"], runs["none"]["result"]) == 0


def test_under_fp8_all_gather_eval_sees_rounded_weights(runs):
    assert 0 < abs(runs["gather, layers"].eval_loss - runs["eval"].eval_loss) < 0.05


@pytest.mark.parametrize("kind", ["full", "sharded"])
def test_fp8_all_gather_saves_plain_tensors_and_resumes(runs, folder, kind):
    assert gap(runs["gather, resumed", kind], runs["none"]["result"]) == 0
    files = [path for path in (folder / kind).rglob("*") if path.is_file()]
    assert files
    assert not any(b"torchao.float8" in path.read_bytes() for path in files)


def test_fp8_all_gather_needs_equal_shards():
    from composer_ext.core.fp8.torchao import gather_in_fp8

    trainer = build_trainer(parse_config(ours(FP8, NONE)))
    trainer.close()
    with raises("all-gather-uneven", naming="32 rows"):
        gather_in_fp8(trainer.state.model, 3)


def test_fp8_all_gather_without_our_sharding_says_so():
    assert any("`fp8.all_gather` has no effect" in message for message in train(ours(GATHER, NONE)).warnings)


def test_compiled_and_checkpointed_under_fsdp_takes_less_memory():
    jobs = {"none": (FP8, NONE), "all": (FP8, {}), "gather": (GATHER, {}), "offloaded": (GATHER, {"offload": True})}
    results = on_ranks(2, {name: (compiled_peak, *job) for name, job in jobs.items()})
    assert results["all"]["graphs"] >= 1
    assert results["all"]["peak"] < 0.7 * results["none"]["peak"]
    torch.testing.assert_close(results["all"]["weights"], results["none"]["weights"], rtol=0, atol=0)
    assert results["gather"]["graphs"] == results["all"]["graphs"]
    for name in ("gather", "offloaded"):
        torch.testing.assert_close(results[name]["weights"], results["all"]["weights"], rtol=0, atol=0)


@pytest.mark.gpu
@pytest.mark.parametrize("all_gather", [False, True])
def test_on_a_gpu_in_bf16_checkpointing_and_resuming_change_no_bit(tmp_path, all_gather):
    fp8 = {"backend": "torchao", "all_gather": all_gather}
    keys = {"precision": "amp_bf16", "fsdp_config": {"state_dict_type": "sharded", "mixed_precision": "PURE"}}
    saving = {"save_folder": str(tmp_path), "autoresume": True}
    train(ours(fp8, {}) | keys | saving | {"max_duration": "1ba"})
    assert gap(train(ours(fp8, {}) | keys | saving), train(ours(fp8, NONE) | keys)) == 0
