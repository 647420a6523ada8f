"""One attempt of a local job: its process, its output, and the limits that a pod would have."""

import contextlib
import os
import select
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import BinaryIO

import psutil

from daskstack.controller.jobs.lines import LONGEST_LINE, Splitter
from daskstack.host.processes import Process
from daskstack.protocol.constants import JOB_CODE_VARIABLE
from daskstack.protocol.job_records import GRACE_SECONDS
from daskstack.protocol.stamped_lines import write_line

POLL_SECONDS = 0.05
_MEASURE_SECONDS = 0.25
_CHUNK = 64 * 2**10
# More than a pipe holds. A daemon that the script has left behind may print for ever.
_MOST_LAST_CHUNKS = 32
# Leaves room for the stamp.
_LONGEST_TEXT = LONGEST_LINE - 64


class RunningAttempt:
    def __init__(self, record: Path, pipe: Path, log: BinaryIO) -> None:
        self._record, self._pipe, self._log = record, pipe, log
        self._splitter, self._stamp = Splitter(_LONGEST_TEXT), 0
        # Why it was ended from outside.
        self.stopped_for = ""

    def run(
        self,
        command: Sequence[str],
        variables: Mapping[str, str],
        must_stop: Callable[[], str],
        memory: tuple[int, str],
    ) -> int:
        """The exit status. `must_stop` gives a reason or nothing, and `memory` is a limit with its reason."""
        self._pipe.unlink(missing_ok=True)
        os.mkfifo(self._pipe, 0o600)
        # For writing too, so that it never reads as ended.
        output = os.open(self._pipe, os.O_RDWR | os.O_NONBLOCK)
        try:
            process = Process.start(self._record, command, variables, ".", self._pipe, notes={})
            try:
                self._watch(process, output, must_stop, memory)
            finally:
                process.kill()
                if self.stopped_for:
                    _kill_strays(variables[JOB_CODE_VARIABLE])
            for _ in range(_MOST_LAST_CHUNKS):
                self._copy(output, 0)
            self._write(self._splitter.finish())
        finally:
            os.close(output)
        assert process.child is not None
        status = process.child.returncode
        return status if status >= 0 else 128 - status

    def _watch(
        self, process: Process, output: int, must_stop: Callable[[], str], memory: tuple[int, str]
    ) -> None:
        kill_at, measure_at = float("inf"), 0.0
        while process.is_running() and (now := time.monotonic()) < kill_at:
            self._copy(output, POLL_SECONDS)
            if not self.stopped_for and (reason := must_stop()):
                self.stopped_for, kill_at = reason, now + GRACE_SECONDS
                process.terminate()
            if now >= measure_at:
                measure_at = now + _MEASURE_SECONDS
                if _is_over(process.pid, memory[0]):
                    self.stopped_for = self.stopped_for or memory[1]
                    return

    def _copy(self, output: int, seconds: float) -> None:
        if select.select([output], [], [], seconds)[0]:
            self._write(self._splitter.feed(os.read(output, _CHUNK)))

    def _write(self, pieces: Iterable[tuple[bytes, bool]]) -> None:
        now, lines = time.time_ns() // 1000, []
        for text, _ in pieces:
            self._stamp = max(now, self._stamp + 1)
            lines.append(write_line(self._stamp, text))
        # A full disk costs the log, and not the job.
        with contextlib.suppress(OSError):
            self._log.write(b"".join(lines))


def _is_over(pid: int, limit: int) -> bool:
    """As a container counts: without mapped files, and with the pages that forks share counted once."""

    def total(read: Callable[[psutil.Process], int]) -> int:
        size = 0
        for process in family:
            with contextlib.suppress(psutil.Error):
                size += read(process)
        return size

    def anonymous(process: psutil.Process) -> int:
        memory = process.memory_info()
        return int(memory.rss - getattr(memory, "shared", 0))

    def proportional(process: psutil.Process) -> int:
        memory = process.memory_full_info()
        return int(getattr(memory, "pss", memory.uss))

    try:
        leader = psutil.Process(pid)
        family = [leader, *leader.children(recursive=True)]
    except psutil.Error:
        return False
    return total(anonymous) > limit and total(proportional) > limit


def _kill_strays(files: str) -> None:
    """The script's descendants that have left its process group. Only this job has its `files`."""
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if process.environ().get(JOB_CODE_VARIABLE) == files:
                process.kill()
