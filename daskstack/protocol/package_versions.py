"""What is installed in this process, and whether two processes can exchange pickles."""

import functools
import re
import shlex
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

from packaging.version import InvalidVersion, Version

# Versions by distribution name, and Python's under "python".
Versions = Mapping[str, str]

# Between any two releases before this one, Dask may have changed what clients and schedulers say.
_DASK_STABLE_SINCE = Version("2026.1")
_DASK = ("dask", "distributed")
_FIRST = ("python", *_DASK, "cloudpickle", "msgpack", "tblib", "numpy", "pandas", "pyarrow")
# Nothing of these ends up in a pickle.
_IRRELEVANT = ("pip", "setuptools", "wheel", "uv", "certifi", "daskstack", "tzdata", "packaging")


@functools.cache
def installed_versions() -> dict[str, str]:
    """From the names of folders, since reading each package's metadata would slow every start."""
    found = {"python": ".".join(map(str, sys.version_info[:3]))}
    for entry in sys.path:
        for pattern in ("*.dist-info", "*-*.egg-info"):
            for folder in Path(entry).glob(pattern) if entry and Path(entry).is_dir() else ():
                name, _, rest = folder.stem.partition("-")
                found.setdefault(re.sub(r"[-_.]+", "-", name).lower(), rest.partition("-")[0])
    return found


@dataclass(frozen=True)
class Difference:
    package: str
    ours: str
    place: str
    theirs: str
    breaks: bool


def differences(ours: Versions, theirs: Mapping[str, Versions]) -> list[Difference]:
    """Of the packages that both sides have, those that differ. The breaking ones come first."""
    found = [
        Difference(package, ours[package], place, version, _breaks(package, ours[package], version))
        for place, versions in theirs.items()
        for package, version in versions.items()
        if package in ours and package not in _IRRELEVANT and _differs(package, ours[package], version)
    ]
    rank = {package: index for index, package in enumerate(_FIRST)}
    return sorted(found, key=lambda one: (not one.breaks, rank.get(one.package, len(rank)), one.package))


def matching_install(theirs: Versions) -> str:
    """Commands that make a virtual environment which can connect to an image with these versions."""
    pins = " ".join(shlex.quote(f"{name}=={theirs[name]}") for name in _FIRST[1:] if name in theirs)
    return f"uv venv --python {_minor(theirs['python'])} && uv pip install {pins} PATH_TO_DASKSTACK"


def _minor(python: str) -> str:
    return ".".join(python.split(".")[:2])


def _differs(package: str, ours: str, theirs: str) -> bool:
    return _minor(ours) != _minor(theirs) if package == "python" else ours != theirs


def _breaks(package: str, ours: str, theirs: str) -> bool:
    if package not in _DASK:
        # A function pickled by one minor version of Python can crash another outright.
        return package == "python"
    try:
        return min(Version(ours), Version(theirs)) < _DASK_STABLE_SINCE
    except InvalidVersion:
        return False
