"""Programs built from Go modules, for machines that reach a module proxy but not the programs' releases."""

import platform
import shutil
from collections.abc import Sequence
from pathlib import Path

from . import cache, conda
from .commands import run

# These programs only serve tests. Without inlining, debug data and eager collection they compile far sooner.
_COMPILER_FLAGS = "-gcflags=all=-l -dwarf=false"
_VARIABLES = {"CGO_ENABLED": "0", "GOGC": "400", "GOMEMLIMIT": "3GiB"}


def cache_entry(kind: str, module: Path) -> Path:
    """Where the build of a module lives, named after its dependencies and its source."""
    files = [module / "go.sum", *sorted(module.glob("*.go"))]
    return cache.entry(kind, [platform.machine(), *(file.read_text() for file in files)])


def build(module: Path, package: str, executable: Path, *, linker_flags: Sequence[str] = ()) -> None:
    go = shutil.which("go") or conda.programs("go", ["go-nocgo >=1.26.6"]) / "go"
    flags = " ".join(["-s", "-w", *linker_flags])
    run(
        [go, "build", "-buildvcs=false", _COMPILER_FLAGS, f"-ldflags={flags}", "-o", executable, package],
        env=_VARIABLES,
        cwd=module,
        timeout=None,
    )
