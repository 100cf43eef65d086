"""Facts and jobs written by hand, for machines that the tests do not run on."""

from dataclasses import replace

from packaging.version import Version

from composer_ext.core.options import Options
from composer_ext.environment.facts import FLASH, TE, Device, Facts, Import, Package, Torch
from composer_ext.environment.rules import judge
from composer_ext.environment.run_spec import Layer, RunSpec
from composer_ext.environment.toolchain import Tools

WHEELS = "/site-packages/nvidia"
CAPABILITIES = {"V100": (7, 0), "A100": (8, 0), "L40S": (8, 9), "H100": (9, 0), "B200": (10, 0), "RTX 5090": (12, 0)}
WIDE_LAYERS = (Layer("ffn.up_proj", 4096, 16384, 32), Layer("ffn.down_proj", 16384, 4096, 32))
TORCH_PINS = ('triton==3.3.0; platform_system == "Linux"',)


def package(version, *requires, pure_python=True):
    return Package(Version(version), requires, pure_python)


def tools(nvcc):
    includes = ("/cuda/include", f"{WHEELS}/cuda_nvrtc/include", f"{WHEELS}/cudnn/include")
    return Tools("/cuda", nvcc, glibc="2.35", wheels=WHEELS, include_folders=includes)


def machine(gpu="H100", te="2.19.0", cuda="12.6", cudnn="9.5.1", packages=(), failures=(), **changes):
    """A healthy machine, but for what the arguments change. A package that is None is not installed."""
    installed = {
        "torch": package("2.7.0", *TORCH_PINS),
        "torchvision": package("0.22.0", "torch==2.7.0"),
        "mosaicml": package("0.32.1", "torch<2.7.1,>=2.6.0", "torchvision<0.22.1,>=0.21.0"),
        "triton": package("3.3.0"),
        "torchao": package("0.11.0"),
        FLASH: package("2.8.3"),
        **{name: package(te) for name in (TE, f"{TE}-cu{(cuda or '12')[:2]}", f"{TE}-torch") if te},
    }
    installed |= {name: package(it) if isinstance(it, str) else it for name, it in dict(packages).items()}
    installed = {name: it for name, it in installed.items() if it}
    present = frozenset({"torch", TE, FLASH, "triton", "torchao"} & installed.keys())
    facts = Facts(
        packages=installed,
        present=present,
        torch=Torch(cuda, cudnn, True, "/site-packages/torch"),
        devices=(Device(gpu, CAPABILITIES[gpu]),) * 8 if gpu else (),
        driver="580.65.06" if gpu else None,
        imports={name: Import(dict(failures).get(name)) for name in present},
        tools=tools(cuda),
    )
    return replace(facts, **changes)


def newer(torch, torchao, cublas, cudnn, te, gpu="H100", **changes):
    """A machine as the installer leaves it past Composer's pins, with CUDA 13's wheels."""
    packages = {"torch": package(torch), "torchvision": package("0.29.2", "torch>=2.8"), "torchao": torchao}
    packages |= {"nvidia-cublas": cublas, "nvidia-cudnn-cu13": cudnn}
    return machine(gpu, te, "13.0", cudnn, packages, **changes)


def job(backend="te", recipe="tensorwise", fp8=(), checkpoint=(), compile="auto", **changes):
    fp8 = {"backend": backend, "recipe": recipe, **dict(fp8)}
    options = Options.model_validate({"fp8": fp8, "checkpoint": dict(checkpoint), "compile": compile})
    return replace(RunSpec(options, layers=WIDE_LAYERS, flash=True, head_size=128), **changes)


def severities(facts, run):
    """The worst severity of each id."""
    worst_last = sorted(judge(facts, run), key=lambda finding: ["info", "warning", "error"].index(finding.severity))
    return {finding.id: finding.severity for finding in worst_last}


def only(finding_id, findings):
    (found,) = [finding for finding in findings if finding.id == finding_id]
    return found
