"""fp8_ckpt under DDP, Composer's FSDP2 and Composer's FSDP1. tests/te runs the same on Transformer Engine."""

import pytest

from tests.parallel.exactness import MODES, PARTS, jobs_in_their_trainers
from tests.parallel.jobs import gap, on_ranks


@pytest.fixture(scope="module")
def runs():
    return on_ranks(2, jobs_in_their_trainers({"backend": "emulated"}))


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wrapper", ["DDP", "FSDP2", "FSDP1"])
def test_checkpointing_changes_no_bit_and_happens_once(runs, wrapper, mode):
    plain, checkpointed = runs[wrapper, "none"], runs[wrapper, mode]
    assert gap(checkpointed["result"], plain["result"]) == 0
    assert (plain["block runs"], checkpointed["block runs"]) == (1, 2)
    assert checkpointed["reentrant"] == MODES[mode]
    assert checkpointed["wrapped"] == ([] if wrapper == "DDP" else ["model", "model.blocks.0", "model.blocks.1"])


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("wrapper", ["FSDP2", "FSDP1"])
def test_units_inside_a_checkpoint_change_no_bit(runs, wrapper, mode):
    # FSDP1 splits a unit's weights as one flat tensor, so a rank's share depends on the units.
    plain = runs["FSDP1", "none", "parts"] if wrapper == "FSDP1" else runs[wrapper, "none"]
    checkpointed = runs[wrapper, mode, "parts"]
    assert gap(checkpointed["result"], plain["result"]) == 0
    assert checkpointed["wrapped"] == ["model", *(f"model.blocks.{index}.{part}" for index in (0, 1) for part in PARTS)]


def test_a_checkpoint_inside_an_fsdp1_unit_is_exact_or_refused(runs):
    assert gap(runs["FSDP1", "ffn"]["result"], runs["FSDP1", "none"]["result"]) == 0
    assert runs["FSDP1", "ffn", "reentrant"].id == "reentrant-splits-unit"


def test_a_unit_that_casts_its_inputs_is_refused_inside_a_checkpoint(runs):
    assert runs["FSDP2", "casting"].id == "unit-inside-checkpoint"
