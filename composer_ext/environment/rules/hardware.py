"""Rules on the GPUs, the driver and torch's CUDA."""

from collections.abc import Iterator
from pathlib import PurePosixPath

from packaging.version import Version

from composer_ext.environment.compatibility import before, data, row_for, series
from composer_ext.environment.facts import TE, Facts
from composer_ext.environment.findings import Finding
from composer_ext.environment.rules.fixes import cuda_major, install_torch, newest_stack, use_cudnn
from composer_ext.environment.run_spec import RunSpec


def fp8_gpu(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    if not job.needs_fp8_gpu:
        return
    if not facts.on_gpu:
        fix = (
            f"Run where `nvidia-smi` lists an FP8 GPU (L40S, H100, B200), or {job.set_fp8('backend', job.cpu_backend)}."
        )
        if facts.driver and not facts.torch.cuda:
            fix = install_torch(facts)
        yield Finding("gpu-missing", "error", f"The {job.backend} backend needs a GPU, and {_no_gpu(facts)}.", fix)
    needs = data()["recipes"][job.recipe]
    lowest, below = needs["capability"], needs.get("below")
    for device in dict.fromkeys(facts.devices or ()):
        has = f"{device.name} has compute capability {device.capability[0]}.{device.capability[1]}"
        if device.capability < (8, 9):
            fix = f"To keep checkpointing without FP8, {job.set_fp8('backend', 'none')}."
            yield Finding("gpu-capability", "error", f"{has}, and FP8 needs 8.9 or later.", fix)
        elif device.capability < series(lowest) or (below and device.capability >= series(below)):
            span = f"from {lowest} to below {below}" if below else f"{lowest} or later"
            fix = f"On this GPU, {job.set_fp8('recipe', 'tensorwise')}."
            yield Finding("gpu-capability", "error", f"{has}, and the {job.recipe} recipe needs {span}.", fix)
        elif device.capability == (8, 9) and job.recipe == "rowwise":
            message = f"{has}, where rowwise scaling has been reported to fail."
            yield Finding("gpu-capability", "warning", message, "Try it first: composer-ext check YAML --probe")
    floor = needs.get("cuda") or (data()["cuda_for"]["fp8_on_ada"] if (8, 9) in facts.capabilities else None)
    if facts.on_gpu and floor and facts.torch.cuda and before(facts.torch.cuda, floor):
        message = f"torch is built for CUDA {facts.torch.cuda}, and the {job.recipe} recipe needs {floor} here."
        if before(floor, "12.9"):
            fix = install_torch(facts, "cu128")
        else:
            fix = f"Either {job.set_fp8('recipe', 'tensorwise')}, or: {newest_stack(te=job.needs(TE))}"
        yield Finding("cuda-version", "error", message, fix)


def driver(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    cuda, drivers = facts.torch.cuda, data()["driver"]
    floor = drivers["floor"].get(cuda_major(facts))
    if facts.assumed:
        message = "The driver, and whatever runs on a GPU, was not checked."
        needs = f" Its driver must be {floor} or later." if cuda and floor else ""
        yield Finding("not-checked", "info", message, f"Run `composer-ext check YAML --probe` on a GPU node.{needs}")
    elif facts.driver and cuda and floor:
        shipped = row_for(drivers["shipped"], cuda)
        message = f"The driver is {facts.driver}, and torch's CUDA {cuda}"
        fix = f"Install driver {shipped} or later."
        if Version(facts.driver) < Version(floor):
            # A forward-compatibility package lets an old driver work, and then torch sees the GPUs.
            fatal = not facts.on_gpu and job.needs_fp8_gpu
            yield Finding("driver-version", "error" if fatal else "warning", f"{message} needs {floor}.", fix)
        elif facts.on_gpu and Version(facts.driver) < Version(shipped):
            yield Finding("driver-version", "info", f"{message} ships with {shipped}. This usually works.", fix)


def torch_build(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    cuda, floor = facts.torch.cuda, data()["cuda_for"]["blackwell"]
    if facts.assumed and "torch" in facts.present and not cuda:
        yield Finding("cuda-version", "error", "This torch is built without CUDA.", install_torch(facts, "cu128"))
    elif cuda and before(cuda, floor) and any(major >= 10 for major, _ in facts.capabilities):
        message = f"torch is built for CUDA {cuda}, and has no kernels for Blackwell GPUs, which need {floor}."
        yield Finding("cuda-version", "error", message, install_torch(facts, "cu128"))


def gpu_count(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    if facts.devices and not facts.assumed and facts.local_ranks > len(facts.devices):
        count = len(facts.devices)
        message = f"{facts.local_ranks} ranks were started on this node, and torch sees {count} GPUs."
        yield Finding("gpu-count", "error", message, f"Launch with `composer -n {count}`.")


def duplicate_libraries(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    loaded = [PurePosixPath(path) for path in facts.imports[TE].loaded] if TE in facts.imports else []
    if not job.needs(TE):
        return
    cudnn_folders = sorted({str(path.parent) for path in loaded if path.name.startswith("libcudnn")})
    if len(cudnn_folders) > 1:
        keep = facts.tools.wheel("cudnn")
        fix = f"Remove one, or make TE load torch's: {use_cudnn(keep)}" if keep else "Remove all but one."
        yield Finding("cuda-libraries", "warning", f"cuDNN is loaded from {' and '.join(cudnn_folders)}.", fix)
    runtimes = {path.name.partition(".so.")[2].partition(".")[0]: path for path in loaded if "cudart.so." in path.name}
    if len(runtimes) > 1:
        message = f"Two CUDA runtimes are loaded: {' and '.join(map(str, runtimes.values()))}."
        yield Finding("cuda-libraries", "warning", message, f"Remove the one that is not CUDA {cuda_major(facts)}.")


def _no_gpu(facts: Facts) -> str:
    if not facts.driver:
        return "this machine has no NVIDIA driver"
    if not facts.torch.cuda:
        return "this torch is built without CUDA"
    return "this run has none (see CUDA_VISIBLE_DEVICES, and the Trainer's `device`)"
