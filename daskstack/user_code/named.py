"""The roots for paths that the user lists in `code=[...]`."""

import os
import sys
from collections.abc import Sequence
from pathlib import Path

from daskstack.errors import CodeError
from daskstack.user_code import gitignore, places
from daskstack.user_code.exclusions import is_environment, is_excluded
from daskstack.user_code.manifest import MODULE_SUFFIXES, import_name
from daskstack.user_code.mentions import Mentions
from daskstack.user_code.roots import RESERVED, Roots, is_hidden
from daskstack.user_code.walk import Entry, is_package, list_folder, walk


def named_roots(paths: Sequence[Path], program: Mentions) -> Roots:
    roots = Roots(is_guess=False)
    for path in paths:
        if not os.path.exists(path):
            raise CodeError(
                f"code={str(path)!r}: there is no such file or folder as {path.absolute()}. Give the "
                "path of a package, a module or a folder of them, from the working directory."
            )
        _add(roots, Path(os.path.abspath(path)), program)
    return roots.settle()


def _add(roots: Roots, path: Path, program: Mentions) -> None:
    top = path
    # A part of a package cannot be imported without the rest.
    while top.parent != top and is_package(str(top.parent)) and str(top.parent) not in sys.path:
        top = top.parent
    is_folder = path.is_dir()
    if is_folder and is_environment(list_folder(str(path), (), 1000, is_root=True).taken):
        raise _never(path, "it is a Python environment")
    if top == path and is_folder and _is_root(path, program):
        # On workers the standard library comes later, unless it comes first here.
        folders = places.import_path()
        earlier = folders[: folders.index(str(path))] if str(path) in folders else folders
        roots.add_root(str(path), earlier=tuple(filter(places.is_standard_library, earlier)), is_first=True)
        return
    module = ".".join([*_namespace(top), import_name(top.name)])
    if any(map(is_excluded, path.relative_to(top.parent).parts)):
        raise _never(path, "dotfiles, caches and keys stay on this machine")
    if module in RESERVED:
        raise _never(path, f"workers must use the image's {module}")
    if is_package(str(top)) or top.name.endswith(MODULE_SUFFIXES):
        is_loaded_here = module in sys.modules and not is_hidden(module, ())
        if module in sys.stdlib_module_names and not is_loaded_here:
            raise _never(path, f"it would hide the standard library's {module}")
        roots.add_module(module, str(top))
    if top != path or not is_package(str(path)):
        name = "/".join([*_namespace(top), *path.relative_to(top.parent).parts])
        roots.named.append(
            Entry(name, str(path), is_folder, gitignore.inherited(str(path)) if is_folder else ())
        )


def _is_root(folder: Path, program: Mentions) -> bool:
    """Whether a folder is an import root, and not a package of either kind, or data."""
    real = os.path.realpath(folder)
    if is_package(real):
        return folder == Path.cwd() and real in places.import_path() and folder.name not in sys.modules
    if real in places.import_path() or folder == Path.cwd():
        return True
    if _is_imported(folder.name, folder) or program.imports(folder.name):
        return False
    return walk(Entry(folder.name, real, True), 2000).has_modules


def _is_imported(module: str, folder: Path) -> bool:
    return os.path.realpath(folder) in map(os.path.realpath, getattr(sys.modules.get(module), "__path__", ()))


def _namespace(path: Path) -> tuple[str, ...]:
    """The namespace packages around a package, as in `src/company/ranker`."""
    folders = places.import_path()
    for root in path.parents:
        if os.path.realpath(root) in folders:
            parts = path.parent.relative_to(root).parts
            # From the project's own folder, `src/ranker` means `ranker` unless the program says otherwise.
            return parts if parts and (root.name == "src" or _is_imported(parts[0], root / parts[0])) else ()
    return ()


def _never(path: Path, reason: str) -> CodeError:
    return CodeError(f"code=: {path} is never sent, since {reason}. Take it off the list.")
