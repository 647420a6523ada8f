"""Links into unpacked code what only the image has, since a sent package hides the image's."""

import os
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

from daskstack.user_code import places
from daskstack.user_code.exclusions import is_environment, is_excluded, is_secret
from daskstack.user_code.image import is_package
from daskstack.user_code.manifest import MODULE_SUFFIXES, Manifest

# A folder with more names than this is linked whole, without a look at each.
_MOST_NAMES = 2_000
_LARGEST_KEY = 2**16


def link_missing(source: Path, target: Path, path: str, manifest: Manifest) -> None:
    """Fills the folder `target`, which is `path` in the manifest, from the image's folder `source`."""
    for name in _names(source):
        _link(source / name, target / name, f"{path}/{name}", manifest)


def link_siblings(root: Path, target: Path, manifest: Manifest, skipped: set[str]) -> None:
    """Links the data beside the image's packages, which they may find from their own `__file__`."""
    if places.is_installed(str(root)) or root == root.parent:
        return
    for name in _names(root):
        if name not in skipped and not name.endswith(MODULE_SUFFIXES) and not is_package(root / name):
            _link(root / name, target / name, name, manifest)


def deleted_modules(source: Path, path: str, manifest: Manifest) -> Iterator[str]:
    """The modules under the image's folder `source` that the client does not have."""
    for folder, folders, files in os.walk(source):
        here = path + folder[len(str(source)) :]
        folders[:] = [
            name for name in folders if not is_excluded(name) and not _is_kept(f"{here}/{name}", manifest)
        ]
        modules = (f"{here}/{name}" for name in files if name.endswith(".py") and not is_excluded(name))
        yield from (one for one in modules if one not in manifest.files and not _is_kept(one, manifest))


def _is_kept(path: str, manifest: Manifest) -> bool:
    """Whether the client has this, and has not sent it."""
    return path in manifest.withheld or path in manifest.borrowed or f"{path}/" in manifest.borrowed


def _link(source: Path, target: Path, path: str, manifest: Manifest) -> None:
    if os.path.lexists(target):
        if not target.is_symlink() and target.is_dir():
            link_missing(source, target, path, manifest)
    elif _is_kept(path, manifest):
        target.symlink_to(source)
    elif not os.path.isdir(source):
        if _is_data(source):
            target.symlink_to(source)
    elif is_package(source) or os.path.exists(target.with_name(f"{target.name}.py")):
        return
    elif source.is_symlink() or _is_all_data(source):
        target.symlink_to(source)
    else:
        target.mkdir()
        link_missing(source, target, path, manifest)
        if not any(target.iterdir()):
            # An empty folder could be imported.
            target.rmdir()


def _names(folder: Path) -> list[str]:
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return [name for name in names if not is_excluded(name) and not _is_environment(folder / name)]


def _is_environment(folder: Path) -> bool:
    return is_environment([name for name in ("pyvenv.cfg", "conda-meta") if os.path.exists(folder / name)])


def _is_data(file: Path) -> bool:
    try:
        if file.suffix == ".py" or not file.is_file():
            return False
        return file.stat().st_size > _LARGEST_KEY or not is_secret(file.name, file.read_bytes())
    except OSError:
        return False


def _is_all_data(folder: Path) -> bool:
    def contents() -> Iterator[Path]:
        for parent, folders, files in os.walk(folder):
            yield from (Path(parent, name) for name in (*files, *folders))

    found = list(islice(contents(), _MOST_NAMES + 1))
    if len(found) > _MOST_NAMES:
        return not any(one.suffix == ".py" for one in found if one.parent == folder)
    return all(not is_excluded(one.name) and (os.path.isdir(one) or _is_data(one)) for one in found)
