import json
import subprocess
import sys
import sysconfig

import composer  # noqa: F401  (so that the check needs no child for it, whichever test runs first)
import pytest
import torch

from composer_ext.cli.main import main
from composer_ext.environment import collect, imports
from composer_ext.environment.compatibility import fitting_te


class Site:
    """A folder of packages at the front of the search path."""

    def __init__(self, folder):
        self.folder = folder

    def module(self, path, source=""):
        file = self.folder / path
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_text(source)

    def distribution(self, name, version, pure_python=True):
        folder = f"{name.replace('-', '_')}-{version}.dist-info"
        self.module(f"{folder}/METADATA", f"Metadata-Version: 2.1\nName: {name}\nVersion: {version}\n")
        self.module(f"{folder}/WHEEL", f"Root-Is-Purelib: {str(pure_python).lower()}\n")

    def te(self, source="", version=None):
        """TE's three distributions, and a package that runs `source` on import."""
        version = version or fitting_te(collect.collect().versions, torch.version.cuda)
        for part in ("", f"-cu{torch.version.cuda[:2]}", "-torch"):
            self.distribution(f"transformer-engine{part}", version)
        self.module("transformer_engine/__init__.py", source)
        self.module("transformer_engine/pytorch/__init__.py")

    def flash(self, source=""):
        self.distribution("flash-attn", "2.8.3")
        self.module("flash_attn/__init__.py", source)

    def library(self, name, source, *flags):
        """Compile a real shared library."""
        file = self.folder / name
        subprocess.run(
            ["cc", "-shared", "-fPIC", "-x", "c", "-", "-o", file, *flags], input=source, text=True, check=True
        )
        return file

    def extension_for_another_torch(self, name):
        """It calls c10::Error's constructor by its name in the pre-C++11 ABI, which this torch does not export."""
        symbol = "_ZN3c105ErrorC2ENS_14SourceLocationESs"
        source = f"void {symbol}(void); void *PyInit_{name}(void) {{ {symbol}(); return 0; }}"
        self.library(name + sysconfig.get_config_var("EXT_SUFFIX"), source)


@pytest.fixture(autouse=True)
def no_gpu(request, monkeypatch):
    """The same findings on every machine, except in the tests that ask for a GPU."""
    if not request.node.get_closest_marker("gpu"):
        monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
        monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
        monkeypatch.setattr(collect, "_driver", lambda: None)


@pytest.fixture
def site(tmp_path, monkeypatch):
    folder = tmp_path / "site"
    folder.mkdir()
    monkeypatch.syspath_prepend(folder)
    monkeypatch.setattr(imports, "_outcomes", {})
    yield Site(folder)
    if sys.modules.get("transformer_engine", True) is None:
        del sys.modules["transformer_engine"]


@pytest.fixture
def check(capsys):
    """`composer-ext check --json`: its exit status, and its findings by id, the worst of each."""

    def run(*arguments):
        with pytest.raises(SystemExit) as ending:
            main(["check", *map(str, arguments), "--json"])
        findings = json.loads(capsys.readouterr().out)["findings"]
        return ending.value.code, {finding["id"]: finding for finding in reversed(findings)}

    return run
