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
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import psutil

from daskstack.errors import ToolError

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
        for file in (record, log):
            file.parent.mkdir(parents=True, exist_ok=True)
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

    def when_ended(self, call: Callable[[], object]) -> None:
        """Have a thread call it as soon as the lock is free."""

        def wait() -> None:
            with contextlib.suppress(OSError), self.record.open() as lock:
                fcntl.flock(lock, fcntl.LOCK_SH)
                call()

        threading.Thread(target=wait, daemon=True).start()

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


def unrecorded(folder: Path, code: Path) -> list[psutil.Process]:
    """The processes whose records in `folder` were deleted, so that `Process.find` cannot find them.

    Only those that run the `code`: a daemon that a task or a script has started inherits the variable too.
    """
    records, found = folder.resolve(), []
    for process in psutil.process_iter():
        with contextlib.suppress(psutil.Error, OSError):
            if any(argument.startswith(f"{code}{os.sep}") for argument in process.cmdline()):
                record = Path(process.environ().get(_RECORD_VARIABLE, ""))
                if record.parent == records and not record.exists():
                    found.append(process)
    return found


def kill_unrecorded(folder: Path, code: Path) -> None:
    """With their groups, and again until none is left, since one may have just restarted another."""
    deadline = time.monotonic() + _KILL_SECONDS
    killed: set[psutil.Process] = set()
    # A dying process loses its command line before it closes its ports.
    while (found := unrecorded(folder, code)) or any(map(_is_alive, killed)):
        if time.monotonic() > deadline:
            ids = ", ".join(str(one.pid) for one in {*found, *filter(_is_alive, killed)})
            raise ToolError(f"The processes {ids} of {folder.parent} do not end. End them, and try again.")
        for process in found:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(os.getpgid(process.pid), signal.SIGKILL)
        killed.update(found)
        time.sleep(0.01)


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.is_running() and process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


def last_lines(log: Path, size: int = 8192) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - size))
            return file.read().decode(errors="replace")
    except FileNotFoundError:
        return ""
