import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow


def run_report(folder, *arguments):
    command = [sys.executable, Path(__file__).parents[1] / "scripts" / "gpu_report.py", "--miniature", *arguments]
    # Without llm-foundry, whose import would double the time.
    environment = {name: value for name, value in os.environ.items() if name != "COMPOSER_EXT_FOUNDRY_PYTHON"}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True)
    report = (folder / "gpu-report.md").read_text(encoding="utf-8")
    data = {
        key: value for line in report.splitlines() if line.startswith('{"') for key, value in json.loads(line).items()
    }
    return done.returncode, report, data


def test_the_gpu_report_in_miniature(tmp_path):
    status, report, data = run_report(tmp_path, "--minutes=14")
    assert status == 0, report
    assert "No figure below is a GPU result" in report
    assert "| skipped: needs a CUDA GPU" in report
    assert "| matmuls |" in report
    ran = [row for row in data["speeds"] if row["status"] == "ok"]
    assert [(row["name"].split()[0], row["microbatch"]) for row in ran] == [
        *(("ours,", 2), ("ours,", 4)),
        *(("torchao", 2), ("torchao", 4), ("torchao", 4)),
    ]
    assert ran[0]["predicted"] > 0
    assert [row["status"] for row in data["variants"]] == ["ok", "ok"]


def test_a_part_that_fails_is_reported_and_the_rest_goes_on(tmp_path):
    status, report, data = run_report(tmp_path, "--part=ours", "--part=compare", "no_such_key=1")
    assert status == 1
    assert [row["status"] for row in data["speeds"]] == ["FAILED"]
    assert all("no_such_key" in section for section in report.split("\n## ")[1:3])
    assert "Failed: Speed, The part `compare`." in report
