"""A bed's own subtree of each cgroup hierarchy: one hierarchy under cgroup v2, several under v1."""

import errno
import os
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from .errors import TestbedError

_MOUNT = Path("/sys/fs/cgroup")
_V2_CONTROLLERS = ("cpu", "cpuset", "memory", "pids")
_JOIN = 'while [ "$1" != -- ]; do echo 0 >"$1/cgroup.procs" || exit; shift; done; shift; exec "$@"'


@dataclass(frozen=True)
class Cgroup:
    directories: Sequence[Path]

    @classmethod
    def for_bed(cls, name: str) -> "Cgroup":
        if _is_v2():
            # A v2 cgroup that holds processes, as the caller's does, cannot hand controllers to children.
            return cls([_MOUNT / name])
        # Nested under the caller's cgroups, so that limits on the caller hold for the pods too.
        directories = []
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            if controllers:
                directories.append(_MOUNT / controllers.removeprefix("name=") / path.lstrip("/") / name)
        return cls(directories)

    def child(self, name: str) -> "Cgroup":
        return Cgroup([directory / name for directory in self.directories])

    def create(self, *, cpu_priority: int = 1) -> None:
        """Create it, with `cpu_priority` times a sibling's share of contended CPUs."""
        create = _create_v2 if _is_v2() else _create_v1
        for directory in self.directories:
            try:
                create(directory, cpu_priority)
            except OSError as error:
                raise TestbedError(
                    f"Cannot set up the cgroup {directory}: {error}. In a container, run it privileged and "
                    "in the host's cgroup namespace."
                ) from error

    def joined(self) -> list[str]:
        """A command prefix that moves into this cgroup first."""
        return ["sh", "-c", _JOIN, "join-cgroup", *map(str, self.directories), "--"]

    def members(self) -> set[int]:
        """The processes in this cgroup and below it."""
        pids: set[int] = set()
        for directory in self._deepest_first():
            with suppress(OSError):  # a kubelet has just removed it
                pids.update(map(int, (directory / "cgroup.procs").read_text().split()))
        return pids - {0}  # 0 stands for a process in another PID namespace

    def thaw(self) -> None:
        """runc freezes a container while it updates it, and under v1 a frozen process outlives SIGKILL."""
        for directory in self._deepest_first():
            if (directory / "freezer.state").exists():
                with suppress(OSError):
                    (directory / "freezer.state").write_text("THAWED")

    def try_remove(self) -> bool:
        """Remove the whole subtree, or return False while it still holds a process."""
        for directory in self._deepest_first():
            try:
                directory.rmdir()
            except OSError as error:
                if error.errno == errno.EBUSY:
                    return False
                if error.errno != errno.ENOENT:
                    raise
        return True

    def _deepest_first(self) -> list[Path]:
        return [Path(path) for top in self.directories for path, _, _ in os.walk(top, topdown=False)]


def _is_v2() -> bool:
    return (_MOUNT / "cgroup.controllers").exists()


def _create_v1(directory: Path, cpu_priority: int) -> None:
    directory.mkdir()
    for name in ("cpuset.cpus", "cpuset.mems"):  # a new cpuset is empty, and so admits no process
        if (directory / name).exists():
            (directory / name).write_text((directory.parent / name).read_text())
    if (directory / "cpu.shares").exists():
        (directory / "cpu.shares").write_text(str(1024 * cpu_priority))


def _create_v2(directory: Path, cpu_priority: int) -> None:
    (directory.parent / "cgroup.subtree_control").write_text(" ".join(f"+{c}" for c in _V2_CONTROLLERS))
    directory.mkdir()
    (directory / "cpu.weight").write_text(str(100 * cpu_priority))
