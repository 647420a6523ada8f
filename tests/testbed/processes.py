"""A bed's long-running processes, recorded on disk so that any later invocation can end them."""

import json
import os
import signal
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass
from pathlib import Path

from .cgroups import Cgroup
from .commands import Command, wait_for
from .errors import TestbedError

# Nothing else of the caller's environment gets in: a proxy setting, say, would cut the daemons off.
_SYSTEM_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


@dataclass(frozen=True)
class Process:
    """One process for all time: the kernel reuses an id, but not with the same start."""

    pid: int
    started: str

    @classmethod
    def find(cls, pid: int) -> "Process | None":
        """The live process that has this id now."""
        try:
            stat = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        except (FileNotFoundError, ProcessLookupError):
            return None
        state, threads, start_ticks = stat[0], int(stat[17]), stat[19]
        if state in "ZX" and threads <= 1:  # until its last thread has gone, it still holds its ports
            return None
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return cls(pid, f"{boot}+{start_ticks}")

    def is_alive(self) -> bool:
        return Process.find(self.pid) == self

    def kill(self) -> None:
        if not self.is_alive():
            return
        with suppress(ProcessLookupError):
            os.kill(self.pid, signal.SIGKILL)
        wait_for(f"process {self.pid} to end", lambda: not self.is_alive())
        with suppress(ChildProcessError):  # started by another invocation
            os.waitpid(self.pid, os.WNOHANG)


class Daemons:
    """Named background processes that outlive the invocation that starts them."""

    def __init__(self, records: Path, logs: Path, programs: Path) -> None:
        self._records = records
        self._logs = logs
        self._programs = programs

    def start(self, name: str, command: Command) -> None:
        argv = [str(word) for word in command]
        pid = os.posix_spawnp(
            argv[0],
            argv,
            {"PATH": f"{self._programs}:{_SYSTEM_PATH}"},
            file_actions=[
                (os.POSIX_SPAWN_OPEN, 0, os.devnull, os.O_RDONLY, 0),
                (os.POSIX_SPAWN_OPEN, 1, self.log(name), os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o644),
                (os.POSIX_SPAWN_DUP2, 1, 2),
            ],
            setsid=True,  # Ctrl-C is for the command under test, which may need the cluster to clean up
            setsigdef=(signal.SIGPIPE, signal.SIGXFSZ),  # which Python ignores
        )
        process = Process.find(pid)
        if process is None:
            raise self._exited(name)
        staging = self._records / f"{name}.partial"
        staging.write_text(json.dumps(asdict(process)))
        staging.rename(self._record(name))

    def is_running(self, name: str) -> bool:
        return self._find(name) is not None

    def pid(self, name: str) -> int:
        process = self._find(name)
        if process is None:
            raise self._exited(name)
        return process.pid

    def wait_until(self, name: str, what: str, condition: Callable[[], object], pause: float = 0.01) -> None:
        """Wait for something that depends on a daemon, and fail at once if the daemon exits."""
        wait_for(f"{what} (see {self.log(name)})", lambda: self.pid(name) and condition(), pause=pause)

    def stop(self, name: str) -> None:
        if process := self._find(name):
            process.kill()
        self._record(name).unlink(missing_ok=True)

    def stop_all(self) -> None:
        for record in list(self._records.glob("*.json")):
            self.stop(record.stem)

    def log(self, name: str) -> Path:
        return self._logs / f"{name}.log"

    def _record(self, name: str) -> Path:
        return self._records / f"{name}.json"

    def _find(self, name: str) -> Process | None:
        try:
            process = Process(**json.loads(self._record(name).read_text()))
        except FileNotFoundError:
            return None
        return process if process.is_alive() else None

    def _exited(self, name: str) -> TestbedError:
        lines = self.log(name).read_text(errors="replace").splitlines() if self.log(name).exists() else []
        return TestbedError("\n".join([f"{name} is not running. The end of {self.log(name)}:", *lines[-10:]]))


def destroy_cgroup(cgroup: Cgroup) -> None:
    """Remove one of a bed's cgroups. Whatever is still in it descends from a process that the bed started."""

    def attempt() -> bool:
        if cgroup.try_remove():
            return True
        cgroup.thaw()
        candidates = [process for pid in cgroup.members() if (process := Process.find(pid))]
        members = cgroup.members()  # read again, in case an id was reused before it was looked up
        for process in candidates:
            if process.pid in members and process.is_alive():
                with suppress(ProcessLookupError):
                    os.kill(process.pid, signal.SIGKILL)
        return False

    wait_for(f"the processes in {cgroup.directories[0]} to end", attempt)
