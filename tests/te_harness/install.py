"""Import TE over the stand-in kernels. This must come before anything imports Composer."""

import importlib
import importlib.util
import os
import sys
import tempfile
from pathlib import Path
from unittest import mock

import torch

from tests.te_harness.wheel import fetch


def install(version):
    assert "composer" not in sys.modules, "the TE harness must be installed before Composer is imported"
    sys.path.insert(0, str(fetch(version)))
    from tests.te_harness import pretend_cuda

    te = _import_te()
    for name, module in list(sys.modules.items()):
        if name.startswith("transformer_engine.") and vars(module).get("torch") is torch:
            module.torch = pretend_cuda.TORCH
            if name.endswith(".quantized_tensor"):  # Its tensors default to `current_device()`.
                cuda = pretend_cuda.Overlay(pretend_cuda.TORCH.cuda, current_device=lambda: "cpu")
                module.torch = pretend_cuda.Overlay(pretend_cuda.TORCH, cuda=cuda)
    # The pretend GPU is an H100, whose layouts are the strictest, but it is given Blackwell's recipe too.
    for name in ("quantization", "fp8"):
        if hasattr(module := sys.modules.get(f"transformer_engine.pytorch.{name}"), "check_mxfp8_support"):
            module.check_mxfp8_support = lambda: (True, "")
    te.distributed._lazy_init = pretend_cuda.do_nothing
    te.distributed._lazy_call = lambda callback: callback()
    pretend_cuda.show_tensors_as_cuda()

    # Composer asks for the GPU's capability under amp_fp8, and accepts only fp32 on a CPU.
    from composer.core import precision
    from composer.trainer import trainer

    capability = pretend_cuda.TORCH.cuda.get_device_capability
    precision.torch = pretend_cuda.Overlay(
        torch, cuda=pretend_cuda.Overlay(torch.cuda, get_device_capability=capability)
    )
    trainer._validate_precision = pretend_cuda.do_nothing


def _import_te():
    from tests.te_harness.extension import VERSION, tex

    importlib.import_module("tests.te_harness.kernels_v1" if VERSION < (2, 0) else "tests.te_harness.kernels")
    sys.modules[tex.__name__] = tex
    spec = importlib.util.find_spec("transformer_engine")
    package = sys.modules["transformer_engine"] = importlib.util.module_from_spec(spec)
    # The first of these makes TE skip loading its core library.
    os.environ.update(NVTE_PROJECT_BUILDING="1", NVTE_TORCH_COMPILE="0")
    common = importlib.import_module("transformer_engine.common")
    del os.environ["NVTE_PROJECT_BUILDING"]
    common.load_framework_extension = lambda framework: None
    # Before 2.4, TE searches a folder for its extension. triton 3.3's autotuner wants a GPU on import.
    with tempfile.TemporaryDirectory() as folder, mock.patch("triton.autotune", lambda *_, **__: lambda kernel: kernel):
        Path(folder, "transformer_engine_torch.cpu.py").write_text(
            "import sys\nfrom tests.te_harness.extension import tex\nsys.modules[__name__] = tex\n"
        )
        common.get_te_path, common._get_sys_extension = lambda: Path(folder), lambda: "py"
        te = importlib.import_module("transformer_engine.pytorch")
    spec.loader.exec_module(package)
    return te
