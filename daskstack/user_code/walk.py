"""Lists the files of one top-level entry, without reading them, and gives up on trees that are too large."""

import os
import stat
import sys
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from daskstack.user_code import gitignore, limits
from daskstack.user_code.exclusions import is_environment, is_excluded
from daskstack.user_code.manifest import MODULE_SUFFIXES

# How many folders deep modules are sought outside packages.
_NAMESPACE_DEPTH = 2
_SAMPLE = 200


class Entry(NamedTuple):
    """A file or folder on this machine, and its path among the files that are sent."""

    path: str
    origin: str
    is_folder: bool
    rules: gitignore.Rules = ()


class File(NamedTuple):
    origin: str
    status: os.stat_result


class TooManyError(Exception):
    """A walk has seen as many names as it may."""


class Listing(NamedTuple):
    # Whether each name is a folder.
    taken: dict[str, bool]
    ignored: dict[str, bool]
    rules: gitignore.Rules
    seen: int


def list_folder(folder: str, rules: gitignore.Rules, most: int, *, is_root: bool = False) -> Listing:
    """Stops after `most` names and one more. An environment, and a folder that cannot be read, are empty."""
    try:
        with os.scandir(folder) as scan:
            found = {one.name: one for one in islice(scan, max(most, 0) + 1)}
    except OSError:
        found = {}
    if not is_root and is_environment(found):
        return Listing({}, {}, rules, 1)
    if ".git" in found:
        rules = ()
    if ".gitignore" in found:
        rules += gitignore.read(folder)
    taken = {name: _is_folder(found[name]) for name in sorted(found) if not is_excluded(name)}
    ignored = {name: taken.pop(name) for name in gitignore.ignored(rules, folder, taken)} if rules else {}
    return Listing(taken, ignored, rules, len(found))


def _is_folder(entry: os.DirEntry[str]) -> bool:
    try:
        return entry.is_dir()
    except OSError:
        return False


def is_package(folder: str) -> bool:
    return os.access(f"{folder}/__init__.py", os.F_OK)


@dataclass(eq=False)
class Tree:
    """What a walk found."""

    entry: Entry
    # How many more names the walk may look at.
    allowance: int
    files: dict[str, File] = field(default_factory=dict)
    # Data outside packages, which goes only if a module names it.
    loose: list[Entry] = field(default_factory=list)
    # Folders of data with more files than may be sent.
    bulky: list[str] = field(default_factory=list)
    withheld: list[str] = field(default_factory=list)
    folders: dict[str, os.stat_result] = field(default_factory=dict)
    is_complete: bool = True

    @property
    def size(self) -> int:
        return sum([file.status.st_size for file in self.files.values()])

    @property
    def has_modules(self) -> bool:
        return any(path.endswith(MODULE_SUFFIXES) for path in self.files)


def walk(entry: Entry, allowance: int, *, is_data: bool = False) -> Tree:
    """Takes a package or data whole, and from any other folder only the modules."""
    tree = Tree(entry, allowance)
    try:
        if not entry.is_folder:
            _add(tree, entry.path, entry.origin)
        elif is_data:
            _walk_data(tree, entry, ())
        else:
            _walk(tree, entry, (), is_whole=False)
    except TooManyError:
        tree.is_complete = False
    return tree


def _add(tree: Tree, path: str, origin: str) -> None:
    try:
        status = os.stat(origin)
    except OSError:
        return
    if stat.S_ISREG(status.st_mode):
        tree.files[path] = File(origin, status)


def _walk(
    tree: Tree, folder: Entry, parents: tuple[object, ...], *, is_whole: bool, in_data: bool = False
) -> None:
    try:
        status = os.stat(folder.origin)
    except OSError:
        return
    identity = (status.st_dev, status.st_ino)
    if identity in parents or _leads_up(folder.origin):
        return
    parents += (identity,)
    listing = list_folder(folder.origin, folder.rules, tree.allowance)
    tree.allowance -= listing.seen
    if tree.allowance < 0:
        raise TooManyError
    tree.folders[folder.origin] = status
    is_whole = is_whole or "__init__.py" in listing.taken or "__init__.py" in listing.ignored
    for name, is_folder in listing.ignored.items():
        if _holds_modules(f"{folder.origin}/{name}") if is_folder else name.endswith(".py"):
            tree.withheld.append(f"{folder.path}/{name}")
    for name, is_folder in listing.taken.items():
        path, origin = f"{folder.path}/{name}", f"{folder.origin}/{name}"
        if not is_folder and (is_whole or name.endswith(MODULE_SUFFIXES)):
            _add(tree, path, origin)
            continue
        child = Entry(path, origin, is_folder, listing.rules)
        if is_whole and (in_data or is_package(origin)):
            _walk(tree, child, parents, is_whole=True, in_data=in_data)
        elif is_whole:
            _walk_data(tree, child, parents)
        elif is_folder and is_package(origin):
            _walk(tree, child, parents, is_whole=True)
        else:
            tree.loose.append(child)
            is_near = len(parents) < _NAMESPACE_DEPTH and name.isidentifier()
            if is_folder and (path.replace("/", ".") in sys.modules or (is_near and not _is_heap(origin))):
                _walk(tree, child, parents, is_whole=False)
            elif is_folder and _holds_modules(origin):
                tree.withheld.append(path)


def _walk_data(tree: Tree, folder: Entry, parents: tuple[object, ...]) -> None:
    allowance = min(tree.allowance, limits.MOST_FILES)
    data = Tree(folder, allowance)
    try:
        _walk(data, folder, parents, is_whole=True, in_data=True)
    except TooManyError:
        if allowance < limits.MOST_FILES:
            tree.allowance = -1
            raise
        tree.bulky.append(f"{folder.path}/")
    else:
        tree.files |= data.files
        tree.folders |= data.folders
        tree.withheld += data.withheld
    tree.allowance -= allowance - data.allowance


def _leads_up(folder: str) -> bool:
    """Whether this is a link to a folder above itself, which would bring in the whole project again."""
    if not os.path.islink(folder):
        return False
    return f"{os.path.realpath(folder.rpartition('/')[0])}/".startswith(
        os.path.realpath(folder).rstrip("/") + "/"
    )


def _is_heap(folder: str) -> bool:
    """Whether a folder has many names, and no module among the first."""
    listing = list_folder(folder, (), _SAMPLE)
    return listing.seen > _SAMPLE and not any(name.endswith(".py") for name in listing.taken)


def _holds_modules(folder: str) -> bool:
    return is_package(folder) or any(name.endswith(".py") for name in list_folder(folder, (), _SAMPLE).taken)
