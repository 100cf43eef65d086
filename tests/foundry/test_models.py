import json
import subprocess
from pathlib import Path

import pytest

from tests.foundry.model_cases import INITS, MODELS

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def report(foundry_python):
    command = [foundry_python, "-m", "tests.foundry.compare_models"]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stderr[-3000:]
    return json.loads(result.stdout.splitlines()[-1])


@pytest.mark.parametrize("name", MODELS)
def test_same_logits_loss_and_gradients_on_the_same_weights(report, name):
    gaps = report["models"][name]
    assert max(gaps["logits"], gaps["loss"], gaps["gradients"]) < 1e-5
    assert gaps["order"], "optimizer state is matched to parameters by position"


@pytest.mark.parametrize("name", ["default", "untied"])
def test_flops_are_counted_alike(report, name):
    assert report["models"][name]["flops"] == 1


@pytest.mark.parametrize("name", INITS)
def test_weights_start_from_the_same_distributions(report, name):
    assert report["inits"][name] < 0.1


def test_lion_takes_the_same_steps(report):
    assert report["lion"] < 1e-6
