"""What this process's own import path has, found without importing anything."""

import functools
import os
import re
from importlib.machinery import EXTENSION_SUFFIXES
from pathlib import Path

from daskstack.user_code import places
from daskstack.user_code.code import MANIFEST_FILE
from daskstack.user_code.manifest import import_name

_MOUNTS = Path("/proc/self/mountinfo")


class Image:
    def __init__(self) -> None:
        self.roots = [
            Path(one) for one in places.import_path() if not os.path.exists(Path(one, MANIFEST_FILE))
        ]
        self._hooked = {
            name.replace(".", "/"): Path(place) for name, place in places.hooked_modules().items()
        }

    def copies(self, top: str) -> list[Path]:
        """Where a top-level entry is. Only a namespace package or a folder of data has several places."""
        module = import_name(top)
        folders: list[Path] = []
        for root in self.roots:
            if is_package(root / module):
                return [root / module]
            file = extension(root, module) or root / f"{module}.py"
            if os.path.isfile(file) and (top != module or not os.path.isfile(root / top)):
                return [file]
            if os.path.isfile(root / top):
                return folders or [root / top]
            if os.path.isdir(root / top):
                folders.append(root / top)
        if module in self._hooked:
            return [self._hooked[module]]
        for name, place in self._hooked.items():
            if name.startswith(f"{top}/") and place.match(name):
                folders.append(place.parents[name.count("/") - 1])
        return list(dict.fromkeys(folders))


def locate(copies: list[Path], path: str) -> Path | None:
    """The image's file or folder for a path under the entry that has these copies."""
    inner = path.rstrip("/").partition("/")[2]
    for copy in copies:
        place = copy / inner
        if path.endswith((".so", ".pyd")) and (own := extension(place.parent, import_name(place.name))):
            return own
        if os.path.exists(place):
            return place
    return None


def is_package(folder: Path) -> bool:
    return os.path.isfile(folder / "__init__.py")


def extension(folder: Path, module: str) -> Path | None:
    """A compiled module that this Python can load."""
    files = (folder / f"{module}{suffix}" for suffix in EXTENSION_SUFFIXES)
    return next(filter(os.path.isfile, files), None)


def can_change(place: Path, *, is_mutable: bool) -> bool:
    """Whether a file may be edited while this process runs."""
    real = os.path.realpath(place)
    if is_mutable:
        return not places.is_site_packages(real)
    return f"{real}/".startswith(_volumes())


@functools.cache
def _volumes() -> tuple[str, ...]:
    try:
        lines = os.fsdecode(_MOUNTS.read_bytes()).splitlines()
    except OSError:
        return ()
    # The kernel writes a space in a path as \040.
    points = (re.sub(r"\\([0-7]{3})", lambda code: chr(int(code[1], 8)), line.split()[4]) for line in lines)
    return tuple(f"{point}/" for point in points if point != "/")
