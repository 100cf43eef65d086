import os
import re
import subprocess
import sys
from pathlib import Path

import pytest

from composer_ext.cli.main import main
from composer_ext.environment.findings import IDS
from composer_ext.environment.gpus import find_gpu, match_gpu
from composer_ext.errors import install_command
from tests.expect import raises

ROOT = Path(__file__).parents[2]
FP8 = "algorithms.fp8_ckpt.fp8"
NO_FP8 = f"{FP8}.backend=none"


def test_json_has_the_fixed_fields_and_warnings_exit_0(check):
    status, found = check("quickstart")
    assert (status, list(found)) == (0, ["fallback"])
    assert found["fallback"].keys() == {"id", "severity", "message", "fix"}


def test_the_table_keeps_each_fix_on_one_line(capsys):
    with pytest.raises(SystemExit) as ending:
        main(["check", "mpt-125m", "run_name=a [b]", "--gpu", "h100"])
    lines = capsys.readouterr().out.splitlines()
    assert ending.value.code == 1
    assert f"  te-missing: {install_command('--te')}" in lines
    assert any("composer-ext check mpt-125m 'run_name=a [b]' --probe" in line for line in lines)
    assert lines[-1].endswith("The run can't work as it is.")


@pytest.mark.parametrize(
    "arguments",
    [
        ["no-such.yaml"],
        ["quickstart", "not an override"],
        ["--gpu", "h10"],
        ["--world-size", "0"],
        ["--waive", "te-mising"],
        ["--probe"],
        ["quickstart", "--probe", "--gpu", "h100"],
        ["optimizer.lr=1"],
    ],
)
def test_wrong_usage_exits_2_with_nothing_on_stdout(arguments, capsys):
    with pytest.raises(SystemExit) as ending:
        main(["check", *arguments, "--json"])
    assert (ending.value.code, capsys.readouterr().out) == (2, "")


def test_without_a_yaml_the_defaults_and_their_overrides_are_judged(check):
    status, found = check()
    assert (status, found.keys()) == (1, {"gpu-missing", "te-missing"})
    assert check(NO_FP8) == (0, {})


def test_waivers_from_the_command_line_and_the_yaml_add_up(check):
    assert check("mpt-3b", "--waive", "gpu-missing")[0] == 1
    status, found = check("mpt-3b", "algorithms.fp8_ckpt.check={waive: [te-missing]}", "--waive", "gpu-missing")
    assert (status, found["te-missing"]["severity"]) == (0, "info")
    assert found["te-missing"]["message"].startswith("Waived error")
    plain = ("mpt-3b", "algorithms.fp8_ckpt=false", "--world-size", 24)
    assert [check(*plain)[0], check(*plain, "callbacks.environment_check.waive=batch-size")[0]] == [1, 0]


@pytest.mark.parametrize(
    ("overrides", "words"),
    [
        (["model.d_modle=64", "optimizer.lr=fast"], "2 settings are wrong"),
        ([f"{FP8}.exclude=[ffn.upproj]"], "Did you mean `ffn.up_proj`"),
        (["algorithms.fp8_ckpt.checkpoint.targets={ffn: range-40-50}"], "picks no block"),
        (["model.n_layers=1000000000"], "10,000"),
        (["fsdp_config.data_parallel_shard_degree=3"], "does not fit 8 ranks"),
        (["algorithms.fp8_ckpt.check={waive: [te-mising]}"], "Did you mean `te-missing`"),
    ],
)
def test_a_wrong_yaml_is_a_finding(check, overrides, words):
    status, found = check("mpt-3b", NO_FP8, *overrides, "--world-size", 8)
    assert (status, words in found["config"]["message"] + found["config"]["fix"]) == (1, True)


def test_the_dropped_triton_attention_is_refused(check):
    status, found = check("mpt-3b", "model.attn_config.attn_impl=triton")
    assert (status, "Use `flash`" in found["config"]["message"]) == (1, True)


def test_fp8_that_nothing_would_run_in(check):
    for override in (f"{FP8}.exclude=[attn, ffn]", f"{FP8}.bf16_blocks=all", "model.d_model=2500"):
        assert check("mpt-3b", f"{FP8}.backend=emulated", override)[1]["fp8-unused"]["severity"] == "error"
    status, found = check("mpt-3b", "algorithms.fp8_ckpt=false", "precision=amp_fp8")
    assert (status, "Nothing would run in FP8" in found["config"]["message"]) == (1, True)


def test_the_world_size_divides_the_batch(check):
    assert check("mpt-3b", NO_FP8, "--world-size", 8)[0] == 0
    status, found = check("mpt-3b", NO_FP8, "--world-size", 24)
    assert (status, "global_train_batch_size=528" in found["batch-size"]["fix"]) == (1, True)


def test_paths(check, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("text.txt").write_text("text")
    Path("runs/mpt-3b").mkdir(parents=True)
    Path("runs/mpt-3b/ep0-ba8-rank0.pt").touch()

    def faults(*overrides):
        return [*check("mpt-3b", NO_FP8, *overrides)[1]]

    assert faults("variables.data_local=text.txt", "save_folder=new/{run_name}") == []
    assert faults("variables.data_local=cache", "variables.data_remote=s3://bucket", "save_folder=s3://bucket") == []
    assert faults("variables.data_local=absent") == faults("variables.data_local=s3://bucket") == ["data-path"]
    assert faults("variables.data_local=cache", "variables.data_remote=absent") == ["data-path"]
    assert faults("save_folder=text.txt/run") == faults("save_folder=runs/{run_name}") == ["save-path"]
    assert faults("save_folder=runs/{run_name}", "autoresume=true", "load_path=absent.pt") == []
    assert faults("load_path=runs/{run_name}/ep0-ba8-rank{rank}.pt") == []
    assert faults("load_path=runs/{run_name}/ep0-ba9-rank{rank}.pt") == ["load-path"]
    assert not Path("new").exists()


def test_gpu_names():
    assert [find_gpu(name).name for name in ("H100", "h100-sxm", "RTX 4090", "a100-80gb")] == [
        *("h100", "h100", "rtx4090", "a100")
    ]
    assert [match_gpu(f"NVIDIA {name}").name for name in ("H100 PCIe", "L40S", "L4")] == ["h100-pcie", "l40s", "l4"]
    with raises("gpu-unknown", "a100-40gb"):
        find_gpu("a100-40gb")


def test_neither_help_nor_the_check_imports_torch_or_composer(site):
    site.module("torch/__init__.py")  # An empty one keeps the check's children quick.
    program = (
        "import sys\nfrom composer_ext.cli.main import main\n"
        "try: main(sys.argv[1:])\nfinally: print('imported', *{'torch', 'composer'} & sys.modules.keys())"
    )
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(site.folder), str(ROOT)])}
    for arguments in (["check", "--help"], ["check", "mpt-3b"]):
        ran = subprocess.run([sys.executable, "-c", program, *arguments], env=variables, capture_output=True, text=True)
        assert ran.stdout.splitlines()[-1] == "imported"


def test_the_docs_list_every_id_and_the_source_can_give_each():
    page = (ROOT / "docs/findings.md").read_text(encoding="utf-8")
    assert dict(re.findall(r"^\| `([a-z0-9-]+)` \| (.+) \|$", page, re.MULTILINE)) == IDS
    files = [file for file in (ROOT / "composer_ext").rglob("*.py") if file.name != "findings.py"]
    source = "".join(file.read_text(encoding="utf-8") for file in files)
    assert set(re.findall(r'(?<!\.)(?:Finding|_verdict|failure|from_error)\(\s*"([a-z0-9-]+)"', source)) <= IDS.keys()
    assert [finding_id for finding_id in IDS if f'"{finding_id}"' not in source] == []
