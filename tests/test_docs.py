"""The manual's examples run, and its links lead somewhere. What needs a GPU, or takes minutes, is fenced as `text`."""

import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
import yaml

from composer_ext.train.config.load import SHIPPED, load_config

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# Tests run in an environment that these steps have made already.
INSTALL = re.compile(r"python3 -m venv .*pip install .*? && ")


def examples(language):
    return [
        pytest.param(text, id=f"{page.stem}-{number}")
        for page in PAGES
        for number, text in enumerate(re.findall(rf"^```{language}\n(.*?)^```", page.read_text("utf-8"), re.M | re.S))
    ]


@pytest.mark.parametrize("text", examples("yaml"))
def test_yaml_is_valid_in_the_quick_start(text, tmp_path):
    settings = yaml.safe_load((SHIPPED / "quickstart.yaml").read_text("utf-8")) | yaml.safe_load(text)
    (tmp_path / "run.yaml").write_text(yaml.safe_dump(settings))
    assert load_config(tmp_path / "run.yaml").model_fields_set >= yaml.safe_load(text).keys()


@pytest.mark.parametrize("text", examples("python"))
def test_python_runs(text):
    names = {}
    exec(text, names)
    assert any(getattr(value, "__module__", "").startswith("composer_ext") for value in names.values())


@pytest.mark.slow
@pytest.mark.parametrize("text", examples("bash"))
def test_commands_run(text, tmp_path):
    for folder in ("scripts", "yamls"):
        (tmp_path / folder).symlink_to(ROOT / folder)
    # .ci/run runs the README's test command.
    script = "\n".join(INSTALL.sub("", line) for line in text.splitlines() if "pytest" not in line)
    environment = os.environ | {"PATH": os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])}
    done = subprocess.run(["bash", "-ec", script], cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout + done.stderr and "Traceback" not in done.stderr


def test_the_readmes_fine_tuning_commands_are_those_that_the_walkthrough_runs():
    readme, walkthrough = (
        re.findall(r"^```sh\n(.*?)^```", (ROOT / name).read_text("utf-8"), re.M | re.S)[0]
        for name in ("README.md", "docs/finetuning.md")
    )
    assert walkthrough.startswith(readme)


def test_the_figures_cite_every_benchmark():
    cited = re.findall(r"`(?:python -m benchmarks\.)?(\w+)", (ROOT / "docs/figures.md").read_text("utf-8"))
    scripts = [path.stem for path in ROOT.glob("benchmarks/*.py") if '"__main__"' in path.read_text("utf-8")]
    assert scripts and [name for name in scripts if name not in cited] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)(?:#([^)]*))?\)", page.read_text("utf-8")):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in PAGES[0].read_text("utf-8")] == []
