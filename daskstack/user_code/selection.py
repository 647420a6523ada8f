"""Chooses, from the entries of the roots, the files to send within the limit."""

import os
import sys
from collections.abc import Iterable
from dataclasses import dataclass, field

from daskstack.user_code import limits
from daskstack.user_code.manifest import import_name
from daskstack.user_code.mentions import Mentions
from daskstack.user_code.roots import Roots
from daskstack.user_code.walk import Entry, File, Tree, is_package, walk

# How many names walks may look at: in a folder that may be only data, in all the entries that the program may
# not use, and in one that it does use.
_GLANCE = 2_000
_SURVEY = 25_000
_SEARCH = 100_000
# A small package is seen whole even if large ones have used up the survey.
_LEAST = 200
# Running a module or its notebook rewrites these, so sharing its stem is not enough.
_RECORDS = (".ipynb", ".log", ".out", ".err", ".prof", ".bak", "~")


@dataclass(frozen=True)
class Program:
    """What is known of the job, besides its import path."""

    script: str | None = None
    # The script, or a notebook's cells.
    source: bytes = b""
    # Whether the script itself runs in the image.
    is_remote: bool = False
    # Whether the modules that this process has imported are the job's.
    is_here: bool = True
    by_name: bool = False


@dataclass
class Selection:
    roots: Roots
    program: Program
    trees: list[Tree] = field(default_factory=list)
    borrowed: dict[str, int] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    _read: dict[str, bytes | None] = field(default_factory=dict)

    def choose(self, *, may_refuse: bool = True) -> None:
        found = self._survey()
        if _fit(found):
            self.trees = list(found)
            self._follow_imports(self.roots.optional, is_loose=False)
            self.trees += self._named_data(self.trees)
            if _fit(self.trees):
                return
        if not may_refuse:
            self.trees = self._most_modules(found)
        elif self.roots.is_guess:
            self.trees = [tree for tree in found if tree.entry in self.roots.named]
            self._follow_imports(list(dict.fromkeys(self.roots.modules + self.roots.optional)), is_loose=True)
        else:
            self.trees = [tree if tree.is_complete else self._search(tree.entry) for tree in found]
            self._require_modules_fit()
        self.trees += self._named_data(self.trees)
        self._borrow()
        self._fill(found)

    def files(self) -> dict[str, File]:
        """Of two files with one path, the first root's is taken."""
        files: dict[str, File] = {}
        for tree in reversed(self.trees):
            files |= tree.files
        for path in self.borrowed:
            files.pop(path, None)
        return files

    def read(self, file: File) -> bytes | None:
        """Each file is read once, so what was searched is what is sent."""
        if file.origin not in self._read:
            self._read[file.origin] = _read(file)
        return self._read[file.origin]

    def sources(self, trees: Iterable[Tree]) -> dict[str, bytes]:
        files = (file for tree in trees for path, file in tree.files.items() if path.endswith(".py"))
        return {file.origin: self.read(file) or b"" for file in files}

    def _survey(self) -> list[Tree]:
        trees = [self._search(entry) for entry in self.roots.named]
        allowance = _SURVEY
        for entry in self.roots.modules:
            is_likely = not entry.is_folder or self._is_imported(entry) or is_package(entry.origin)
            most = min(max(allowance, _LEAST), limits.MOST_FILES * 2 if is_likely else _GLANCE)
            tree = walk(entry, most)
            allowance -= most - tree.allowance
            if tree.has_modules or (is_likely and (tree.files or not tree.is_complete)):
                trees.append(tree)
            elif not tree.is_complete:
                # A folder with no module at a glance is data, unless something imports from it.
                self.roots.optional.append(entry)
        return trees

    def _search(self, entry: Entry) -> Tree:
        return walk(entry, _SEARCH, is_data=entry in self.roots.named and not is_package(entry.origin))

    def _is_imported(self, entry: Entry) -> bool:
        if entry.origin == self.program.script:
            return True
        return self.program.is_here and _module(entry) in sys.modules

    def _follow_imports(self, entries: list[Entry], *, is_loose: bool) -> None:
        """Adds the entries that the program has imported, or that it or the added ones name."""
        sources = [self.program.source, *self.sources(self.trees).values()] if entries else []
        while entries:
            mentions = Mentions(sources)
            used = [entry for entry in entries if self._is_used(entry, mentions, is_loose=is_loose)]
            if not used:
                return
            entries = [entry for entry in entries if entry not in used]
            trees = [self._search(entry) for entry in used]
            self.trees += trees
            if not is_loose and not _fit(self.trees):
                return
            self._require_modules_fit()
            sources = list(self.sources(trees).values())

    def _is_used(self, entry: Entry, mentions: Mentions, *, is_loose: bool) -> bool:
        if self._is_imported(entry):
            return True
        if is_loose and not mentions.may_import(_module(entry)):
            return False
        # A string that names a plain folder is likely to mean its data.
        is_regular = not entry.is_folder or is_package(entry.origin)
        return (is_loose and is_regular) or mentions.imports(_module(entry))

    def _named_data(self, trees: list[Tree]) -> list[Tree]:
        """The data outside packages that the modules in `trees` name, or that shares a module's stem."""
        taken = {tree.entry.path for tree in self.trees if not tree.entry.is_folder}
        loose = [*self.roots.loose, *(entry for tree in trees for entry in tree.loose)]
        if not loose or not _fit_modules(trees):
            return []
        sources = self.sources(trees)
        modules = {
            path[:-3]: sources[file.origin]
            for tree in trees
            for path, file in tree.files.items()
            if path.endswith(".py") and not self._is_client_only(path, file.origin, sources)
        }
        mentions = Mentions(modules.values())
        found = []
        for entry in loose:
            folder, slash, name = entry.path.rpartition("/")
            is_twin = folder + slash + name.partition(".")[0] in modules and not name.endswith(_RECORDS)
            if entry.path not in taken and (is_twin or mentions.names_file(name)):
                taken.add(entry.path)
                found.append(walk(entry, _SEARCH, is_data=True))
        return found

    def _is_client_only(self, path: str, origin: str, sources: dict[str, bytes]) -> bool:
        """Whether this is a job's script that no worker runs. What it names may be its own results."""
        if origin == self.program.script:
            if self.program.is_remote:
                return False
        elif path.count("/") > 1 or b"daskstack.connect(" not in sources[origin]:
            return False
        module = path[:-3].replace("/", ".")
        is_imported = self.program.is_here and module in sys.modules
        return not (self.program.by_name or is_imported or Mentions(sources.values()).imports(module))

    def _require_modules_fit(self) -> None:
        if not _fit_modules(self.trees):
            sizes = {path: file.status.st_size for path, file in self.files().items()}
            sizes |= {f"{tree.entry.path}/": 0 for tree in self.trees if not tree.is_complete}
            raise limits.too_large(sizes, "Its Python files alone are over it, or too many to count.")

    def _most_modules(self, found: list[Tree]) -> list[Tree]:
        trees: list[Tree] = []
        size = count = 0
        for tree in sorted(found, key=_weight):
            if not tree.is_complete and is_package(tree.entry.origin):
                tree = self._search(tree.entry)
            sizes = _module_sizes([tree])
            if tree.is_complete and limits.fits(size + sum(sizes), count + len(sizes)):
                trees.append(tree)
                size, count = size + sum(sizes), count + len(sizes)
        return trees

    def _borrow(self) -> None:
        sizes = {path: file.status.st_size for path, file in self.files().items()}
        size, count = sum(sizes.values()), len(sizes)
        self.borrowed = {folder: 0 for tree in self.trees for folder in tree.bulky}
        for path in sorted(sizes, key=lambda path: (-sizes[path], path)):
            if limits.fits(size, count):
                break
            if not path.endswith(".py"):
                self.borrowed[path] = sizes[path]
                size, count = size - sizes[path], count - 1

    def _fill(self, found: list[Tree]) -> None:
        """Adds what the program does not seem to use, smallest first, and then the data that this names."""
        files = self.files()
        size, count = sum(file.status.st_size for file in files.values()), len(files)
        dropped = []
        for is_data in (False, True):
            used = {tree.entry.origin for tree in self.trees if not is_data or not tree.has_modules}
            offered = self._named_data(self.trees) if is_data else found
            for tree in sorted((tree for tree in offered if tree.entry.origin not in used), key=_weight):
                if _fit([tree]) and limits.fits(size + tree.size, count + len(tree.files)):
                    self.trees.append(tree)
                    size, count = size + tree.size, count + len(tree.files)
                elif not tree.files.keys() & self.borrowed.keys():
                    dropped.append(tree)
        self.left_out = [tree.entry.path for tree in sorted(dropped, key=_weight, reverse=True)]


def _module(entry: Entry) -> str:
    return import_name(entry.path.partition("/")[0])


def _weight(tree: Tree) -> tuple[bool, int, str]:
    return not tree.is_complete or bool(tree.bulky), tree.size, tree.entry.path


def _fit(trees: list[Tree]) -> bool:
    is_whole = all(tree.is_complete and not tree.bulky for tree in trees)
    return is_whole and limits.fits(sum(tree.size for tree in trees), sum(len(tree.files) for tree in trees))


def _module_sizes(trees: list[Tree]) -> list[int]:
    files = {path: file for tree in trees for path, file in tree.files.items()}
    return [file.status.st_size for path, file in files.items() if path.endswith(".py")]


def _fit_modules(trees: list[Tree]) -> bool:
    sizes = _module_sizes(trees)
    return all(tree.is_complete for tree in trees) and limits.fits(sum(sizes), len(sizes))


def _read(file: File) -> bytes | None:
    try:
        descriptor = os.open(file.origin, os.O_RDONLY | os.O_NONBLOCK)
        try:
            data = os.read(descriptor, file.status.st_size + 1)
            # The file has changed since it was measured, or its file system returns short reads.
            while len(data) != file.status.st_size and len(data) <= limits.MOST_BYTES:
                if not (more := os.read(descriptor, 2**20)):
                    break
                data += more
            return data
        finally:
            os.close(descriptor)
    except OSError:
        return None
