"""The rules. Each is a pure function of the facts and the job, and is silent on what does not affect that job."""

from composer_ext.environment.facts import Facts
from composer_ext.environment.findings import Finding
from composer_ext.environment.rules import flash, hardware, libraries, model, run, startup, te_install, te_release
from composer_ext.environment.run_spec import RunSpec

# An error from one of these is what `fp8.fallback` is for.
_BACKEND_RULES = (
    hardware.fp8_gpu,
    te_install.installation,
    te_release.recipe,
    te_release.recompute,
    te_release.cuda_libraries,
    te_release.cublas,
    flash.te_range,
    libraries.torchao,
    libraries.torchao_recipe,
)
_OTHER_RULES = (
    libraries.torch,
    libraries.composer,
    startup.imports,
    libraries.triton,
    libraries.compiler,
    libraries.newer_releases,
    hardware.driver,
    hardware.torch_build,
    hardware.gpu_count,
    hardware.duplicate_libraries,
    flash.attention,
    model.shapes,
    model.speed,
    model.weight_copies,
    model.stock_fp8,
    run.batch_sizes,
    run.paths,
)


def judge_backend(facts: Facts, job: RunSpec) -> list[Finding]:
    return [finding for rule in _BACKEND_RULES for finding in rule(facts, job)]


def judge(facts: Facts, job: RunSpec) -> list[Finding]:
    return judge_backend(facts, job) + [finding for rule in _OTHER_RULES for finding in rule(facts, job)]
