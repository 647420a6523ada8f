"""Describes an instance's crash from the end of its log. Pure."""

import re
import signal

from daskstack.protocol.units import Outlook, Trouble

CRASH_LIMIT = 3
# A process that lived this long had started well, and its end is no part of a crash loop.
HEALTHY_SECONDS = 20
_LINES_OF_A_CRASH = 12
_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = f"\n\nThe above exception was the direct cause of the following exception:\n\n{_TRACEBACK}"
# The start of what a pod's entrypoint probe leaves when it ends the container.
_IGNORES_ARGUMENTS = "EntrypointIgnoresArguments"
# Only from a command of ours that was run. A program that refuses our arguments may well repeat them.
_TRACE_OF_DASK = re.compile(
    r"""distributed[./]\w|/dask(_cuda)?[/"]|daskstack\.zip/|Usage: dask \w|No such command"""
    r"|dask: (command )?not found|was given a GPU|is not on this image's PATH"
)
_ENTRYPOINT_ADVICE = (
    "There is no sign that Dask started. If the image's ENTRYPOINT does not run the command that it is "
    "given, set `entrypoint: []` beside the image in the stack file."
)


def exit_status(code: int) -> str:
    """Container runtimes and shells report a death by signal as 128 plus the signal's number."""
    try:
        return signal.Signals(code - 128).name
    except ValueError:
        return f"status {code}"


def crash(failures: int, ending: str, log: str) -> Trouble:
    tail = "\n".join(log.rstrip().splitlines()[-_LINES_OF_A_CRASH:])
    # Dask ends with "Scheduler failed to start", a whole traceback after the line that says why.
    before, chained, after = log.rpartition(_CHAINED)
    if chained and before.strip() and _TRACEBACK not in after:
        tail += f"\nCaused by {before.splitlines()[-1]}"
    last_lines = f" Its last lines:\n{tail}" if tail else ""
    outlook: Outlook = "fatal" if failures >= CRASH_LIMIT else "failing"
    return Trouble(outlook, "CrashLoopBackOff", f"the process ended with {ending}.{last_lines}")


def entrypoint_verdict(message: str) -> Trouble | None:
    reason, _, detail = message.strip().partition(": ")
    return Trouble("fatal", reason, detail) if reason == _IGNORES_ARGUMENTS else None


def suspect_entrypoint(trouble: Trouble, log: str) -> Trouble:
    """Adds advice to a crash loop whose log has nothing of Dask's."""
    if trouble.outlook != "fatal" or _TRACE_OF_DASK.search(log):
        return trouble
    ending, _, rest = trouble.detail.partition(".")
    return Trouble(trouble.outlook, trouble.reason, f"{ending}. {_ENTRYPOINT_ADVICE}{rest}")
