"""The rule on importing Composer, and whatever else the run imports."""

import shlex
from collections.abc import Iterator

from composer_ext.environment.facts import COMPOSER, FLASH, Culprit, Facts
from composer_ext.environment.findings import Finding
from composer_ext.environment.rules.fixes import install_flash, install_torch
from composer_ext.environment.rules.libraries import used
from composer_ext.environment.run_spec import RunSpec
from composer_ext.errors import install_command

_EXTRAS = {
    "transformers": "hf",
    "datasets": "hf",
    "peft": "hf",
    "streaming": "streaming",
    "mosaicml-streaming": "streaming",
}
_LOGGERS = ("wandb", "mlflow", "neptune", "tensorboard", "comet_ml", "comet-ml")


def imports(facts: Facts, job: RunSpec) -> Iterator[Finding]:
    failure = facts.failure(COMPOSER)
    if not failure:
        return
    culprit = facts.imports[COMPOSER].culprit
    if culprit is None:
        yield Finding("library-import", "error", f"Composer can't be imported: {failure}.", install_command())
    elif not _has_own_finding(facts, job, culprit):
        yield Finding("library-import", "error", _message(culprit, failure), _fix(facts, culprit))


def _has_own_finding(facts: Facts, job: RunSpec, culprit: Culprit) -> bool:
    if facts.failure("torch") or "torch" not in facts.present:
        return True
    if culprit.absent and culprit.name == COMPOSER:
        return not facts.packages.keys() & {"mosaicml", COMPOSER}
    return culprit.name in used(facts, job) and bool(facts.failure(culprit.name))


def _message(culprit: Culprit, failure: str) -> str:
    if culprit.absent:
        return f"The run imports {culprit.name}, which is not installed."
    named = f"{culprit.name} {culprit.version}" if culprit.version else culprit.name
    lacks = [f" It needs {needed}, and {found or 'none'} is installed." for needed, found in culprit.unmet]
    return f"The run imports {named}, which fails: {failure}.{''.join(lacks)}"


def _fix(facts: Facts, culprit: Culprit) -> str:
    name = culprit.name
    if name == "torch":
        return install_torch(facts)
    if name == FLASH:
        return install_flash(facts, rebuild=True)
    # A package that wants another torch is replaced itself, as the torch that is there must stay.
    if culprit.unmet and not any(needed.startswith("torch") for needed, _ in culprit.unmet):
        return shlex.join(["pip", "install", *(needed for needed, _ in culprit.unmet)])
    if name in _LOGGERS:
        install = f"pip install {name}"
    else:
        install = install_command("--extras", _EXTRAS[name]) if name in _EXTRAS else install_command()
    return install if culprit.absent else f"pip uninstall -y {shlex.quote(name)} && {install}"
