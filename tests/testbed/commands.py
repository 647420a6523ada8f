"""Running short commands, and waiting for conditions."""

import os
import shlex
import subprocess
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from .errors import TestbedError

Command = Sequence[str | Path]


def run(
    command: Command,
    *,
    stdin: str = "",
    env: Mapping[str, str] | None = None,
    cwd: Path | None = None,
    timeout: float | None = 120,
) -> str:
    """Run a command to its end and return its output. `env` adds to this process's environment."""
    argv = [str(word) for word in command]
    try:
        result = subprocess.run(
            argv,
            input=stdin,
            env={**os.environ, **(env or {})},
            cwd=cwd,
            timeout=timeout,
            capture_output=True,
            text=True,
            check=False,
        )
    except FileNotFoundError:
        raise TestbedError(f"{argv[0]} is missing. Run `python -m tests.testbed prepare`.") from None
    except subprocess.TimeoutExpired:
        raise TestbedError(f"`{shlex.join(argv)}` did not finish in {timeout} s.") from None
    if result.returncode:
        output = (result.stderr or result.stdout).strip()
        raise TestbedError(f"`{shlex.join(argv)}` exited with {result.returncode}:\n{output}")
    return result.stdout


def succeeds(command: Command) -> bool:
    try:
        run(command, timeout=10)
    except TestbedError:
        return False
    return True


def wait_for(
    what: str, condition: Callable[[], object], *, timeout: float = 120, pause: float = 0.01
) -> None:
    """Poll until `condition` is true: eagerly at first, then gently, since most polls start a process."""
    deadline = time.monotonic() + timeout
    longest_pause = max(pause, 0.25)
    while not condition():
        if time.monotonic() > deadline:
            raise TestbedError(f"Gave up after {timeout} s of waiting for {what}.")
        time.sleep(pause)
        pause = min(pause * 2, longest_pause)
