"""Signals at chosen events of real runs. benchmarks/signals.py sends them at random moments."""

import os
import signal
import subprocess
import sys
import warnings
from dataclasses import dataclass
from pathlib import Path
from unittest.mock import patch

import psutil
import pytest
import torch
from composer import Callback, Event
from torch.overrides import TorchFunctionMode

from composer_ext.train.build import build_trainer
from composer_ext.train.config.load import parse_config
from composer_ext.train.run import run
from composer_ext.train.saving.poll import ANSWERED, ASKING
from tests.parallel.jobs import DROPOUT, EVAL, TEXT, Result, gap, settings, train, weights_of
from tests.ranks import run_ranks

TERM, USR1 = signal.SIGTERM, signal.SIGUSR1
KEYS = {
    **EVAL,
    "model": DROPOUT,
    "train_loader": TEXT | {"num_workers": 1, "persistent_workers": False},
    "eval_subset_num_batches": 2,
    "eval_interval": "3ba",
    "train_subset_num_batches": 4,
    "max_duration": "7ba",
    "global_train_batch_size": 4,
    "fsdp_config": {"state_dict_type": "sharded"},
}


def signal_from_outside(number):
    """To this process and all that it has started, as SLURM and torchrun send it."""
    processes = [os.getpid(), *(child.pid for child in psutil.Process().children())]
    subprocess.run(["bash", "-c", f"kill -{int(number)} {' '.join(map(str, processes))}"], check=False)


@dataclass(eq=False)
class SignalAt(Callback):
    event: Event
    batch: int
    rank: int | None
    number: int

    def run_event(self, event, state, logger):
        here = self.rank in (None, torch.distributed.get_rank())
        if here and (event, state.timestamp.batch) == (self.event, self.batch):
            signal_from_outside(self.number)


def attempt(yaml, *more):
    """The exit status, the checkpoint that is then the latest, and the warnings. With status 0, the weights instead."""

    def build(config, callbacks):
        return build_trainer(config, callbacks=[*callbacks, *more])

    with patch("composer_ext.train.run.build_trainer", build), warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            return Result(weights_of(run(parse_config(yaml))), None, [])
        except SystemExit as exit:
            link = Path(yaml.get("save_folder", "."), "latest")
            ids = [str(it.message).rpartition("[")[2][:-1] for it in caught]
            return exit.code, link.is_symlink() and link.readlink().name, ids


def preempted_again_and_again(folder):
    saving = {"save_folder": str(folder), "save_latest_filename": "latest", "autoresume": True, "save_interval": "5ba"}
    yaml = settings(**KEYS, **saving, save_in_background=True)
    stops = {
        "while starting": SignalAt(Event.AFTER_LOAD, 0, None, TERM),
        "before the first batch": SignalAt(Event.EPOCH_START, 0, 1, USR1),
        "in a step": SignalAt(Event.AFTER_FORWARD, 1, 1, TERM),
        "in an evaluation": SignalAt(Event.EVAL_AFTER_FORWARD, 3, 0, TERM),
        "between epochs": SignalAt(Event.EPOCH_END, 4, 1, TERM),
        "in a background save": SignalAt(Event.BATCH_CHECKPOINT, 5, 1, TERM),
    }
    results = {name: attempt(yaml, stop) for name, stop in stops.items()}
    return results | {
        "resumed": attempt(yaml),
        "unbroken": train(settings(**KEYS)),
        "no folder": attempt(settings(), SignalAt(Event.BATCH_END, 1, 0, TERM)),
        "exports": exported_despite_signals(folder / "exporting"),
        "compressing": while_compressing(settings(**saving | {"save_folder": str(folder / "gz")})),
    }


def exported_despite_signals(folder):
    """Half way and at the end, each time in the evaluation that comes before the export."""
    exporting = {"hf_checkpointer": {"save_folder": str(folder), "save_interval": "0.5dur"}, "fp8_monitor": {}}
    keys = {"max_duration": "1ep", "eval_interval": "2ba", "eval_subset_num_batches": 3, "train_loader": TEXT}
    keys |= {"save_folder": str(folder), "autoresume": True, "callbacks": exporting}
    yaml = settings(**KEYS | keys, fp8_ckpt={"fp8": {"backend": "emulated"}, "compile": False})
    statuses = [attempt(yaml, SignalAt(Event.EVAL_START, batch, 1, USR1))[0] for batch in (2, 4)]
    return statuses, sorted(it.parent.name for it in folder.glob("huggingface/*/config.json"))


def while_compressing(yaml):
    class SignalsWhenSaved(Callback):
        def state_dict(self):
            return {"signal": self}

        def __reduce__(self):  # gzip is running by now.
            signal_from_outside(USR1)
            return dict, ()

    return attempt(yaml | {"save_interval": "1ba", "save_filename": "{batch}.pt.gz"}, SignalsWhenSaved())


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    return run_ranks(2, preempted_again_and_again, tmp_path_factory.mktemp("preempted"))


@pytest.mark.parametrize(
    ("moment", "status", "latest"),
    [
        ("while starting", 143, False),
        ("before the first batch", 138, False),
        ("in a step", 143, "ep0-ba2"),
        ("in an evaluation", 143, "ep0-ba3"),
        ("between epochs", 143, "ep1-ba4"),
        ("in a background save", 143, "ep1-ba5"),
        ("compressing", 138, "1.pt.gz"),
        ("no folder", 143, False),
    ],
)
def test_all_ranks_stop_after_the_same_batch_and_save_it(ranks, moment, status, latest):
    assert [results[moment][:2] for results in ranks] == [(status, latest)] * 2
    warned = {"in an evaluation": {"eval-cut-short"}, "no folder": {"stopped-unsaved"}}.get(moment, set())
    assert {"eval-cut-short", "stopped-unsaved"} & {*ranks[0][moment][2]} == warned


def test_the_run_ends_as_the_unbroken_one(ranks):
    assert gap(ranks[0]["resumed"], ranks[0]["unbroken"]) == 0


def test_an_export_that_is_due_after_an_evaluation_that_is_cut_short_is_written(ranks):
    assert ranks[0]["exports"] == ([138, 138], ["ba2", "ba4"])


def test_composer_waits_for_the_device_between_a_poll_and_its_answer():
    class Log(TorchFunctionMode, Callback):
        entries = []

        def run_event(self, event, state, logger):
            self.entries.append("ask" if event in ASKING else "answer" if event in ANSWERED else None)

        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function is torch.Tensor.item and sys._getframe(1).f_code.co_name == "_iter_dataloader":
                self.entries.append("wait")
            return function(*args, **(kwargs or {}))

    with Log() as log:
        train(settings(max_duration="1ba", **EVAL | {"eval_subset_num_batches": 2}), [log])
    entries = list(filter(None, log.entries))
    assert [entries[at - 2 : at] for at, entry in enumerate(entries) if entry == "answer"] == [["ask", "wait"]] * 3
