"""One instance of a local unit: a process that is restarted under the same name, as a pod's container is."""

import contextlib
import secrets
import shutil
import signal
import time
from dataclasses import replace

import psutil

from daskstack.controller.crashes import HEALTHY_SECONDS, crash
from daskstack.controller.usage.lives import Span
from daskstack.host.processes import Process, last_lines
from daskstack.host.stack_folder import Recipe, StackFolder, inherited_variables
from daskstack.loops import Backoff
from daskstack.protocol.constants import INSTANCE_VARIABLE
from daskstack.protocol.units import OUT_OF_MEMORY, Instance, Trouble

_LONGEST_BACK_OFF_SECONDS = 30


class LocalInstance:
    def __init__(
        self, folder: StackFolder, unit: str, logs: str, revision: str, adopted: Process | None = None
    ) -> None:
        """`logs` names the folder of its log. Copies write into their model's own, where `logs` looks."""
        self.unit, self._logs, self.revision = unit, logs, revision
        self.name = adopted.record.name if adopted else f"{unit}-{secrets.token_hex(3)[:5]}"
        self.is_gone = False
        self._folder, self._process = folder, adopted
        self._started = self._next_start = time.monotonic()
        self._kill_at: float | None = None
        self._restarts = self._crashes = 0
        self._backoff = Backoff(0.5, _LONGEST_BACK_OFF_SECONDS)
        self._last_exit = self._exit_status = ""
        self._trouble: Trouble | None = None
        self.span = Span(_began(adopted) if adopted else time.time())
        # When its process ended after it was told to, which the next look at it would put too late.
        self._exited_at: float | None = None

    @property
    def is_stopping(self) -> bool:
        return self._kill_at is not None

    def describe(self) -> Instance:
        return Instance(
            name=self.name,
            phase="stopping" if self.is_stopping else "running" if self._process else "pending",
            ready=self._process is not None,
            restarts=self._restarts,
            last_exit=self._last_exit,
            trouble=None if self._process else self._trouble,
            exit_status=self._exit_status,
        )

    def stop(self, grace: float) -> None:
        """A later call can only shorten the grace period."""
        deadline = time.monotonic() + grace
        if self._kill_at is None and self._process:
            self._process.when_ended(self._note_exit)
            self._process.terminate()
        self._kill_at = deadline if self._kill_at is None else min(deadline, self._kill_at)

    def tend(self, recipe: Recipe | None) -> None:
        now = time.monotonic()
        if self._process:
            if not self._process.is_running() or (self._kill_at is not None and now > self._kill_at):
                self._clean_up(self._process, None)
            elif recipe and _resident_bytes(self._process.pid) > recipe.memory:
                self._clean_up(self._process, OUT_OF_MEMORY)
        if self._process is None and self.is_stopping:
            self.is_gone, self.span = True, replace(self.span, ended=self._exited_at or time.time())
        elif self._process is None and recipe and now >= self._next_start:
            self._start(recipe)

    def _start(self, recipe: Recipe) -> None:
        self._started = time.monotonic()
        own = {INSTANCE_VARIABLE: self.name}
        spill = {"DASK_TEMPORARY_DIRECTORY": str(self._folder.scratch / self.name)}
        try:
            self._process = Process.start(
                self._folder.run / self.name,
                recipe.command,
                inherited_variables() | spill | recipe.environment | own,
                recipe.folder,
                self._folder.log(self._logs, self.name),
                {
                    "unit": self.unit,
                    "logs": self._logs,
                    "revision": self.revision,
                    "began": str(self.span.began),
                },
            )
        except OSError as error:
            self._note_crash(f"an error before it began ({error})", "")

    def _clean_up(self, process: Process, cause: str | None) -> None:
        process.kill()
        shutil.rmtree(self._folder.scratch / self.name, ignore_errors=True)
        self._process, self._last_exit = None, cause or "Error"
        if cause == OUT_OF_MEMORY:
            self.span = replace(self.span, ran_out_at=time.time())
        # Only its parent learns how a process ended, and an adopted one's parent is gone.
        self._exit_status = _exit_status(process.child.returncode) if process.child else ""
        ending = self._exit_status or "an unknown status"
        log = last_lines(self._folder.log(self._logs, self.name))
        self._note_crash("an out-of-memory kill" if cause else ending, log)

    def _note_exit(self) -> None:
        self._exited_at = time.time()

    def _note_crash(self, ending: str, log: str) -> None:
        now = time.monotonic()
        self._restarts += 1
        if now - self._started > HEALTHY_SECONDS:
            self._crashes = 0
            self._backoff.reset()
        self._crashes += 1
        self._next_start = now + self._backoff.next_delay()
        self._trouble = crash(self._crashes, ending, log)


def _began(process: Process) -> float:
    """An earlier release left no note of it."""
    return float(process.notes.get("began") or process.record.stat().st_mtime)


def _exit_status(code: int) -> str:
    if code >= 0:
        return f"status {code}"
    try:
        return signal.Signals(-code).name
    except ValueError:  # real-time signals have no names
        return f"signal {-code}"


def _resident_bytes(pid: int) -> int:
    with contextlib.suppress(psutil.Error):
        return psutil.Process(pid).memory_info().rss
    return 0
