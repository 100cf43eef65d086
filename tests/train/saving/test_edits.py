"""What the YAML says at a resume takes effect. The oracle is an unbroken run whose optimizer is changed by hand."""

import math
import shutil

import pytest
from composer import Callback

from tests.expect import raises
from tests.parallel.jobs import gap, on_ranks, settings, train

ADAMW = {"name": "decoupled_adamw", "lr": 0.01, "weight_decay": 1e-4}
EDITED = {**ADAMW, "lr": 0.002, "betas": [0.5, 0.6], "weight_decay": 9e-4}
SHARDED = {"state_dict_type": "sharded"}


class ByHand(Callback):
    def batch_end(self, state, logger):
        if state.timestamp.batch >= 2:
            state.optimizers[0].param_groups[0].update(lr=0.002, initial_lr=0.002, betas=(0.5, 0.6), weight_decay=9e-4)


class Rates(Callback):
    def __init__(self):
        self.seen = []

    def batch_start(self, state, logger):
        self.seen.append([group["lr"] for group in state.optimizers[0].param_groups])


def saving(folder, **keys):
    return settings(
        **{"save_folder": str(folder), "autoresume": True, "optimizer": ADAMW, "max_duration": "2ba", **keys}
    )


def edit_warnings(result):
    return [message for message in result.warnings if message.endswith("[resume-edited]")]


def edited_and_by_hand(folder, fsdp, with_record=True):
    train(saving(folder, fsdp_config=fsdp))
    if not with_record:
        shutil.rmtree(folder / ".records")
    resumed = train(saving(folder, fsdp_config=fsdp, optimizer=EDITED, max_duration="4ba"))
    return resumed, train(settings(fsdp_config=fsdp, optimizer=ADAMW, max_duration="4ba"), [ByHand()])


def assert_took_effect(resumed, by_hand):
    assert gap(resumed, by_hand) == 0
    [message] = edit_warnings(resumed)
    assert all(name in message for name in ("optimizer.lr 0.01 → 0.002", "optimizer.betas", "optimizer.weight_decay"))


@pytest.mark.parametrize(("fsdp", "with_record"), [(None, True), (None, False), (SHARDED, False)])
def test_edited_optimizer_settings_take_effect(tmp_path, fsdp, with_record):
    assert_took_effect(*edited_and_by_hand(tmp_path, fsdp, with_record))


def test_they_take_effect_on_two_ranks(tmp_path):
    kinds = {"full": {}, "sharded": SHARDED}
    for runs in on_ranks(2, {name: (edited_and_by_hand, tmp_path / name, it) for name, it in kinds.items()}).values():
        assert_took_effect(*runs)


@pytest.mark.parametrize(
    ("edit", "naming"),
    [
        ({"scheduler": {"name": "linear_decay", "alpha_f": 0.5}}, "scheduler.name cosine → linear_decay"),
        ({"max_duration": "5ba"}, "max_duration 4ba → 5ba"),
        ({"max_duration": "640tok"}, "max_duration"),
    ],
)
def test_an_edited_schedule_holds_from_the_first_batch(tmp_path, edit, naming):
    keys = {"optimizer": ADAMW, "scheduler": {"name": "cosine"}, "max_duration": "4ba"}
    train(settings(**keys, save_folder=str(tmp_path), save_interval="2ba"))
    result = train(settings(**keys | edit, load_path=str(tmp_path / "ep0-ba2-rank0.pt")), [resumed := Rates()])
    train(settings(**keys | edit), [unbroken := Rates()])
    assert resumed.seen == unbroken.seen[2:]
    assert naming in edit_warnings(result)[0]


@pytest.mark.parametrize("fsdp", [None, SHARDED], ids=["full", "sharded"])
def test_a_new_parameter_group_takes_its_own_rate(tmp_path, fsdp):
    train(saving(tmp_path, fsdp_config=fsdp))
    grouped = {**ADAMW, "param_groups": [{"param_str_match": "norm", "lr": 0.5}]}
    train(saving(tmp_path, fsdp_config=fsdp, optimizer=grouped, max_duration="4ba"), [rates := Rates()])
    assert rates.seen == [[0.01, 0.5]] * 2


def test_training_for_longer_is_no_edit_and_amsgrad_can_be_turned_on(tmp_path):
    train(saving(tmp_path))
    assert not edit_warnings(train(saving(tmp_path, max_duration="3ba")))
    result = train(saving(tmp_path, optimizer={**ADAMW, "amsgrad": True}, max_duration="4ba"))
    assert "optimizer.amsgrad" in edit_warnings(result)[0]
    assert all(math.isfinite(weight.sum()) for weight in result.weights.values())


def test_a_weight_that_was_frozen_has_no_moments_to_resume_with(tmp_path):
    train(saving(tmp_path, optimizer={**ADAMW, "disable_grad": "wpe"}))
    with raises("checkpoint-load", naming="wpe"):
        train(saving(tmp_path, max_duration="3ba"))
