"""Checkpoints that earlier releases wrote on two ranks, resumed here on one."""

import json
import shutil
from pathlib import Path

import pytest

from composer_ext.train.saving.record import find_damage, read_record
from tests.ranks import run_ranks
from tests.train.saving.kept.write import KINDS, final_loss

FORMATS = sorted(path.parent for path in Path(__file__).parent.glob("kept/*/run.yaml"))


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("kept", FORMATS, ids=lambda path: path.name)
def test_a_kept_checkpoint_resumes_to_the_unbroken_loss(tmp_path, kept, kind):
    folder = shutil.copytree(kept, tmp_path / "run", symlinks=True)
    # With another seed, only the checkpoint can lead to that loss.
    overrides = (f"variables.kind={kind}", "seed=6", "train_loader.dataset.shuffle_seed=5")
    [loss] = run_ranks(1, final_loss, folder, *overrides)
    assert loss == pytest.approx(json.loads((kept / "unbroken.json").read_text())["final_loss"], abs=0.01)


@pytest.mark.parametrize("name", ["full/ep0-ba3-rank0.pt", "sharded/ep0-ba3"])
def test_a_kept_record_is_read(name):
    checkpoint = Path(__file__).parent / "kept" / "2" / name
    record = read_record(checkpoint)
    assert (record.run_name, record.settings["optimizer.lr"]) == ("kept", 0.01)
    assert record.files and find_damage(checkpoint, record) is None
