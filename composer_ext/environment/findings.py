"""What the checker reports. Users name these ids in waivers and scripts, so an id never changes its meaning."""

import re
import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal, get_args

from composer_ext.environment.redaction import redact
from composer_ext.errors import ComposerExtError, did_you_mean

Severity = Literal["error", "warning", "info"]

IDS = {
    "config": "The YAML can't be read, or a setting is wrong.",
    "fallback": "`fp8.fallback` runs in place of `fp8.backend`.",
    "not-checked": "Something could not be judged from here, such as the driver from a login node.",
    "check-failed": "The check itself raised on one rank.",
    "ranks-differ": "Ranks disagree on the GPU, the driver or a package's version.",
    "newer-release": "A package is newer than the version data.",
    "gpu-missing": "The backend needs a GPU, and torch sees none.",
    "gpu-capability": "A GPU's compute capability does not suit FP8, or the recipe.",
    "gpu-count": "More local ranks were started than there are GPUs.",
    "gpu-memory": "Whether the run fits the GPU's memory, and if not, settings with which it would.",
    "driver-version": "The NVIDIA driver is older than torch's CUDA.",
    "cuda-version": "torch's CUDA is absent, or too old for the GPU, the recipe or TE.",
    "cudnn-version": "cuDNN is too old for this TE.",
    "cuda-libraries": "Two copies of cuDNN, or two CUDA runtimes, are loaded at once.",
    "torch-import": "torch is missing, or raises, aborts or hangs on import.",
    "composer-version": "Composer is missing, it or torch is too old, or torchvision asks for another torch.",
    "library-import": "Composer, or another package that the run imports, is missing, or raises, aborts or hangs.",
    "compiler-missing": "Blocks are compiled, and there is no C compiler.",
    "te-missing": "Transformer Engine is not installed.",
    "te-packages": "TE's meta, core and torch packages are not all there at one version.",
    "te-cuda-major": "TE's core is built for another CUDA major version than torch.",
    "te-import": "TE raises, aborts or hangs on import.",
    "te-build-tools": "Installing TE would fail for want of the CUDA toolkit, a header or a compiler.",
    "te-glibc": "glibc is too old for TE's core wheel.",
    "te-cublas": "This TE wheel may call cuBLAS functions that the loaded cuBLAS lacks.",
    "te-recipe": "This TE release does not have the recipe.",
    "te-recompute": "This TE release recomputes wrongly under a checkpoint.",
    "flash-missing": "The model asks for flash attention, and flash-attn is not installed.",
    "flash-import": "flash-attn raises, aborts or hangs on import, as after a C++ ABI mismatch.",
    "flash-version": "flash-attn is too old to use, or outside the range that this TE accepts.",
    "flash-unsupported": "flash-attn can't run this head size, or on this GPU.",
    "triton-import": "triton is missing, or raises, aborts or hangs on import.",
    "triton-version": "triton is not the release that torch pins.",
    "torchao-import": "torchao is missing, or raises, aborts or hangs on import.",
    "torchao-version": "torchao does not fit this torch, lacks the recipe, or keeps FP8 weight copies.",
    "torchao-eager": "torchao runs without compile, which is slower than bf16.",
    "fp8-unused": "FP8 is asked for, and no layer would run in it.",
    "fp8-memory": "TE holds FP8 copies of weights, beside the originals.",
    "layer-shape": "A layer's widths are not multiples of what the recipe needs.",
    "layer-small": "Layers are too small to gain from FP8.",
    "torch-checkpoint": "Without `fp8_ckpt`, torch's checkpoint would recompute TE layers.",
    "te-extra-state": "Without `fp8_ckpt`, a sharded checkpoint of TE layers can't be resumed.",
    "batch-size": "The batch sizes do not divide among the ranks.",
    "weight-decay": "A decoupled optimizer's `weight_decay` looks meant for torch's AdamW, and is far too large.",
    "muon-missing": "The optimizer is muon, and this torch has none.",
    "data-path": "A dataset's path does not exist.",
    "load-path": "The checkpoint to load does not exist.",
    "save-path": "The save folder can't be written, or holds another run's checkpoints.",
    "probe-run": "`--probe`: the blocks, attention included, run forward and backward.",
    "probe-fp8": "`--probe`: FP8 is active.",
    "probe-checkpoint": "`--probe`: both checkpoint modes give the result of no checkpointing.",
    "probe-gradients": "`--probe`: every parameter gets a finite gradient.",
    "probe-accuracy": "`--probe`: the error against no FP8 is within bounds.",
    "rehearsal": "`--rehearse`: the miniature trains, evaluates, saves and resumes.",
    "rehearsal-changes": "`--rehearse`: what was shrunk or left out.",
    "rehearsal-example": "`--rehearse`: the first fine-tuning example, with its learnt tokens marked.",
    "rehearsal-note": "`--rehearse`: a warning that the miniature gave, which may come from its size.",
}


@dataclass(frozen=True)
class Finding:
    id: str
    severity: Severity
    message: str
    fix: str = ""

    def __str__(self) -> str:
        return f"{self.message} {self.fix}".strip() + f" [{self.id}]"


def errors(findings: Iterable[Finding]) -> list[Finding]:
    return [finding for finding in findings if finding.severity == "error"]


def known_ids(waive: str | Iterable[str]) -> frozenset[str]:
    """The ids to waive, once each is known to exist."""
    ids = frozenset([waive] if isinstance(waive, str) else waive)
    for unknown in sorted(ids - IDS.keys()):
        raise ComposerExtError(
            f"`{unknown}` can't be waived.",
            "No finding has that id.",
            did_you_mean(unknown, IDS.keys()),
            id="waiver-unknown",
        )
    return ids


def presented(findings: Iterable[Finding], waive: Collection[str]) -> list[Finding]:
    """Findings as users see them: each once, the worst first, waived ones as info, and with no secret."""
    shown = []
    for finding in dict.fromkeys(findings):
        if finding.id in waive and finding.severity != "info":
            finding = replace(finding, severity="info", message=f"Waived {finding.severity}: {finding.message}")
        shown.append(replace(finding, message=redact(finding.message), fix=redact(finding.fix)))
    return sorted(shown, key=lambda finding: get_args(Severity).index(finding.severity))


def with_yaml(findings: Iterable[Finding], arguments: Sequence[str]) -> list[Finding]:
    """Put the user's YAML and overrides where a suggested command says YAML."""
    filled = shlex.join(arguments)
    return [
        replace(finding, fix=re.sub(r"(composer-ext \w+) YAML", lambda match: f"{match[1]} {filled}", finding.fix))
        for finding in findings
    ]


def as_error(problem: str, found: list[Finding], advice: str = "") -> ComposerExtError:
    causes = [f"{finding.message} [{finding.id}]" for finding in found]
    fixes = dict.fromkeys(filter(None, [*(finding.fix for finding in found), redact(advice)]))
    return ComposerExtError(problem, "\n".join(causes), "\n".join(fixes), id="environment")


def from_error(finding_id: str, error: ComposerExtError) -> Finding:
    return Finding(finding_id, "error", f"{error.problem} {error.cause}", error.fix)
