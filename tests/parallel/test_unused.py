"""Parameters that only some ranks use, or none, and the gradient's norm. The oracle is plain torch in one process."""

from collections import Counter
from functools import partial

import pytest
import torch
import torch.distributed as dist
from composer import Callback
from composer.algorithms import LayerFreezing
from torch import nn
from torch.profiler import ProfilerActivity, profile

from composer_ext.optim.idle_state import add_idle_state
from composer_ext.parallel.mesh import build_mesh
from composer_ext.parallel.shard import shard
from composer_ext.parallel.usage import track_usage
from tests.parallel.jobs import on_ranks, settings, train
from tests.parallel.routed import CLIP, Routed, batches, fit, ours, plain_torch, theirs, without_fp8

MODES = {"non-reentrant": {"checkpoint": {"reentrant": False}}, "reentrant": {"checkpoint": {"reentrant": True}}}
LAYOUTS = {
    "DDP": None,
    "FULL_SHARD": {},
    "SHARD_GRAD_OP": {"sharding_strategy": "SHARD_GRAD_OP"},
    "NO_SHARD": {"sharding_strategy": "NO_SHARD"},
    "reduce_every_microbatch": {"reduce_every_microbatch": True},
}
SCALED = "fp16's scaler"
# Each case's run, and the keywords of plain torch's.
CASES = {name: (partial(ours, fsdp), {}) for name, fsdp in LAYOUTS.items()}
for name in ("DDP", "FULL_SHARD"):
    run = partial(ours, LAYOUTS[name])
    CASES[f"{name}, non-reentrant, Adam"] = partial(run, MODES["non-reentrant"], adam=True), {"adam": True}
    CASES[f"{name}, reentrant, clipped"] = partial(run, MODES["reentrant"], clip=True), {"clip": True}
    CASES[f"{name}, blocks run twice"] = partial(run, MODES["reentrant"], passes=2), {"passes": 2}
    CASES[f"{name}, {SCALED}"] = partial(run, clip=True, scaler=True), {"clip": True}
for mode, options in MODES.items():
    inside = {**options, "fsdp_units": ["blocks.?", "shared"]}
    CASES[f"a unit in a {mode} checkpoint"] = partial(ours, LAYOUTS["reduce_every_microbatch"], inside), {}
    CASES[f"their FSDP1, {mode}"] = partial(theirs, "FSDP1", options=options), {}
for name in ("DDP", "FSDP2", "FSDP1"):
    CASES[f"their {name}"] = partial(theirs, name, adam=True), {"adam": True}
for strategy in ("multi_auto_sync", "forced_sync"):
    CASES[f"their DDP, {strategy}"] = partial(theirs, "DDP", ddp_sync_strategy=strategy), {}


def in_bf16():
    """FSDP2 wants all of a unit's gradients in one dtype, though some have waited in fp32 and others are new."""
    model = Routed()
    blocks = {f"blocks.{index}": block for index, block in enumerate(model.model.blocks)}
    shard(model.model, blocks, build_mesh("cpu", 1, 2), dtypes=("bf16", "fp32"))
    usage = track_usage(model)
    for number, rows in enumerate(batches(dist.get_rank(), 2)[2]["input_ids"].bfloat16().split(1)):
        loss = model.loss(model({"input_ids": rows}), None) / 2
        model.model.set_requires_gradient_sync(number == 1)
        usage.start_backward(loss).backward()
        usage.finish_backward()
    return {name: it.grad.full_tensor() for name, it in model.named_parameters() if it.requires_grad}


def freezing(options):
    fit(Routed(), [without_fp8(**options), LayerFreezing()])


class Costs(Callback):
    """From the end of the second step's backward to the end of that step."""

    def after_backward(self, state, logger):
        if state.timestamp.batch == 1:
            self.profiler = profile(activities=[ProfilerActivity.CPU])
            self.profiler.start()

    def after_train_batch(self, state, logger):
        if state.timestamp.batch == 1:
            self.profiler.stop()


def costs(keys):
    counter = Costs()
    train(settings(max_duration="2ba", device_train_microbatch_size=4, **keys), [counter])
    names = Counter(event.name() for event in counter.profiler.profiler.kineto_results.events())
    return sum(count for name, count in names.items() if name.startswith("gloo:")), names["aten::_local_scalar_dense"]


@pytest.fixture(scope="module")
def runs():
    clipping = {"gradient_clipping": {"clipping_type": "norm", "clipping_threshold": 0.1}}
    jobs = {name: (run,) for name, (run, _) in CASES.items()}
    jobs |= {"bf16": (in_bf16,), "costs": (costs, {"fsdp_config": {}, "algorithms": clipping})}
    jobs["freezing"] = (freezing, MODES["reentrant"])
    jobs["flat"] = (theirs, "FSDP1", {"use_orig_params": False})
    jobs |= {(name, "units"): (partial(theirs, name, experts_are_units=True),) for name in ("FSDP2", "FSDP1")}
    return on_ranks(2, jobs)


def assert_same(actual, expected, tolerance=1e-5):
    assert isinstance(actual, dict), actual
    torch.testing.assert_close(actual, {key: expected[key] for key in actual}, rtol=0, atol=tolerance)


@pytest.mark.parametrize("case", CASES)
def test_two_ranks_end_as_plain_torch_does(runs, case):
    assert_same(runs[case], plain_torch(**CASES[case][1]), 2e-3 if SCALED in case else 1e-5)


def test_clipping_matters_in_these_runs():
    assert max(plain_torch(clip=True)["norms"]) > 2 * CLIP


@pytest.mark.slow
def test_four_ranks_in_hybrid_end_as_plain_torch_does():
    strategies = ("HYBRID_SHARD", "_HYBRID_SHARD_ZERO2")
    layouts = {name: {"sharding_strategy": name, "data_parallel_shard_degree": 2} for name in strategies}
    jobs = {name: (partial(ours, fsdp, MODES["reentrant"], clip=True),) for name, fsdp in layouts.items()}
    for result in on_ranks(4, jobs).values():
        assert_same(result, plain_torch(clip=True))


def test_bf16_gradients_of_different_microbatches_are_reduced_together(runs):
    model, batch = Routed(), batches()[2]
    model.loss(model(batch), batch).backward()
    trained = {name: it for name, it in model.named_parameters() if it.requires_grad}
    expected = {name: torch.zeros_like(it) if it.grad is None else it.grad for name, it in trained.items()}
    torch.testing.assert_close(runs["bf16"], expected, rtol=0.03, atol=0.02)


def test_clipping_the_log_and_the_unused_share_one_collective_and_read_no_value(runs):
    assert runs["costs"] == (1, 0)


def test_what_cannot_be_right_is_refused(runs):
    assert runs["freezing"].id == "reentrant-hides-parameters"
    assert runs["flat"].id == "unused-in-flat-parameter"
    assert runs["FSDP2", "units"].id == runs["FSDP1", "units"].id == "fsdp-units-differ"


@pytest.mark.parametrize("kind", [partial(torch.optim.SGD, momentum=0.9), torch.optim.AdamW, torch.optim.NAdam])
def test_state_for_an_idle_parameter_changes_none_of_its_steps(kind):
    def run(adds_state):
        parameters = nn.ParameterList([torch.ones(2), torch.ones(3)])
        optimizer = kind(parameters, lr=0.1)
        for count in (1, 2, 2):
            for parameter in parameters[:count]:
                parameter.grad = parameter.detach().sin()
            optimizer.step()
            if adds_state:
                add_idle_state(optimizer)
                assert len(optimizer.state) == (count if kind is torch.optim.NAdam else 2)
        return parameters.state_dict()

    torch.testing.assert_close(run(True), run(False), rtol=0, atol=0)
