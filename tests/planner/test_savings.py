"""What the planner chooses beyond checkpoints and units, and what it advises when nothing fits."""

import dataclasses
import json

import pytest
import torch

from composer_ext.core.options import Options
from composer_ext.core.recompute import offload
from composer_ext.core.transform import transform
from composer_ext.planner import machine
from composer_ext.planner.advice import ways_out
from composer_ext.planner.hardware import CPU
from composer_ext.planner.timeline import GRADIENTS, STATE, WEIGHTS
from composer_ext.planner.workload import FSDPSetup
from tests.expect import raises
from tests.planner.runs import FSDP, budget_at, llama, planner_for, tiny_planner
from tests.planner.test_command import plan
from tests.tiny import Tiny, tokens

GPU = dataclasses.replace(CPU, cuda=True, host_bytes=2**30)
# What one of Tiny's blocks gets from `tiny_planner`'s batch.
BLOCK_INPUT = 4 * 64 * 8 * 4


def test_gradients_are_reduced_early_only_where_that_is_needed_and_left_open():
    def planner(left_open):
        sharding = FSDPSetup(1, 8, True, torch.float32, torch.float32, True, may_reduce_early=left_open)
        given = {"checkpoint": {"targets": "all", "keep": "nothing"}, "fsdp_units": ["blocks.?"]}
        return tiny_planner(Tiny(width=256, dropout=0), sharding=sharding, microbatches=4, **given)

    free, bound = planner(True), planner(False)
    assert not free.plan(2**30).reduces_early
    tight = free.plan(budget := budget_at(free, 0))
    assert tight.reduces_early
    assert tight.estimate.by_kind[GRADIENTS] < bound.plan(2**30).estimate.by_kind[GRADIENTS] / 2
    with raises("over-budget", "reduce_every_microbatch=true"):
        bound.plan(budget)


@pytest.mark.parametrize(("host_blocks", "offloaded"), [(2, "first-3"), (0.5, None)])
def test_offloading_is_chosen_where_needed_and_within_the_hosts_memory(host_blocks, offloaded):
    hardware = dataclasses.replace(GPU, host_bytes=int(host_blocks * BLOCK_INPUT))
    planner = tiny_planner(
        Tiny(width=8, depth=6, dropout=0), hardware=hardware, checkpoint={"targets": "all", "keep": "nothing"}
    )
    assert planner.plan(2**30).settings == {}
    least = planner.plan(budget_at(planner, 0))
    assert least.settings.get("checkpoint", {}).get("offload") == offloaded
    assert least.estimate.host_bytes == int(host_blocks) * BLOCK_INPUT
    assert least.estimate.peak == pytest.approx(planner.least(), rel=0.01)


def test_the_bytes_said_to_go_to_the_host_are_those_that_a_real_forward_sends(monkeypatch):
    checkpoint = {"targets": "all", "keep": "attention", "offload": "first-3"}
    planner = tiny_planner(Tiny(width=8, depth=4, dropout=0), hardware=GPU, checkpoint=checkpoint)
    predicted = planner.estimate(planner.options)
    sent = []
    monkeypatch.setattr(offload, "_start_copy", lambda target, source, device: sent.append(source.nbytes))
    model = Tiny(width=8, depth=4, dropout=0)
    transform(model, Options(fp8={"backend": "none"}, checkpoint=checkpoint))
    model(tokens(4, 64))
    assert predicted.host_bytes == sum(sent) > 4 * BLOCK_INPUT
    assert predicted.exposed_seconds > 0


def test_a_schedulers_memory_limit_counts_as_the_hosts_memory(tmp_path, monkeypatch):
    (tmp_path / "job/step").mkdir(parents=True)
    (tmp_path / "job/memory.max").write_text(f"{2**28}\n")
    (tmp_path / "job/step/memory.max").write_text("max\n")
    (tmp_path / "groups").write_text("0::/job/step\n")
    monkeypatch.setattr(machine, "_GROUPS", tmp_path / "groups")
    monkeypatch.setattr(machine, "_CGROUPS", tmp_path)
    assert machine.host_memory(8) == 2**25


LONG = ["model.d_model=64", "model.n_layers=2", "model.n_heads=4", "max_seq_len=4096", FSDP]
ONLY_BLOCKS = "algorithms.fp8_ckpt.checkpoint={targets: all, keep: nothing}"


def test_sequences_are_split_where_one_does_not_fit_and_the_degree_is_left_open(capsys):
    arguments = [*LONG, "algorithms.fp8_ckpt.fp8.backend=none", ONLY_BLOCKS, "device_train_microbatch_size=1"]
    arguments += ["global_train_batch_size=8", "--gpu", "h100", "--world-size", "4", "--json", "--budget", "14MiB"]
    found = json.loads(plan(capsys, *arguments).out)
    assert found["cp_config"] == {"context_parallel_degree": 2}
    refusal = plan(capsys, *arguments, "cp_config.context_parallel_degree=1", status=1).err
    assert "cp_config.context_parallel_degree=2" in refusal
    assert "microbatch" not in refusal


def test_with_fewer_samples_than_ranks_sequences_are_split_and_the_exchange_takes_time():
    planner = planner_for("model.n_layers=2", "global_train_batch_size=1", gpu="h100", world_size=2)
    assert planner.job.context_degree == 2
    # Two exchanges a block, each way.
    assert planner.without_a_plan("none").exposed_seconds >= 8 * planner.job.hardware.link_latency


@pytest.mark.slow
def test_each_change_that_is_advised_lowers_the_least_budget():
    given = [
        "model.n_layers=2",
        "model.d_model=256",
        "global_train_batch_size=32",
        "fsdp_config.sharding_strategy=FULL_SHARD",
    ]
    given += ["fsdp_config={data_parallel_shard_degree: 2, reduce_every_microbatch: false}"]
    given += ["algorithms.fp8_ckpt.checkpoint.targets=none"]
    planner = planner_for(*given, world_size=4)
    with raises("over-budget") as caught:
        planner.plan(budget := int(0.95 * planner.least()))
    ways = [way for way in ways_out(planner.job, planner.options, budget, caught.value.smallest) if way.overrides]
    assert len(ways) >= 3
    for way in ways:
        assert planner_for(*given, *way.overrides, world_size=4).least() < 0.99 * planner.least(), way.text


def test_frozen_weights_have_no_gradients_or_optimizer_state(tmp_path):
    lora = "model.peft_config={peft_type: LORA, r: 4, target_modules: [q_proj, v_proj]}"
    planner = planner_for(*llama(tmp_path), lora, "optimizer.name=adamw")
    sizes = planner.without_a_plan("none").by_kind
    adapters = 3 * 4 * 4 * (64 + 64 + 64 + 32)
    assert sizes[GRADIENTS] == adapters < sizes[WEIGHTS] / 20
    assert sizes[STATE] == pytest.approx(2 * adapters, rel=0.01)
