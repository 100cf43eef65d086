"""The one exception that users see, and the warning beside it."""

import shlex
import warnings
from collections.abc import Iterable
from difflib import get_close_matches
from pathlib import Path


class ComposerExtError(Exception):
    """A problem, its cause and its fix. The wording may change between releases, and the `id` does not.

    Not a RuntimeError, which Composer's automatic microbatching would catch and reword.
    """

    def __init__(self, problem: str, cause: str, fix: str, *, id: str = "error") -> None:
        super().__init__(problem, cause, fix)
        self.problem, self.cause, self.fix, self.id = problem, cause, fix, id

    def __str__(self) -> str:
        return f"{self.problem} [{self.id}]\n{_labelled('Cause', self.cause)}\n{_labelled('Fix', self.fix)}"


class UsageError(ComposerExtError):
    """The command line itself is wrong, which gives exit status 2."""


class ComposerExtWarning(UserWarning):
    """The run goes on, but not quite as it was asked for. The message ends in a stable id, in brackets."""


def warn(message: str, *, id: str) -> None:
    warnings.warn(f"{message} [{id}]", ComposerExtWarning, stacklevel=2)


def first_line(error: Exception) -> str:
    """Another library's error, short enough to quote."""
    return f"{type(error).__name__}: {str(error).strip().partition(chr(10))[0]}"


def install_command(*flags: str) -> str:
    """The installer's command, as every fix gives it. Plain pip would take a newer torch back to Composer's."""
    script = Path(__file__).resolve().parents[1] / "scripts" / "install.py"
    if not script.with_name("check_env.py").exists():
        return f"{shlex.join(['python', 'scripts/install.py', *flags])}  # in a clone of composer-ext"
    shown = script.relative_to(Path.cwd()) if script.is_relative_to(Path.cwd()) else script
    return shlex.join(["python", str(shown), *flags])


def missing_extra(needed_for: str, package: str, extra: str) -> ComposerExtError:
    return ComposerExtError(
        f"{needed_for} needs {package}.",
        f"It comes with composer-ext's `{extra}` extra, which is not installed.",
        install_command("--extras", extra),
        id="extra-missing",
    )


def did_you_mean(name: object, valid: Iterable[str]) -> str:
    """A sentence with the nearest valid name, or with the valid names when none is near."""
    names = sorted(set(valid))
    if nearest := get_close_matches(str(name), names, n=1, cutoff=0.6 if len(names) <= 16 else 0):
        return f"Did you mean `{nearest[0]}`?"
    return f"Valid: {', '.join(names)}." if names else ""


def _labelled(label: str, text: str) -> str:
    return f"  {label}: {text}".replace(": \n", ":\n", 1).replace("\n", "\n    ")
