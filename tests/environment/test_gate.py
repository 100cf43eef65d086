"""The check as a run meets it: before Composer's import, in fp8_ckpt, in the callback, and across ranks."""

import os
import shlex
import subprocess
import sys
import warnings
from importlib.metadata import version
from pathlib import Path

import pytest
import torch
import torchao.float8  # noqa: F401  (so that no test here needs a child)

from composer_ext import ComposerExtError, EnvironmentCheck, FP8Checkpointing
from composer_ext.core.options import Options
from composer_ext.environment import gate, imports
from composer_ext.errors import ComposerExtWarning
from composer_ext.train.config.load import load_config
from composer_ext.train.preflight.gate import preflight
from tests.environment.conftest import Site
from tests.environment.machines import machine
from tests.expect import raises, warns
from tests.ranks import run_ranks
from tests.tiny import Tiny, train, trainer

ROOT = Path(__file__).parents[2]


def options(check=True, **fp8):
    return Options.model_validate({"fp8": fp8, "check": check})


def test_fp8_ckpt_stops_at_init_with_the_model_untouched():
    model = Tiny()
    with raises("environment", "[gpu-missing]"):
        trainer(FP8Checkpointing(), model)
    assert {type(layer) for layer in model.modules() if isinstance(layer, torch.nn.Linear)} == {torch.nn.Linear}


def test_without_the_check_only_the_backends_own_error_stops_a_run():
    with raises("backend-import"):
        trainer(FP8Checkpointing(check=False))


@pytest.mark.parametrize("check", [True, False])
def test_the_quick_start_falls_back_with_one_short_warning_and_no_child(check, monkeypatch):
    monkeypatch.setattr(imports, "call_in_child", None)
    config = load_config("quickstart", [f"algorithms.fp8_ckpt.check={check}"])
    with pytest.warns(ComposerExtWarning) as warned:
        preflight(config, "quickstart")
        assert gate.admit(config.fp8_ckpt, "cpu").fp8.backend == "emulated"
    (message,) = [str(warning.message) for warning in warned]
    assert message.endswith("[fallback]")
    assert len(message) < 160


def test_a_backend_that_can_run_is_kept_and_a_fallback_that_cannot_is_an_error(monkeypatch):
    monkeypatch.setattr(gate, "collect", lambda **_: machine(devices=machine().devices[:1]))
    assert gate.admit(options(fallback="none"), "cuda").fp8.backend == "te"
    monkeypatch.setattr(gate, "collect", lambda **_: machine(None))
    with warns("fallback"), raises("environment", "torchao"):
        gate.admit(options(fallback="torchao"), "cpu")


def test_fp8_ckpt_warns_of_small_layers_in_any_model(monkeypatch):
    monkeypatch.setattr(gate, "collect", lambda **_: machine(devices=machine().devices[:1]))
    with warns("layer-small", "attn.qkv (32 → 96), attn.out (32 → 32)."):
        gate.admit(options(exclude=["ffn"]), "cuda", Tiny())


def test_a_waived_error_neither_stops_a_run_nor_makes_it_fall_back():
    waived = options({"waive": ["gpu-missing", "te-missing"]}, fallback="none")
    assert gate.admit(waived, "cpu").fp8.backend == "te"
    with raises("waiver-unknown", "`gpu-missing`"):
        gate.admit(options({"waive": ["gpu-mising"]}), "cpu")


def test_the_callback_passes_a_healthy_trainer_and_stops_a_broken_one(site):
    assert train(None, callbacks=EnvironmentCheck())
    with raises("environment", "[gpu-missing]"):
        trainer(FP8Checkpointing(check=False), callbacks=EnvironmentCheck())
    site.distribution("mosaicml", "0.20.0")
    with raises("environment", "[composer-version]"):
        trainer(None, callbacks=EnvironmentCheck())
    assert train(None, callbacks=EnvironmentCheck(waive="composer-version"))


def test_the_callback_gives_a_warning_once(site):
    site.distribution("mosaicml", "0.99.0")
    with pytest.warns(ComposerExtWarning) as warned:
        train(None, callbacks=EnvironmentCheck())
    assert sum("newer-release" in str(warning.message) for warning in warned) == 1


def outcome(asked):
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always")
        try:
            return gate.admit(asked, "cpu").fp8.backend, [str(warning.message) for warning in warned]
        except ComposerExtError as error:
            return str(error)


def disagree(folder):
    rank, outcomes = torch.distributed.get_rank(), {}
    if rank == 2:
        Site(folder).distribution("torchao", "0.17.9")
        sys.path.insert(0, str(folder))
    outcomes["versions"] = outcome(options(backend="emulated"))
    outcomes["unused"] = outcome(options(backend="none"))

    def on(*gpus):
        gate.collect = lambda **_: machine(gpus[rank], devices=machine(gpus[rank]).devices[:1])

    on("H100", "H100", "L40S")
    outcomes["gpus"] = outcome(options())
    on("H100", "A100", "H100")
    outcomes["one"] = outcome(options({"waive": ["ranks-differ"]}))
    outcomes["fallback"] = outcome(options({"waive": ["ranks-differ"]}, fallback="none"))
    if rank == 1:
        gate.collect = None
    outcomes["raised"] = outcome(options(backend="none"))
    return outcomes


def test_ranks_that_disagree_are_named_on_every_rank_and_none_hangs(tmp_path):
    first, *others = run_ranks(3, disagree, tmp_path)
    for case in ("versions", "gpus", "one", "raised"):
        assert all(other[case] == first[case] for other in others)
    assert f"torchao: {version('torchao')} on ranks 0-1; 0.17.9 on rank 2" in first["versions"]
    assert first["unused"] == ("none", [])
    assert "Ranks differ in compute capability: 9.0 on ranks 0-1; 8.9 on rank 2" in first["gpus"]
    assert "On rank 1: A100 has compute capability 8.0" in first["one"]
    assert "On rank 1: The environment check raised TypeError" in first["raised"]
    assert [rank["fallback"][0] for rank in (first, *others)] == ["none"] * 3
    assert "On rank 1: Using the fallback `none`" in first["fallback"][1][0]
    assert [other["fallback"][1] for other in others] == [[], []]


def test_a_command_is_suggested_only_if_it_would_run():
    def advice(*overrides):
        with raises("environment") as raised:
            preflight(load_config("mpt-3b", overrides), "my file.yaml", overrides)
        return raised.value.fix

    assert "composer-ext check 'my file.yaml' seed=1 algorithms.fp8_ckpt.fp8.fallback=emulated" in advice("seed=1")
    assert "fallback=none --rehearse" in advice("algorithms.fp8_ckpt.fp8.recipe=delayed")
    assert "--rehearse" not in advice("variables.data_local=absent")


@pytest.mark.slow
def test_with_no_gpu_the_3b_model_stops_through_the_launcher_and_the_suggested_commands_run(tmp_path):
    folders = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    variables = os.environ | {"PATH": folders, "HF_HUB_OFFLINE": "1"}

    def run(*command):
        return subprocess.run(command, cwd=tmp_path, env=variables, capture_output=True, text=True)

    stopped = run("composer", "-n", "1", str(ROOT / "scripts/train.py"), str(ROOT / "yamls/mpt-3b.yaml"))
    output = stopped.stdout + stopped.stderr
    assert (stopped.returncode, "needs a GPU" in output, "Traceback" in output) == (1, True, False), output
    quick_start, rehearsal = [
        shlex.split(line) for line in output.splitlines() if line.strip().startswith("composer-ext")
    ]
    for command in ([*quick_start, "max_duration=2ba"], rehearsal):
        ran = run(*command)
        assert ran.returncode == 0, ran.stdout + ran.stderr
    assert not list(tmp_path.iterdir())
