"""Processes that outlive whoever started them, and can be found and ended later.

Each holds a lock on its record for as long as it lives. A process id alone could, after a reboot,
belong to a stranger; a lock cannot. Its children seldom inherit the lock, so a variable names the
record for them.
"""

import contextlib
import fcntl
import json
import os
import signal
import subprocess
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

_KILL_SECONDS = 10
_RECORD_VARIABLE = "DASKSTACK_PROCESS_RECORD"


@dataclass
class Process:
    """The leader of a process group, with the notes that its starter left."""

    record: Path
    pid: int
    notes: dict[str, str]
    child: "subprocess.Popen[bytes] | None" = field(default=None, repr=False)

    @classmethod
    def start(
        cls,
        record: Path,
        command: Sequence[str],
        environment: Mapping[str, str],
        folder: str,
        log: Path,
        notes: dict[str, str],
    ) -> "Process":
        log.parent.mkdir(parents=True, exist_ok=True)
        record.unlink(missing_ok=True)
        with record.open("x") as lock, log.open("ab") as output:
            fcntl.flock(lock, fcntl.LOCK_EX)
            child = subprocess.Popen(
                command,
                env={**environment, _RECORD_VARIABLE: str(record.resolve())},
                cwd=folder,
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[lock.fileno()],
                start_new_session=True,
            )
            json.dump({"pid": child.pid, "notes": notes}, lock)
        return cls(record, child.pid, notes, child)

    @classmethod
    def find(cls, record: Path) -> "Process | None":
        try:
            data = json.loads(record.read_text())
        except (FileNotFoundError, ValueError):
            return None
        return cls(record, data["pid"], data["notes"])

    @classmethod
    def find_all(cls, folder: Path) -> list["Process"]:
        return list(filter(None, map(cls.find, sorted(folder.glob("*")))))

    def is_running(self) -> bool:
        if self.child:
            return self.child.poll() is None
        try:
            os.kill(self.pid, 0)
        except OSError:
            return False
        return self._is_locked()

    def terminate(self) -> None:
        """Ask the leader alone: its children may be work that it wants to finish."""
        if self.is_running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, signal.SIGTERM)

    def stop(self, grace: float) -> None:
        self.terminate()
        self._wait(grace)
        self.kill()

    def kill(self) -> None:
        """End the whole group, even if its leader has ended, and forget it."""
        if self.child or self._is_locked() or self._has_members():
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, signal.SIGKILL)
        if self.child:
            self.child.wait()
        self._wait(_KILL_SECONDS)
        self.record.unlink(missing_ok=True)

    def _wait(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.is_running() and time.monotonic() < deadline:
            time.sleep(0.01)

    def _is_locked(self) -> bool:
        try:
            with self.record.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
        except FileNotFoundError:
            pass
        return False

    def _has_members(self) -> bool:
        """Whether the group with this id is still the one that was started from this record."""
        record = str(self.record.resolve())
        for pid in psutil.pids():
            with contextlib.suppress(psutil.Error, OSError):
                in_group = os.getpgid(pid) == self.pid
                if in_group and psutil.Process(pid).environ().get(_RECORD_VARIABLE) == record:
                    return True
        return False


def last_lines(log: Path, size: int = 8192) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - size))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""
