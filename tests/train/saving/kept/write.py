"""Write the checkpoints that later releases must load: python -m tests.train.saving.kept.write FOLDER

FOLDER is a new one beside `1`, with a run.yaml and its text. Add one whenever a stored format changes, and never
write an old one again.
"""

import contextlib
import json
import sys
from pathlib import Path

from composer_ext.train.config.load import load_config
from composer_ext.train.run import run
from tests.ranks import run_ranks

KINDS = ("full", "sharded")


def final_loss(folder, *overrides):
    # Paths stay relative, since a checkpoint records its own.
    with contextlib.chdir(folder):
        return run(load_config("run.yaml", overrides)).state.total_loss_dict["loss/train/total"]


def write(folder):
    for kind in KINDS:
        final_loss(folder, f"variables.kind={kind}", "max_duration=3ba")
    return final_loss(folder, "save_folder=null", "autoresume=false")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    if any((folder / kind).exists() for kind in KINDS):
        sys.exit(f"{folder} has its checkpoints already.")
    loss = run_ranks(2, write, folder)[0]
    (folder / "unbroken.json").write_text(json.dumps({"final_loss": loss}) + "\n")
