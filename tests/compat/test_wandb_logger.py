"""The real wandb, offline."""

import os
from pathlib import Path
from unittest.mock import patch

import pytest

from composer_ext.train.run import run
from tests.train.small import NO_FP8, small


@pytest.fixture
def wandb(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {f"WANDB_{name}DIR": str(tmp_path) for name in ("", "CACHE_", "CONFIG_", "DATA_")}
    with patch.dict(os.environ, folders, WANDB_MODE="offline", WANDB_ERROR_REPORTING="false", WANDB_CONSOLE="off"):
        import wandb

        yield wandb
        wandb.teardown()


@pytest.mark.parametrize(("rank_zero_only", "name"), [(True, b"my-run"), (False, b"my-run-rank0")])
def test_a_run_logs_its_settings_metrics_and_checkpoint(wandb, rank_zero_only, name):
    logger = f"loggers.wandb={{project: my-project, log_artifacts: true, rank_zero_only: {rank_zero_only}}}"
    trainer = run(small(NO_FP8, logger, "run_name=my-run", "max_duration=1ba", "save_folder=saved"))
    destination = trainer.logger.destinations[0]
    assert destination.project == "my-project"
    (log,) = Path(destination.run_dir).parent.glob("*.wandb")
    for expected in (name, b"n_params", b"loss/train/total", b"ep0-ba1-rank0.pt"):
        assert expected in log.read_bytes()
    assert wandb.run is None
