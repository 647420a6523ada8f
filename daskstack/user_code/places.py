"""Tells the user's folders on the import path from Python's own, and finds editable installs."""

import os
import site
import sys
from pathlib import Path

_STANDARD_LIBRARY = os.path.realpath(os.__file__).rpartition("/")[0]
_INSTALLED = tuple(
    f"{os.path.realpath(prefix).rstrip('/')}/{folder}/"
    for prefix in {sys.prefix, sys.base_prefix, site.USER_BASE or sys.prefix}
    for folder in ("bin", "lib/python", "lib64/python")
)
# Notebooks and debuggers put folders of their own on the path.
_TOOLS = (
    "/.ipython/",
    "/debugpy/",
    "/pydevd/",
    "/helpers/pydev/",
    "/helpers/pycharm",
    "/helpers/third_party/",
)


def is_site_packages(folder: str) -> bool:
    return "/site-packages/" in f"{folder}/" or "/dist-packages/" in f"{folder}/"


def is_standard_library(folder: str) -> bool:
    return f"{folder}/".startswith(f"{_STANDARD_LIBRARY}/") and not is_site_packages(folder)


def is_installed(folder: str) -> bool:
    """Whether a folder, given by its real path, belongs to Python, an environment or a tool."""
    if is_site_packages(folder) or is_standard_library(folder):
        return True
    return f"{folder}/".startswith(_INSTALLED) or any(tool in f"{folder}/" for tool in _TOOLS)


def import_path() -> list[str]:
    """The real paths of the folders in `sys.path`, each once."""
    folders = []
    for entry in sys.path:
        try:
            if isinstance(entry, str) and os.path.isdir(entry or "."):
                folders.append(os.path.realpath(entry))
        except OSError:
            # The working directory has been deleted.
            continue
    return list(dict.fromkeys(folders))


def path_files(folders: list[str]) -> dict[str, str]:
    """For each folder that a .pth file in these puts on the path, that file's name."""
    found = {}
    for folder in filter(is_site_packages, folders):
        try:
            for name in [name for name in os.listdir(folder) if name.endswith(".pth")]:
                for line in os.fsdecode(Path(folder, name).read_bytes()).splitlines():
                    if line.strip() and not line.startswith(("#", "import ", "import\t")):
                        found[os.path.realpath(Path(folder, line.rstrip()))] = name
        except OSError:
            continue
    return found


def hooked_modules() -> dict[str, str]:
    """The file or folder of each module that an editable install serves through an import hook."""
    found: dict[str, str] = {}
    for finder in sys.meta_path:
        home = getattr(finder, "__module__", "")
        if home.startswith("__editable__"):
            # setuptools leaves the suffix off a single module.
            for name, place in getattr(sys.modules.get(home), "MAPPING", {}).items():
                found[name] = place if os.path.exists(place) else f"{place}.py"
        # The first is of `editables`, which hatch and PDM use; the second of scikit-build-core.
        for attribute in ("_redirections", "known_source_files"):
            if isinstance(files := getattr(finder, attribute, None), dict):
                found |= {name: str(file).removesuffix("/__init__.py") for name, file in files.items()}
    return {
        name: os.path.realpath(place) for name, place in found.items() if name.rpartition(".")[0] not in found
    }
