"""Make every rank reach the same verdict, so that none waits for one that has stopped."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from typing import TypeVar

import torch.distributed

from composer_ext.environment.findings import Finding, Severity, from_error, presented
from composer_ext.environment.isolation import excerpt
from composer_ext.environment.rules.libraries import used
from composer_ext.environment.verdict import Verdict
from composer_ext.errors import ComposerExtError

T = TypeVar("T")

# Ranks that differ in these still compute the same thing.
_HARMLESS = ("GPU", "driver")


@dataclass(frozen=True)
class Report:
    findings: Sequence[Finding]
    backend: str | None = None
    traits: Mapping[str, str] | None = None


def report(examine: Callable[[], Verdict]) -> Report:
    """This rank's verdict. It never raises, since the other ranks are about to wait for it."""
    try:
        verdict = examine()
        return Report(verdict.findings, verdict.job.backend, _traits(verdict))
    except ComposerExtError as error:
        return Report([from_error("check-failed", error)])
    except Exception as error:
        message = f"The environment check raised {type(error).__name__}: {excerpt(str(error))}"
        return Report([Finding("check-failed", "error", message, "Run `composer-ext check` on that node.")])


def gather(own: Report) -> list[Report]:
    if not torch.distributed.is_initialized() or torch.distributed.get_world_size() == 1:
        return [own]
    reports = [own] * torch.distributed.get_world_size()
    torch.distributed.all_gather_object(reports, own)
    return reports


def merged(reports: Sequence[Report], waive: Collection[str]) -> list[Finding]:
    """All ranks' findings and disagreements. A finding that is not on every rank says where it is."""
    found = _ranks_by_value({rank: report.findings for rank, report in enumerate(reports)})
    findings = [
        finding if len(ranks) == len(reports) else replace(finding, message=f"On {_named(ranks)}: {finding.message}")
        for finding, ranks in found.items()
    ]
    return presented([*_disagreements(reports), *findings], waive)


def _traits(verdict: Verdict) -> dict[str, str]:
    """What must be the same on every rank. A package that the run does not use may differ."""
    facts = verdict.facts
    device = facts.devices[torch.cuda.current_device() if len(facts.devices) > 1 else 0] if facts.devices else None
    traits = {name: str(facts.version(name)) for name in sorted({"mosaicml", *used(facts, verdict.job)})}
    traits["compute capability"] = ".".join(map(str, device.capability)) if device else "none"
    if device:
        traits |= {"GPU": device.name, "driver": str(facts.driver), "CUDA": str(facts.torch.cuda)}
    return traits


def _disagreements(reports: Sequence[Report]) -> Iterator[Finding]:
    traits = {rank: report.traits for rank, report in enumerate(reports) if report.traits}
    for name in dict.fromkeys(name for own in traits.values() for name in own):
        values = _ranks_by_value({rank: [own[name]] for rank, own in traits.items() if name in own})
        if len(values) > 1:
            severity: Severity = "warning" if name in _HARMLESS else "error"
            sides = "; ".join(f"{value} on {_named(ranks)}" for value, ranks in values.items())
            fix = "Start every node from the same image, on the same kind of GPU."
            yield Finding("ranks-differ", severity, f"Ranks differ in {name}: {sides}.", fix)


def _ranks_by_value(values: Mapping[int, Sequence[T]]) -> dict[T, list[int]]:
    ranks = defaultdict(list)
    for rank, own in values.items():
        for value in own:
            ranks[value].append(rank)
    return ranks


def _named(ranks: Sequence[int]) -> str:
    runs = [[rank for _, rank in run] for _, run in groupby(enumerate(ranks), lambda pair: pair[1] - pair[0])]
    spans = ", ".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
    return f"rank{'s' * (len(ranks) > 1)} {spans}"
