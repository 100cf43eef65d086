"""The installer's choices, on described machines. test_fresh_installs.py runs it for real."""

import shlex
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from composer_ext.environment.compatibility import FLASH, TE, data, fitting, row_for
from composer_ext.environment.installer import command
from composer_ext.environment.installer.steps import Machine, Request, Step, plan
from composer_ext.environment.rules import judge
from composer_ext.environment.toolchain import find_tools, obstacles
from composer_ext.errors import install_command
from tests.environment.machines import job, machine, newer, severities, tools
from tests.expect import raises

ROOT = Path(__file__).parents[2]
BOTH = Request("/clone", te=True, flash=True)
CUDA_12 = {"nvidia-cudnn-cu12": "9.5.1.17", "nvidia-cublas-cu12": "12.6.4.1", "triton": "3.3.0"}


def host(torch="2.7.0", cuda="12.6", versions=CUDA_12, **changes):
    return replace(Machine("python", ("uv",), {"torch": torch, **versions}, cuda, tools(cuda)), **changes)


def installing(name, steps):
    (step,) = [step for step in steps if any(word.startswith((f"{name}[", f"{name}==")) for word in step.command)]
    return step


def left_alone(step):
    return {it.name for it in map(Requirement, step.input_lines) if it.marker and not it.marker.evaluate()}


def test_beside_torch_2_7_te_is_built_with_what_that_torch_needs():
    step = installing(TE, plan(BOTH, host(cpath="/mine")))
    assert step.command[-1] == f"{TE}[pytorch,core_cu12]==2.19.0"
    assert step.variables["NVTE_WITH_NCCL_EP"] == "0"
    assert step.variables["CPATH"].split(":") == [*tools("12.6").include_folders, "/mine"]
    assert left_alone(step) == {"torch", "torchvision", f"{TE}-cu13", *CUDA_12}


@pytest.mark.parametrize(
    ("torch", "torchao", "cublas", "cudnn", "te"),
    [("2.11.0", "0.17.0", "13.1.0.3", "9.19.0.56", "2.19.0"), ("2.16.0", "0.18.0", "13.4.3.11", "9.28.1.4", "2.21.0")],
)
def test_the_checker_has_nothing_against_what_the_installer_picks(torch, torchao, cublas, cudnn, te):
    steps = plan(BOTH, host(torch, "13.0", {"nvidia-cublas": cublas, "nvidia-cudnn-cu13": cudnn}))
    assert installing(TE, steps).command[-1] == f"{TE}[pytorch,core_cu13]=={te}"
    assert installing(FLASH, steps).command[-1] == f"{FLASH}==2.8.3"
    assert Requirement(fitting("torchao", torch)).specifier.contains(torchao)
    for backend in ("te", "torchao"):
        assert set(severities(newer(torch, torchao, cublas, cudnn, te, imports={}), job(backend)).values()) <= {"info"}


@pytest.mark.parametrize("minor", range(7, 18))
def test_every_torchao_that_the_installer_accepts_is_one_that_the_checker_does(minor):
    accepted = Requirement(fitting("torchao", f"2.{minor}.0")).specifier
    works = Requirement("torchao" + row_for(data()["torchao"]["for_torch_since"], f"2.{minor}")).specifier
    releases = list(accepted.filter(f"0.{number}.0" for number in range(30)))
    assert releases and releases == list(works.filter(releases))


def test_on_composers_torch_the_installer_keeps_the_projects_own_pins():
    declared = (ROOT / "pyproject.toml").read_text(encoding="utf-8")
    assert [name for name in ("torchao", "transformers") if f'"{fitting(name, "2.7.0")}"' not in declared] == []


def test_a_containers_own_builds_are_left_alone():
    own = {"torchvision": "0.22.0a0+95f10a4e", TE: "2.4.0+3cd6870", FLASH: "2.7.4.post1", "pytorch-triton": "3.3.0"}
    container = host("2.8.0a0+5228986c39.nv25.6", "12.9", own | {"nvidia-ml-py": "11.0"}, tools=tools(None))
    install, check = [step for step in plan(BOTH, container) if step.command]
    assert left_alone(install) == {"torch", *own}
    assert check.command[3] == "check"


@pytest.mark.parametrize(
    ("torch", "pin", "expected"),
    [
        ("2.7.1", "==2.7.0", ["torchvision==0.22.1"]),
        ("2.9.1+cu130", "==2.7.0", ["torchvision==0.24.1", "--torch-backend=cu130"]),
        ("2.11.0", ">=2.14.0", ["torchvision==0.26.0"]),
        ("2.16.0", ">=2.14.0", []),
        ("2.7.0+cpu", "==2.7.0", []),
    ],
)
def test_a_torchvision_for_another_torch_is_replaced(torch, pin, expected):
    first = plan(Request("/clone"), host(torch, versions={"torchvision": "0.1"}, torchvision_pin=pin))[0].command
    assert (first[first.index("--no-deps") + 1 :] if "--no-deps" in first else []) == expected


def test_flash_attn_fits_the_te_that_is_there_and_is_compiled_where_its_wheels_would_not_load():
    flash = Request("/clone", flash=True)
    step = installing(FLASH, plan(flash, host(versions={TE: "2.8.0"})))
    assert step.command[-3:] == ["--no-build-isolation-package", FLASH, f"{FLASH}==2.8.1"]
    assert "FLASH_ATTENTION_FORCE_BUILD" not in step.variables
    step = installing(FLASH, plan(flash, host(tools=replace(tools("12.6"), glibc="2.31"))))
    assert step.variables["FLASH_ATTENTION_FORCE_BUILD"] == "TRUE"


@pytest.mark.parametrize(
    ("broken", "naming"),
    [
        ({"nvcc": None}, "nvcc"),
        ({"nvcc": "13.0"}, "13.0"),
        ({"compiler": False}, "g++"),
        ({"absent_headers": ("nccl.h",)}, "nccl.h"),
        ({"glibc": "2.17"}, "2.17"),
    ],
)
def test_what_a_build_lacks_is_said_before_anything_runs(broken, naming):
    lacking = host(tools=replace(tools("12.6"), **broken))
    with raises("install-build-tools", naming):
        plan(BOTH, lacking)
    assert plan(Request("/clone"), lacking)


def test_a_torch_that_is_too_old_or_has_no_cuda_is_refused_and_not_replaced():
    with raises("install-torch-old", "2.6.0"):
        plan(Request("/clone"), host("2.6.0"))
    with raises("install-build-tools", "2.13.0+cpu"):
        plan(BOTH, host("2.13.0+cpu", None))


def test_a_toolkit_is_found_in_condas_layout(tmp_path, monkeypatch):
    (nvcc := tmp_path / "bin/nvcc").parent.mkdir()
    nvcc.write_text("#!/bin/sh\necho 'Cuda compilation tools, release 99.1, V99.1.85'")
    nvcc.chmod(0o755)
    monkeypatch.setenv("CUDA_HOME", str(tmp_path))
    assert "crt/host_config.h" in find_tools("99.0").absent_headers
    (tmp_path / "targets/x86_64-linux/include/crt").mkdir(parents=True)
    (tmp_path / "targets/x86_64-linux/include/crt/host_config.h").touch()
    assert list(obstacles(find_tools("99.0"), "99.0")) == []


def test_a_printed_step_does_what_the_step_does():
    program = "import os, sys; print(repr((os.environ['A'], sys.argv[1], sys.stdin.read())))"
    step = Step("", [sys.executable, "-c", program, "my clone[a,b]"], {"A": "$b c"}, ['x; y == "z"', "w>=1"])
    printed = subprocess.check_output(["sh", "-c", step.as_shell()], text=True)
    assert printed.strip() == repr(("$b c", "my clone[a,b]", 'x; y == "z"\nw>=1\n'))


def test_a_failed_step_stops_it_and_pips_index_reaches_uv_unprinted(tmp_path, monkeypatch, capsys):
    address = "file:///index-with-a-secret"
    monkeypatch.setenv("PIP_INDEX_URL", address)
    monkeypatch.delenv("UV_INDEX_URL", raising=False)
    monkeypatch.chdir(tmp_path)
    steps = [Step("One.", ["sh", "-c", "echo $UV_INDEX_URL > one; exit 3"]), Step("Two.", ["touch", "two"])]
    monkeypatch.setattr(command, "plan", lambda *_: steps)
    monkeypatch.setattr(command, "look", host)
    assert (command.main(["--dry-run"], ROOT), list(tmp_path.iterdir())) == (0, [])
    assert command.main([], ROOT) == 1
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"one": f"{address}\n"}
    printed = "".join(capsys.readouterr())
    assert ("[install-step]" in printed, "touch two" in printed, address in printed) == (True, True, False)


def test_it_needs_only_the_standard_library_and_takes_the_newest_torch_where_there_is_none(tmp_path):
    def run(*flags):
        bare = [sys.executable, "-I", "-S", ROOT / "scripts/install.py", "--dry-run", *flags]
        return subprocess.run(bare, capture_output=True, text=True, cwd=tmp_path)

    ran = run("--te", "--extras", "HF, plot")
    assert (ran.returncode, ran.stdout.split()[-2:]) == (0, ["torch", "torchvision"]), ran.stderr
    ran = run("--extras", "hf,plots")
    assert (ran.returncode, "`plot`" in ran.stderr) == (2, True)


def test_the_readme_gives_the_commands_that_the_fixes_give(monkeypatch, tmp_path):
    monkeypatch.chdir(ROOT)
    fixes = {found.id: found.fix for found in judge(machine(te=None, packages={FLASH: None}), job())}
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    assert f"\n{fixes['te-missing']}\n" in readme
    assert f"`{fixes['flash-missing']}`" in readme
    monkeypatch.chdir(tmp_path)
    assert Path(shlex.split(install_command())[1]).samefile(ROOT / "scripts/install.py")
