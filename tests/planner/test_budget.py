"""`budget` in real runs."""

import json
from pathlib import Path

import pytest
import torch
from composer import Callback
from composer.loggers import InMemoryLogger
from composer.utils import FSDPConfig
from composer.utils.parallelism import FSDP2Config
from torch.utils.data import DataLoader

from composer_ext import FP8Checkpointing
from composer_ext.algorithm import budget as budget_module
from composer_ext.environment.gpus import find_gpu
from composer_ext.planner import machine
from composer_ext.planner.workload import FSDPSetup
from composer_ext.train.build import build_trainer
from tests import tiny
from tests.expect import raises, warns
from tests.planner.runs import COMPILED, EMULATED, FSDP, measure, measure_each, measure_trainer, small
from tests.ranks import run_ranks

BUDGET = "algorithms.fp8_ckpt.budget"
TIGHT = "6.5MiB"


def assert_predicted(run):
    assert abs(run.error) < 0.02
    assert run.peak <= run.budget


def stored(trainer):
    return json.loads(trainer.state.algorithms[-1].budget.stored_plan())


@pytest.mark.parametrize(
    "overrides",
    [[], ["LLAMA"], *(pytest.param([option], marks=pytest.mark.slow) for option in (EMULATED, COMPILED))],
    ids=str,
)
def test_the_peak_is_predicted_within_2_percent(overrides):
    run = measure(0.4, overrides)
    assert_predicted(run)
    assert run.settings["checkpoint"] not in ({"targets": "all"}, {"targets": "none"})


@pytest.mark.slow
def test_the_peak_of_a_mixture_of_experts_is_predicted():
    assert_predicted(measure(0.4, ["MIXTURE:qwen3_moe"]))


def test_two_ranks_get_one_plan_and_its_predicted_peak():
    wide = ["model.d_model=128", "model.n_layers=2", "max_seq_len=16", "device_train_microbatch_size=2"]
    cases = [(0, [FSDP, *wide]), (0.5, [FSDP, "device_train_microbatch_size=2"])]
    first, second = run_ranks(2, measure_each, cases)
    assert [run.settings for run in first] == [run.settings for run in second]
    assert "fsdp_units" in first[0].settings
    assert first[0].reduces_early
    for run in first + second:
        assert_predicted(run)


def refusal():
    with raises("over-budget") as caught:
        build_trainer(small(FSDP, f"{BUDGET}=1MiB"))
    return str(caught.value)


@pytest.mark.slow
def test_an_impossible_budget_stops_every_rank():
    first, second = run_ranks(2, refusal)
    assert first == second


def test_a_budget_changes_no_bit_and_logs_the_peaks(capsys):
    weights = []
    for overrides in ([], [f"{BUDGET}={TIGHT}"]):
        trainer = build_trainer(small("model.resid_pdrop=0.1", "max_duration=2ba", *overrides))
        trainer.logger.destinations += (logger := InMemoryLogger(),)
        logger.init(trainer.state, trainer.logger)
        trainer.fit()
        trainer.close()
        weights.append(trainer.state.model.state_dict())
    tiny.assert_identical(*weights)
    assert logger.most_recent_values["fp8_ckpt/predicted_peak_bytes"] == stored(trainer)["peak_bytes"]
    assert capsys.readouterr().err.count("Peak memory: measured") == 1


def test_a_resume_keeps_the_plan_until_it_no_longer_applies(tmp_path, monkeypatch, capsys):
    def run(free, *overrides):
        monkeypatch.setattr(machine, "available_memory", lambda *_: free)
        trainer = build_trainer(small(f"{BUDGET}=auto", f"save_folder={tmp_path}", "autoresume=true", *overrides))
        trainer.fit()
        trainer.close()
        applied = trainer.state.algorithms[-1].applied
        assert applied.options.checkpoint.targets == stored(trainer)["settings"]["checkpoint"]["targets"]
        return stored(trainer)

    first = run(6 * 2**20, "max_duration=1ba")
    assert first["settings"]["checkpoint"]["targets"] != "none"
    assert run(2**30, "max_duration=2ba") == first
    assert (
        run(2**30, "max_duration=3ba", "device_train_microbatch_size=2")["settings"]["checkpoint"]["targets"] == "none"
    )
    assert "the microbatch" in capsys.readouterr().err
    monkeypatch.setattr(budget_module, "FORMAT_VERSION", 0)
    with raises("newer-format"):
        run(2**30, "max_duration=4ba")


# As the first release stored them. Never write these again.
FORMAT_1_OPTIONS = (
    '{"blocks": null, "budget": "1GiB", "checkpoint": {"activation_memory_budget": null, "keep": "nothing", '
    '"offload": false, "reentrant": false, "targets": "all"}, "compile": "auto", "fp8": {"all_gather": false, '
    '"backend": "none", "bf16_blocks": "none", "cache_weights": false, "exclude": [], "fallback": null, '
    '"recipe": "tensorwise", "start": "0ba", "stop": null}, "fsdp_reshard": null, "fsdp_units": null}'
)
FORMAT_1_SHARDING = (
    "Sharding(copies=1, shards=8, reshards=True, gather_dtype=torch.bfloat16, reduce_dtype=torch.float32, "
    "holds_gradients=True, adjustable=True, fsdp2=True)"
)


def format_1_plan(options):
    return {
        "format_version": 1,
        "made_for": {
            "fp8_ckpt": options,
            "the microbatch": [512, 2],
            "the ranks": ["CPU", 1, "None", False],
            "the optimizer": ["DecoupledAdamW"],
        },
        "settings": {"checkpoint": {"targets": {"ffn": "range-1-2"}}},
        "peak_bytes": 6_000_000,
    }


def test_a_plan_of_format_1_is_taken_over_whatever_options_were_added_since():
    trainer = build_trainer(small(f"{BUDGET}=1GiB", "max_duration=1ba"))
    algorithm, fresh = trainer.state.algorithms[-1], stored(trainer)
    algorithm.budget.restore(json.dumps(format_1_plan(FORMAT_1_OPTIONS.replace('"start": "0ba"', '"start": "1ba"'))))
    assert stored(trainer) == fresh
    with warns("stored-plan-units", "blocks.0.attn"):
        other_units = {"settings": {"fsdp_units": ["blocks.0.attn"]}}
        algorithm.budget.restore(json.dumps(format_1_plan(FORMAT_1_OPTIONS) | other_units))
    assert stored(trainer) == fresh

    fewer_keys = FORMAT_1_OPTIONS.replace('"all_gather": false, ', "").replace('"blocks": null, ', "")
    for options in (fewer_keys, FORMAT_1_OPTIONS):
        algorithm.budget.restore(json.dumps(format_1_plan(options)))
        assert stored(trainer)["made_for"]["fp8_ckpt"] == options
    trainer.fit()
    trainer.close()
    assert [(region.block_index, region.part) for region in algorithm.applied.regions] == [(1, "ffn")]
    assert budget_module._as_stored(FSDPSetup(1, 8, True, torch.bfloat16, torch.float32, True)) == FORMAT_1_SHARDING


def test_a_plan_of_format_2_is_taken_over_unless_it_needs_what_this_run_lacks():
    trainer = build_trainer(small(f"{BUDGET}=1GiB"))
    trainer.close()
    budget, fresh = trainer.state.algorithms[-1].budget, stored(trainer)
    kept = json.loads((Path(__file__).parent / "plan-2.json").read_text())
    for needs in ({"reduces_early": True}, {"host_bytes": 1}):
        budget.restore(json.dumps(kept | needs))
        assert stored(trainer) == fresh
    budget.restore(json.dumps(kept))
    assert budget.options.checkpoint.offload == "first-2"


def test_auto_on_a_gpu_leaves_room_for_what_torch_does_not_allocate(monkeypatch):
    h100 = find_gpu("h100")
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda: (h100.memory_bytes - 11 * 2**30, h100.memory_bytes))
    monkeypatch.setattr(torch.cuda, "memory_reserved", lambda: 10 * 2**30)
    assert machine.available_memory(True, 8) == machine.available_on(h100) == 76 * 2**30


def own_trainer(budget, **keywords):
    algorithm = FP8Checkpointing(fp8={"backend": "none"}, budget=budget, check=False)
    return tiny.trainer([algorithm], **{"train_dataloader": tiny.loader(length=128), **keywords})


def test_another_trainer_plans_at_its_first_microbatch_and_resumes_without_planning(tmp_path, monkeypatch):
    trainer = own_trainer("1.7MiB", save_folder=str(tmp_path), save_interval="1ba")
    peak = measure_trainer(trainer)
    trainer.close()
    plan = stored(trainer)
    assert plan["settings"]["checkpoint"] not in ({"targets": "all"}, {"targets": "none"})
    assert peak == pytest.approx(plan["peak_bytes"], rel=0.03)

    monkeypatch.setattr(budget_module, "Planner", None)
    resumed = own_trainer("1.7MiB", load_path=str(tmp_path / "latest-rank0.pt"))
    resumed.fit()
    resumed.close()
    assert resumed.state.algorithms[0].applied.options == trainer.state.algorithms[0].applied.options


def test_a_microbatch_that_outgrows_the_plan_gives_a_warning():
    batches = [tiny.tokens(4, 16), tiny.tokens(4, 32)]
    trainer = own_trainer("1GiB", train_dataloader=DataLoader(batches, batch_size=None), max_duration="2ba")
    with warns("microbatch-grew"):
        trainer.fit()
    trainer.close()


def test_automatic_microbatching_is_refused():
    class Automatic(FP8Checkpointing):
        def apply(self, event, state, logger):
            state.auto_microbatching = True  # Composer allows `auto` only on a GPU.
            super().apply(event, state, logger)

    with raises("budget-with-auto-microbatch"):
        tiny.trainer([Automatic(fp8={"backend": "none"}, budget="1GiB", check=False)])


def test_composers_own_fsdp_settings_are_understood():
    first = budget_module._composers_sharding(FSDPConfig(sharding_strategy="SHARD_GRAD_OP"), "amp_bf16", 4)
    assert (first.reshards, first.gather_dtype, first.fsdp2) == (False, torch.bfloat16, False)
    second = budget_module._composers_sharding(FSDP2Config(mixed_precision="FULL"), "amp_bf16", 4)
    assert (second.reshards, second.gather_dtype, second.fsdp2) == (True, torch.float32, True)
    assert not any(sharding.adjustable or sharding.holds_gradients for sharding in (first, second))


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["none", "torchao", "te"])
def test_on_a_gpu_the_peak_is_predicted_and_the_budget_holds(backend):
    class Reset(Callback):
        def fit_start(self, state, logger):
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    sizes = ["model.d_model=1024", "model.n_heads=8", "model.n_layers=8", "max_seq_len=2048"]
    config = small(*sizes, f"algorithms.fp8_ckpt.fp8.backend={backend}", f"{BUDGET}=3.5GiB")
    trainer = build_trainer(config, callbacks=[Reset()])
    trainer.fit()
    trainer.close()
    assert torch.cuda.max_memory_allocated() == pytest.approx(stored(trainer)["peak_bytes"], rel=0.03)
    assert torch.cuda.max_memory_reserved() <= 3.5 * 2**30
