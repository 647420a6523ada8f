"""Merges import roots into one list of top-level entries, in which each name means what it does here."""

import os
import sys
from dataclasses import dataclass, field
from pathlib import Path

from daskstack.user_code import gitignore, places
from daskstack.user_code.manifest import MODULE_SUFFIXES, import_name
from daskstack.user_code.walk import Entry, is_package, list_folder

# A client's copies of these must not replace the image's. The last two would run in every process.
RESERVED = frozenset({"daskstack", "dask", "distributed", "sitecustomize", "usercustomize"})
_BESIDE_PACKAGES = frozenset({"benchmarks", "docs", "examples", "scripts", "test", "tests"})
_MOST_NAMES = 100_000


@dataclass
class Roots:
    # Modules, packages and folders that may hold some.
    modules: list[Entry] = field(default_factory=list)
    # The same, but sent only if something imports them.
    optional: list[Entry] = field(default_factory=list)
    # Sent only if a module names them.
    loose: list[Entry] = field(default_factory=list)
    # Named by the user, and sent whole.
    named: list[Entry] = field(default_factory=list)
    folders: dict[str, os.stat_result] = field(default_factory=dict)
    # Whether what is over the limit may be left out.
    is_guess: bool = True
    _claimed: set[str] = field(default_factory=set)

    def add_root(
        self, folder: str, *, earlier: tuple[str, ...] = (), is_first: bool = False, install: str = ""
    ) -> None:
        """`earlier` has the installed folders that precede this one, and `install` its .pth file's name."""
        try:
            self.folders[folder] = os.stat(folder)
        except OSError:
            return
        listing = list_folder(folder, gitignore.inherited(folder), _MOST_NAMES, is_root=True)
        is_project = "pyproject.toml" in listing.taken or "setup.py" in listing.taken
        is_ours = not is_first and is_package(f"{folder}/daskstack")
        installed = _installed_names(folder)
        # A package comes before a module of its name, as it does for Python.
        for name, is_folder in sorted(listing.taken.items(), key=lambda item: not item[1]):
            entry = Entry(name, f"{folder}/{name}", is_folder, listing.rules)
            module = import_name(name)
            if name in installed or module in RESERVED:
                continue
            is_regular = is_package(entry.origin) if is_folder else name.endswith(MODULE_SUFFIXES)
            if not is_regular:
                self.loose.append(entry)
            if not (is_regular or (is_folder and name.isidentifier())):
                continue
            if module in self._claimed or is_hidden(module, earlier):
                continue
            if is_regular:
                self._claimed.add(module)
            is_own_package = is_folder and is_regular and name not in _BESIDE_PACKAGES
            is_doubtful = bool(install) and is_project and not is_own_package and module not in install
            (self.optional if is_ours or is_doubtful else self.modules).append(entry)

    def add_module(self, module: str, origin: str) -> None:
        """Adds a module or package, by its dotted name, without what is beside it."""
        if module in self._claimed or module.partition(".")[0] in RESERVED:
            return
        path, is_folder = module.replace(".", "/"), os.path.isdir(origin)
        if not is_folder or is_package(origin):
            self._claimed.add(module)
        if is_folder:
            self.modules = [entry for entry in self.modules if entry[:2] != (path, origin)]
            self.modules.append(Entry(path, origin, True, gitignore.inherited(origin)))
        else:
            self.modules.append(Entry(f"{path}.{origin.rpartition('/')[2].partition('.')[2]}", origin, False))

    def settle(self) -> "Roots":
        """Drops folders that a package or module of the same name hides, and repeats of other roots."""

        def is_live(entry: Entry) -> bool:
            return not entry.is_folder or entry.path not in self._claimed or is_package(entry.origin)

        def is_repeat(entry: Entry) -> bool:
            return entry.is_folder and any(f"{one}/".startswith(f"{entry.origin}/") for one in inner)

        # A root inside another, such as `src`, would be sent twice.
        inner = {*self.folders, *(entry.origin.rpartition("/")[0] for entry in self.modules)}
        self.modules = [entry for entry in self.modules if is_live(entry)]
        repeats = [entry for entry in self.modules if is_repeat(entry) and not is_package(entry.origin)]
        self.optional = [*filter(is_live, self.optional), *repeats]
        self.modules = [entry for entry in self.modules if entry not in repeats]
        taken = {entry.path for entry in self.modules if entry.path in self._claimed}
        self.loose = [entry for entry in self.loose if not is_repeat(entry) and entry.path not in taken]
        return self


def default_roots(script: str | None) -> Roots:
    """The user's part of this process's import path. For another `script`, its folder replaces this one's."""
    folders = places.import_path()
    own = _own_folder()
    python_path = {os.path.realpath(one) for one in os.environ.get("PYTHONPATH", "").split(os.pathsep) if one}
    first = script.rpartition("/")[0] or "/" if script else own
    if script:
        folders = [first, *(one for one in folders if one != first and (one != own or one in python_path))]
    installs = places.path_files(folders)
    roots = Roots()
    earlier: tuple[str, ...] = ()
    for folder in folders:
        is_first = folder == first
        install = "" if is_first or folder in python_path else installs.get(folder, "")
        if places.is_installed(folder) or (not is_first and _distributions(folder)):
            earlier += (folder,)
        elif not (install and any(is_package(f"{folder}/{name}") for name in RESERVED)):
            roots.add_root(folder, earlier=earlier, is_first=is_first, install=install)
    for module, origin in places.hooked_modules().items():
        if not places.is_installed(origin) and not is_hidden(module, earlier):
            roots.add_module(module, origin)
    return roots.settle()


def project_roots(script: str, project: Path) -> Roots:
    """The script's folder, and what it imports from the project, its `src` and this process's import path."""
    standard = tuple(filter(places.is_standard_library, places.import_path()))
    first, roots = script.rpartition("/")[0] or "/", Roots()
    roots.add_root(first, is_first=True)
    beside, loose = list(roots.modules), list(roots.loose)
    for folder in map(os.path.realpath, (project, project / "src")):
        if folder != first:
            roots.add_root(folder, earlier=standard)
    taken = {import_name(entry.path) for entry in (*roots.modules, *roots.optional)}
    here = default_roots(script)
    others = [entry for entry in (*here.modules, *here.optional) if import_name(entry.path) not in taken]
    roots.optional += [*roots.modules[len(beside) :], *others]
    roots.modules, roots.loose = beside, loose
    return roots.settle()


def main_file() -> str | None:
    """The real path of this process's script. A notebook has none."""
    file = getattr(sys.modules.get("__main__"), "__file__", None)
    return os.path.realpath(file) if isinstance(file, str) and os.path.isfile(file) else None


def _own_folder() -> str:
    file = main_file()
    if file and getattr(sys.modules["__main__"], "__spec__", None) is None:
        return file.rpartition("/")[0]
    try:
        return str(Path.cwd())
    except OSError:
        return ""


def is_hidden(module: str, earlier: tuple[str, ...]) -> bool:
    """Whether the name means another module here. On workers the sent one would come first, and hide that."""
    if module in sys.stdlib_module_names and (loaded := sys.modules.get(module)):
        file = getattr(loaded, "__file__", None)
        return not file or places.is_standard_library(os.path.realpath(file))
    if module in sys.builtin_module_names:
        return True
    if module in sys.stdlib_module_names and any(map(places.is_standard_library, earlier)):
        return True
    return any(is_package(f"{one}/{module}") or os.access(f"{one}/{module}.py", os.F_OK) for one in earlier)


def _distributions(folder: str) -> list[str]:
    try:
        return [name for name in os.listdir(folder) if name.endswith(".dist-info")]
    except OSError:
        return []


def _installed_names(folder: str) -> set[str]:
    """What `pip install --target` has put beside the user's own modules."""
    names: set[str] = set()
    for distribution in _distributions(folder):
        try:
            record = Path(folder, distribution, "RECORD").read_text(errors="replace")
        except OSError:
            continue
        names.update(line.partition(",")[0].partition("/")[0] for line in record.splitlines())
    return names
