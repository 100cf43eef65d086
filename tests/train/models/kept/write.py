"""Write a LoRA checkpoint that later releases must resume and export: python -m tests.train.models.kept.write FOLDER

FOLDER is a new one beside `lora-1`, with a run.yaml and the files that it names. Never write an old one again.
"""

import contextlib
import os
import shutil
import sys
import tempfile
from pathlib import Path

from safetensors.torch import save_file

from composer_ext.train.config.load import load_config
from composer_ext.train.run import run
from tests.train.export.runs import logits_of


def last_logits(*overrides):
    """After the working directory's run."""
    return logits_of(run(load_config("run.yaml", overrides)).state.model)[:, -1].clone()


if __name__ == "__main__":
    folder = Path(sys.argv[1]).resolve()
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(shutil.copytree(folder, Path(scratch, "run"))):
        os.environ["COMPOSER_EXT_CACHE"] = scratch
        logits = {"unbroken": last_logits("save_folder=saved", "save_interval=2ba", "save_filename={batch}.pt")}
        logits["saved"] = last_logits("max_duration=2ba")
        shutil.copy("saved/2.pt", folder)
        save_file(logits, folder / "logits.safetensors")
