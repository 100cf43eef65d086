"""Real broken packages, on the path of the child that imports them."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from composer_ext.environment import imports
from composer_ext.environment.compatibility import before
from composer_ext.errors import install_command
from composer_ext.train.config.load import load_config
from composer_ext.train.preflight.gate import preflight
from tests.expect import raises, warns
from tests.te_harness.wheel import fetch

ROOT = Path(__file__).parents[2]
H100 = ("mpt-3b", "model.attn_config.attn_impl=flash", "--gpu", "h100", "--world-size", 8)
NO_FP8 = "algorithms.fp8_ckpt.fp8.backend=none"


@pytest.fixture
def site(site):
    """A child imports torch before each library. An empty one saves it seconds, and this process keeps the real one."""
    site.module("torch/__init__.py")
    return site


def python(*arguments, path, **variables):
    variables = os.environ | {"PYTHONPATH": os.pathsep.join([str(path), str(ROOT)]), **variables}
    return subprocess.run([sys.executable, *map(str, arguments)], env=variables, capture_output=True, text=True)


def test_a_healthy_install_passes_from_a_login_node(site, check):
    site.te("raise RuntimeError('0 active drivers ([]). There should only be one.')")
    site.flash()
    for gpu in ("h100", "l40s"):
        status, found = check("mpt-3b", "--gpu", gpu, "--world-size", 8)
        assert (status, found.keys()) == (0, {"not-checked", "gpu-memory"})
    assert check("mpt-3b", NO_FP8, "--gpu", "a100", "--world-size", 8)[0] == 0


def test_mxfp8_on_a_b200_needs_a_torch_with_kernels_for_it(site, check):
    site.te()
    site.flash()
    status, found = check("mpt-3b", "--gpu", "b200", "--world-size", 8, "algorithms.fp8_ckpt.fp8.recipe=mxfp8")
    too_old = before(torch.version.cuda, "12.8")
    assert (status, found.keys() - {"not-checked", "gpu-memory"}) == ((1, {"cuda-version"}) if too_old else (0, set()))


def test_a_source_build_passes(site, check):
    site.distribution("transformer-engine", "2.12.0+5671fd3", pure_python=False)
    site.module("transformer_engine/pytorch/__init__.py")
    site.module("transformer_engine/__init__.py")
    assert check(*H100)[0] == 0


def test_the_real_bare_wheel(site, check, monkeypatch):
    monkeypatch.syspath_prepend(fetch("2.19.0"))
    status, found = check(*H100)
    assert (status, found["te-packages"]["severity"]) == (1, "error")
    assert found["te-packages"]["fix"] == f"pip uninstall -y transformer-engine && {install_command('--te')}"
    status, found = check(*H100, NO_FP8)
    assert (status, found["te-import"]["severity"]) == (0, "warning")
    assert "empty `transformer-engine` meta package" in found["te-import"]["message"]

    with raises("environment", "[te-packages]"):
        preflight(load_config("mpt-3b"), "mpt-3b")
    with warns("te-import"):
        preflight(load_config("mpt-3b", [NO_FP8]), "mpt-3b")
    with pytest.raises(ImportError):
        import transformer_engine  # noqa: F401


@pytest.mark.slow
def test_the_train_script_survives_the_bare_wheel_that_kills_import_composer():
    assert "Traceback" in python("-c", "import composer", path=fetch("2.19.0")).stderr
    trained = python(ROOT / "scripts/train.py", "quickstart", "max_duration=2ba", path=fetch("2.19.0"))
    assert (trained.returncode, "Trained to batch 2" in trained.stderr) == (0, True), trained.stderr


def test_a_te_extension_built_for_another_torch(site, check):
    site.extension_for_another_torch("transformer_engine_torch")
    site.te("import transformer_engine_torch")
    found = check(*H100)[1]["te-import"]
    assert found["severity"] == "error"
    assert "undefined symbol: _ZN3c105ErrorC2" in found["message"]
    assert f"in {Path(torch.__file__).parent}, with the C++11 ABI" in found["message"]
    assert found["fix"].startswith("pip uninstall -y transformer-engine ")


def test_a_flash_attn_built_for_another_torch_also_breaks_te(site, check):
    site.extension_for_another_torch("flash_attn_2_cuda")
    site.flash("import flash_attn_2_cuda")
    site.te("import flash_attn")
    found = check(*H100)[1]
    assert (found["flash-import"]["severity"], "undefined symbol" in found["flash-import"]["message"]) == (
        "error",
        True,
    )
    assert "FLASH_ATTENTION_FORCE_BUILD=TRUE" in found["flash-import"]["fix"]
    assert found["te-import"]["fix"] == found["flash-import"]["fix"]


def te_that_needs(site, library):
    """A core linked against a library that is then not to be found."""
    needed = site.library("needed.so", "int f(void) { return 0; }", f"-Wl,-soname,{library}")
    core = site.library("core.so", "int f(void); int g(void) { return f(); }", "-x", "none", needed)
    site.te(f"import ctypes; ctypes.CDLL({str(core)!r})")


def test_cudnn_off_the_loaders_path(site, check):
    te_that_needs(site, "libcudnn_adv.so.99")
    found = check(*H100)[1]["te-import"]
    assert "libcudnn_adv.so.99: cannot open shared object file" in found["message"]
    exported = subprocess.check_output(["sh", "-c", f'{found["fix"]}; echo "$LD_LIBRARY_PATH"'], text=True)
    assert list(Path(exported.split(":")[0]).glob("libcudnn_adv.so*"))


def test_a_core_linked_against_another_cuda(site, check):
    te_that_needs(site, "libcublas.so.99")
    found = check(*H100)[1]["te-cuda-major"]
    assert (found["severity"], "libcublas.so.99" in found["message"]) == ("error", True)


def test_two_cudnns_and_two_runtimes_in_memory(site, check):
    shutil.rmtree(site.folder / "torch")  # The real one loads the first of each.
    second = [site.library(name, "int f;") for name in ("libcudnn_heuristic.so.9", "libcudart.so.99")]
    site.te("import ctypes\n" + "".join(f"ctypes.CDLL({str(file)!r})\n" for file in second))
    status, found = check(*H100)
    assert (status, found["cuda-libraries"]["severity"]) == (0, "warning")
    assert str(site.folder) in found["cuda-libraries"]["message"]


def test_an_abort_an_exit_and_a_raise_are_each_a_finding(site, check, monkeypatch):
    site.te("import os; os.abort()")
    site.flash("import sys; print('no luck'); sys.exit(3)")
    site.module("triton/__init__.py", "import os; print('no luck', flush=True); os._exit(0)")
    monkeypatch.delitem(sys.modules, "triton", raising=False)
    status, found = check(*H100, "algorithms.fp8_ckpt.compile=true")
    assert status == 1
    assert "was killed (Aborted)" in found["te-import"]["message"]
    assert "SystemExit: 3" in found["flash-import"]["message"]
    assert "exited (0) after printing: no luck" in found["triton-import"]["message"]


def test_a_broken_torchao_stops_only_a_run_that_uses_it(site, check, monkeypatch):
    site.module("torchao/__init__.py", "from torch import a_name_from_a_later_torch")
    monkeypatch.delitem(sys.modules, "torchao.float8", raising=False)
    status, found = check("quickstart")
    assert (status, "a_name_from_a_later_torch" in found["torchao-import"]["message"]) == (1, True)
    assert check("quickstart", NO_FP8) == (0, {})


def test_a_hang_is_a_finding_and_a_slow_import_is_not(site, monkeypatch):
    monkeypatch.setenv(imports.PATIENCE_VARIABLE, "3")
    slowly = "".join(f"time.sleep(1); import part_{part}\n" for part in "abcd")
    site.module("torch/__init__.py", f"import time\n{slowly}import stuck")
    for part in "abcd":
        site.module(f"part_{part}.py")
    site.module("stuck.py", "import ctypes; ctypes.PyDLL(None).sleep(600)")  # It holds the GIL.
    ran = python(ROOT / "scripts/check_env.py", "quickstart", NO_FP8, "--json", path=site.folder)
    (found,) = json.loads(ran.stdout)["findings"]
    assert (ran.returncode, found["id"]) == (1, "torch-import")
    assert f'it hangs at File "{site.folder}/stuck.py", line 1' in found["message"]


def test_both_scripts_diagnose_a_torch_that_aborts(site):
    site.module("torch/__init__.py", "import os; os.abort()")
    for script in ("check_env.py", "train.py"):
        ran = python(ROOT / "scripts" / script, "quickstart", path=site.folder)
        output = ran.stdout + ran.stderr
        assert (ran.returncode, "torch-import" in output, "Traceback" in output) == (1, True, False), output


def test_no_secret_is_printed(site):
    secrets = {"HF_TOKEN": "hf_0123456789", "ODDLY_NAMED": "an-unguessable-value", "DB_PASS": "s3cret"}
    site.module(
        "torch/__init__.py",
        f"import os; raise OSError([os.environ[name] for name in {list(secrets)}], 'https://me:hunter2@a.test/x?sig=abc1')",
    )
    for arguments in (["check_env.py"], ["check_env.py", "--json"], ["train.py"]):
        ran = python(ROOT / "scripts" / arguments[0], "quickstart", *arguments[1:], path=site.folder, **secrets)
        output = ran.stdout + ran.stderr
        assert "$HF_TOKEN" in output
        assert not [secret for secret in (*secrets.values(), "hunter2", "abc1") if secret in output]
