"""Every error that daskstack raises, and the wording they share."""

import difflib
import functools
import heapq
import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

_MOST_NAMES_LISTED = 20
_MOST_NAMES_COMPARED = 30


class DaskStackError(Exception):
    """The base of every error that daskstack raises."""

    def __str__(self) -> str:
        # Messages quote pods' logs and users' names.
        return printable(super().__str__())


@dataclass(frozen=True)
class Problem:
    """One fault in a stack's declaration."""

    path: tuple[str | int, ...]
    message: str
    file: str | None = None
    line: int | None = None

    def __str__(self) -> str:
        place = f"{self.file}:{self.line}" if self.line else self.file
        key = ".".join(map(str, self.path))
        return printable(": ".join(part for part in (place, key, self.message) if part))


class SpecError(DaskStackError):
    """A stack's declaration is wrong. `problems` holds every fault found."""

    def __init__(self, problems: Sequence[Problem]) -> None:
        super().__init__(problems)
        self.problems = tuple(problems)

    def __str__(self) -> str:
        return "\n".join(map(str, self.problems))


class ToolError(DaskStackError):
    """Pulumi or uv could not be found, or failed."""


class StackNotUpError(DaskStackError):
    """The stack has not been deployed, or its outputs cannot be found."""


class UnknownModelError(DaskStackError):
    """The stack has no model of that name."""


class ConnectError(DaskStackError):
    """The stack is deployed, but its controller or scheduler cannot be reached."""


class CodeError(DaskStackError):
    """The user's own modules cannot be sent or unpacked."""


class RoutingError(DaskStackError):
    """A task asks for something that no worker group of the model offers."""


class ScaleError(DaskStackError):
    """A request to scale a group cannot be met."""


class WorkerStartError(DaskStackError):
    """A group's workers cannot start."""


class WorkerTimeoutError(DaskStackError, TimeoutError):
    """The workers waited for did not come in the time given."""


class WorkerLostError(DaskStackError):
    """A reservation has lost a worker."""


class OutOfMemoryError(DaskStackError):
    """A task has run several workers out of memory."""


class JobError(DaskStackError):
    """A job cannot be started, cancelled or retried."""


class UnknownJobError(JobError):
    """The stack has no record of a job with that id. `similar` has ids that it does have."""

    def __init__(self, message: str, similar: Sequence[str] = ()) -> None:
        super().__init__(message)
        self.similar = tuple(similar)


class JobTimeoutError(JobError, TimeoutError):
    """A job has not ended in the time that was given to wait for it. It goes on."""


class EnvironmentMismatchError(DaskStackError):
    """This process's Python or Dask cannot work with a model's."""


class EnvironmentMismatchWarning(UserWarning):
    """A library has another version in a model's image than here."""


class PayloadError(DaskStackError):
    """A call by name was given, or returned, something that cannot travel without a pickle."""


class RefError(DaskStackError):
    """A Ref cannot be made or used: it was released or lost, or it belongs to another stack or process."""


class RemoteError(DaskStackError):
    """A function that was called by name raised an exception. `traceback` has it as text."""

    def __init__(self, summary: str, traceback: str = "") -> None:
        super().__init__(summary, traceback)
        self.summary, self.traceback = summary, traceback

    def __str__(self) -> str:
        return printable(
            f"{self.summary}\n\nOn the worker:\n{self.traceback}" if self.traceback else self.summary
        )


def suggest(name: object, known: Iterable[str]) -> str:
    """Say what could have been meant: the nearest of the known names, or else all of them."""
    names = list(known)
    by_lower_case = {candidate.lower(): candidate for candidate in names}
    wrong = str(name).lower()[:200]
    # A close comparison is slow, so only the names that share the most pairs of letters get one.
    pairs = _letter_pairs(wrong)
    likely = heapq.nsmallest(
        _MOST_NAMES_COMPARED, by_lower_case, key=lambda one: len(pairs ^ _letter_pairs(one))
    )
    if nearest := difflib.get_close_matches(wrong, likely, n=1):
        return f"Did you mean {by_lower_case[nearest[0]]!r}?"
    if not names:
        return "None is declared."
    unlisted = len(names) - _MOST_NAMES_LISTED
    more = f" and {unlisted} more" if unlisted > 0 else ""
    return f"Choose from: {', '.join(names[:_MOST_NAMES_LISTED])}{more}."


@functools.lru_cache(maxsize=8192)
def _letter_pairs(name: str) -> frozenset[tuple[str, str]]:
    return frozenset(itertools.pairwise(f" {name} "))


def count(number: float, noun: str) -> str:
    """Such as "1 task" or "2 tasks"."""
    return f"{number:.10g} {noun}{'' if number == 1 else 's'}"


def printable(text: str) -> str:
    """Spell out control characters, so that text from files and pods cannot drive a terminal."""
    return "".join(char if char.isprintable() or char == "\n" else ascii(char)[1:-1] for char in text)
