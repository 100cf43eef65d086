"""Judge a job on a machine: try the imports that it needs, and fall back if it allows that."""

from collections.abc import Collection
from dataclasses import dataclass, replace

from composer_ext.environment.facts import Facts
from composer_ext.environment.findings import Finding, errors, presented
from composer_ext.environment.imports import with_imports
from composer_ext.environment.rules import judge, judge_backend
from composer_ext.environment.rules.libraries import used
from composer_ext.environment.run_spec import RunSpec


@dataclass(frozen=True)
class Verdict:
    facts: Facts
    job: RunSpec
    """The job that would run: on its fallback, if it falls back."""
    findings: list[Finding]


def examine(facts: Facts, job: RunSpec, waive: Collection[str], also: Collection[str] = ()) -> Verdict:
    """`also` names libraries to try although the job does not use them."""
    tried: set[str] = set()
    while True:
        # Until torch has been asked, no driver means no GPU. So the first round seldom leaves anything for a second.
        guess = replace(facts, devices=()) if facts.devices is None and not facts.driver else facts
        runs, fallback = _settle(guess, job, waive)
        libraries = {*used(guess, runs), *also}
        if libraries <= tried:
            return Verdict(guess, runs, presented([*fallback, *judge(guess, runs)], waive))
        tried |= libraries
        facts = with_imports(facts, libraries)


def _settle(facts: Facts, job: RunSpec, waive: Collection[str]) -> tuple[RunSpec, list[Finding]]:
    fallback = job.options.fp8.fallback
    if fallback in (None, job.backend):
        return job, []
    obstacles = errors(presented(judge_backend(facts, job), waive))
    if not obstacles:
        return job, []
    message = f"Using the fallback `{fallback}` in place of `{job.backend}`. {obstacles[0].message}"
    fix = obstacles[0].fix if facts.on_gpu else ""  # With no GPU there is nothing to mend.
    return job.on_backend(str(fallback)), [Finding("fallback", "warning", message, fix)]
