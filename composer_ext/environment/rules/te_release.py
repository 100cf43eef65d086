"""Rules on what each release of Transformer Engine (TE) needs, and what it gets wrong."""

from collections.abc import Iterator

from packaging.version import Version

from composer_ext.environment.compatibility import (
    before,
    cublas_13,
    data,
    lacks_cublas_symbol,
    loads_with_cublas,
    row_for,
)
from composer_ext.environment.facts import TE, Facts
from composer_ext.environment.findings import Finding
from composer_ext.environment.rules.fixes import install_te, install_torch
from composer_ext.environment.run_spec import RunSpec


def te_in_use(facts: Facts, job: RunSpec) -> Version | None:
    """TE's version, if this job runs on it."""
    return facts.version(TE) if job.needs(TE) else None


def recipe(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    if te := te_in_use(facts, job):
        needs = data()["recipes"][job.recipe]
        on_blackwell = any(major >= 10 for major, _ in facts.capabilities)
        first = needs.get("te_on_blackwell", needs["te"]) if on_blackwell else needs["te"]
        if before(te, first):
            message = f"The {job.recipe} recipe needs TE {first} here, and {te} is installed."
            yield Finding(
                "te-recipe", "error", message, f"Either {job.set_fp8('recipe', 'delayed')}, or: {install_te(facts)}"
            )


def recompute(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    te, reentrant = te_in_use(facts, job), job.options.checkpoint.reentrant
    if not te or not job.recomputes or before(te, data()["recipes"][job.recipe]["te"]):
        return
    for bug in data()["te"]["recompute_bugs"]:
        in_release = before(te, bug["fixed"]) and not before(te, bug.get("since", "0.0"))
        if (
            in_release
            and job.recipe in bug.get("recipes", [job.recipe])
            and bug.get("reentrant", reentrant) == reentrant
        ):
            message = f"TE {te} {bug['effect']} (fixed in {bug['fixed']}, by TE's pull request {bug['pull']})."
            yield Finding("te-recompute", "error", message, install_te(facts))


def cuda_libraries(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    te, cuda, cudnn, known = te_in_use(facts, job), facts.torch.cuda, facts.torch.cudnn, data()["te"]
    if not te or not cuda:
        return
    if before(cuda, floor := row_for(known["cuda_since"], te)):
        message = f"TE {te} needs CUDA {floor}, and torch is built for {cuda}."
        yield Finding("cuda-version", "error", message, install_torch(facts))
    if cudnn and before(cudnn, floor := row_for(known["cudnn_since"], te)):
        message = f"TE {te} needs cuDNN {floor}, and torch loads {cudnn}."
        if before(te, known["cudnn_enforced"]):
            yield Finding("cudnn-version", "warning", f"{message} Its linear layers may work.", install_torch(facts))
        elif TE not in facts.imports or facts.failure(TE):  # Else TE found a newer cuDNN of its own.
            yield Finding("cudnn-version", "error", message, install_te(facts))


def cublas(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    """A source build is linked against the cuBLAS that is there."""
    te, cuda = te_in_use(facts, job), facts.torch.cuda
    if not te or not cuda or not facts.packages[TE].pure_python:
        return
    if lacks_cublas_symbol(te, present := cublas_13(facts.versions, cuda)):
        symbol = data()["te"]["cublas_gap"]["symbol"]
        message = f"TE {te}'s core refers to {symbol}, which cuBLAS {present} lacks."
        if loads_with_cublas(te, present) or (TE in facts.imports and not facts.failure(TE)):
            yield Finding("te-cublas", "info", f"{message} It is for grouped matmuls, which fp8_ckpt does not call.")
        else:
            yield Finding("te-cublas", "error", f"{message} So it does not load.", install_te(facts))
    if not before(te, "2.0") and before(te, "2.6") and before(cuda, "12.8"):
        message = f"TE {te}'s wheel assumes a newer cuBLAS than CUDA {cuda} may have: the first matmul can fail."
        yield Finding("te-cublas", "warning", message, f"Try it with `--probe`, or: {install_te(facts)}")
