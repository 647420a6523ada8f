"""Prometheus' `promtool`: the one on PATH, or Debian's, unpacked without root. conda-forge has none."""

import platform
import shutil
import tempfile
from pathlib import Path

from . import cache
from .commands import run
from .errors import TestbedError


def ensure() -> Path:
    if found := shutil.which("promtool"):
        return Path(found)
    if not shutil.which("apt-get"):
        raise TestbedError("Install Prometheus, so that `promtool` is on PATH.")
    return cache.ensure(cache.entry("promtool", [platform.machine()]), _unpack) / "promtool"


def _unpack(folder: Path) -> None:
    with tempfile.TemporaryDirectory() as scratch:
        apt = ["apt-get", "-o", f"Dir::State::Lists={scratch}", "-o", f"Dir::Cache={scratch}"]
        run([*apt, "update"], timeout=None)
        # Newer releases of Debian have it in a package of its own.
        listed = run(["apt-cache", *apt[1:], "search", "--names-only", "^promtool$"])
        run([*apt, "download", "promtool" if listed else "prometheus"], cwd=Path(scratch), timeout=None)
        run(["dpkg-deb", "--extract", *Path(scratch).glob("*.deb"), Path(scratch, "unpacked")])
        folder.mkdir(exist_ok=True)
        shutil.move(Path(scratch, "unpacked/usr/bin/promtool"), folder)
