"""In a worker: copies what each task prints or warns of, and sends it to the scheduler."""

import asyncio
import inspect
import os
import sys
import threading
import warnings
from collections.abc import Iterable
from contextvars import ContextVar
from typing import Any, TextIO

import distributed
from distributed import Worker

from daskstack.agent.clock import Clock
from daskstack.agent.dask_internals import execution, job_hooks
from daskstack.agent.dask_internals.execution import Execute, Key, Outcome
from daskstack.agent.jobs.allowance import LONGEST_LINE, Allowance
from daskstack.errors import printable
from daskstack.loops import supervise
from daskstack.protocol.jobs import OUTPUT_TOPIC, STDERR, STDOUT, WARNING, Line, Printed
from daskstack.protocol.messages import to_data

_MOST_WARNINGS_REMEMBERED = 1000
# Dask sends what these are given to clients by itself.
_DASKS_PRINT, _DASKS_WARN = distributed.print.__code__, distributed.warn.__code__


class _Writing:
    """What one task has written and has yet to send. Its thread adds, and the worker's loop takes."""

    def __init__(self, clock: Clock) -> None:
        self._allowance, self._lock = Allowance(clock), threading.RLock()
        self._lines: list[Line] = []
        self._dropped = 0
        self._unended = {STDOUT: "", STDERR: ""}
        self._warned: set[str] = set()

    def write(self, source: str, text: str) -> None:
        with self._lock:
            *ended, rest = (self._unended[source] + text).split("\n")
            self._unended[source] = _last_drawn(rest)[: LONGEST_LINE + 1]
            self._add(source, ended)

    def warn(self, text: str) -> None:
        with self._lock:
            if text not in self._warned and len(self._warned) < _MOST_WARNINGS_REMEMBERED:
                self._warned.add(text)
                self._add(WARNING, [text])

    def take(self, key: Key, *, is_last: bool) -> Printed | None:
        with self._lock:
            for source, rest in self._unended.items() if is_last else ():
                self._add(source, [rest] if rest.strip() else [])
            lines, dropped, self._lines, self._dropped = self._lines, self._dropped, [], 0
        if not lines and not dropped:
            return None
        return Printed(key, [(source, _tidy(text)) for source, text in lines], dropped)

    def _add(self, source: str, lines: list[str]) -> None:
        granted = self._allowance.take(len(lines))
        self._lines += [(source, _last_drawn(line)[: LONGEST_LINE + 1]) for line in lines[:granted]]
        self._dropped += len(lines) - granted


def _last_drawn(line: str) -> str:
    """A progress bar draws over itself."""
    return line[line.rstrip("\r").rfind("\r") + 1 :]


def _tidy(line: str) -> str:
    """A lone surrogate, which `printable` spells out, would break the worker's connection."""
    text = line.rstrip("\r").expandtabs()
    text = text if text.isprintable() else printable(text)
    return text if len(text) <= LONGEST_LINE else f"{text[:LONGEST_LINE]}... (cut)"


# Dask runs a task in a copy of the context that started it, whether in a thread or as a coroutine.
_task: ContextVar["tuple[Capture, Key] | None"] = ContextVar("daskstack_task", default=None)


class Capture:
    def __init__(self, worker: Worker, clock: Clock) -> None:
        self._worker, self._clock, self._pid = worker, clock, os.getpid()
        # For each running task. None until it writes, so that a silent one costs next to nothing.
        self._running: dict[Key, _Writing | None] = {}
        self._sending: asyncio.Task[None] | None = None
        self.has_warned = False
        execution.around_tasks(worker, self._execute)

    def writing(self, key: Key) -> _Writing | None:
        """None in a task's forked child, and in whatever a finished task left running."""
        if key not in self._running or os.getpid() != self._pid:
            return None
        self._running[key] = writing = self._running[key] or _Writing(self._clock)
        return writing

    async def _execute(self, key: Key, execute: Execute) -> Outcome:
        if self._sending is None or self._sending.done():
            self._sending = supervise("The sending of tasks' output", self._send_while_busy)
        self._running[key] = None
        token = _task.set((self, key))
        try:
            return await execute()
        finally:
            _task.reset(token)
            # Ahead of the task's result, on the same connections, so that a job has it before it can exit.
            if writing := self._running.pop(key, None):
                self._send(key, writing, is_last=True)

    async def _send_while_busy(self) -> None:
        while self._running:
            # Dask slows heartbeats as workers multiply, to what their scheduler can take.
            await asyncio.sleep(job_hooks.heartbeat_seconds(self._worker) / 2)
            for key, writing in list(self._running.items()):
                if writing:
                    self._send(key, writing, is_last=False)

    def _send(self, key: Key, writing: _Writing, *, is_last: bool) -> None:
        if printed := writing.take(key, is_last=is_last):
            self._worker.log_event(OUTPUT_TOPIC, to_data(printed))
        if self.has_warned:
            self.has_warned = False
            # Python gives a warning once, until its filters are touched, and the next task may be another
            # job's. This filter matches nothing.
            warnings.filterwarnings("default", message="(?!)", append=True)


class _Tee:
    def __init__(self, stream: TextIO, source: str) -> None:
        self._stream, self._source = stream, source

    def write(self, text: str) -> int:
        written = self._stream.write(text)
        task = _task.get()
        if task and not _is_called_by(_DASKS_PRINT) and (writing := task[0].writing(task[1])):
            writing.write(self._source, text)
        return written

    def writelines(self, lines: Iterable[str]) -> None:
        for line in lines:
            self.write(line)

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "_stream"), name)

    def __reduce__(self) -> tuple[Any, ...]:
        """A result may hold a stream, as a logger's settings do, and that means the reader's own."""
        return getattr, (sys, self._source)


def _is_called_by(code: object) -> bool:
    frame = inspect.currentframe()  # Python's own `print` and `warn` have no frames
    while frame and frame.f_globals.get("__name__") in (__name__, "warnings", "_py_warnings"):
        frame = frame.f_back
    return frame is not None and frame.f_code is code


def install() -> None:
    """Once in a worker's process. Everything still reaches the worker's log."""
    sys.stdout, sys.stderr = _Tee(sys.stdout, STDOUT), _Tee(sys.stderr, STDERR)
    show = warnings.showwarning
    logged: set[str] = set()

    def show_and_copy(
        message: Any, category: Any, filename: str, lineno: int, *rest: Any, **more: Any
    ) -> None:
        text = f"{filename}:{lineno}: {category.__name__}: {message}"[: LONGEST_LINE + 1]
        if (task := _task.get()) and (writing := task[0].writing(task[1])):
            task[0].has_warned = True
            if not _is_called_by(_DASKS_WARN):
                writing.warn(text)
            if text in logged:
                return
            if len(logged) >= _MOST_WARNINGS_REMEMBERED:
                logged.clear()
            logged.add(text)
        token = _task.set(None)
        try:
            show(message, category, filename, lineno, *rest, **more)
        finally:
            _task.reset(token)

    warnings.showwarning = show_and_copy
