"""Checkpoints that earlier releases wrote on two ranks, resumed here on one."""

import json
import shutil
from pathlib import Path

import pytest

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
