"""Which modules and files some source code names. It is searched as text, since parsing would be too slow."""

import functools
import re
from collections.abc import Iterable

_EDGES = bytes.maketrans(b"'/", b'""')
_IMPORT = (
    rb"(?m)(?:^|[;:])[ \t]*(?:from[ \t]+([\w.\x80-\xff]+)[ \t]+)?"
    rb"import[ \t]*(\([^)]*\)|[ \t](?:\\\r?\n|[^\n#;])*)"
)
_BY_NAME = rb"""(?:import_module|__import__)\(\s*["']([\w.]+)|["']([\w.]+):[A-Za-z_]"""


class Mentions:
    def __init__(self, sources: Iterable[bytes]) -> None:
        self._sources = list(sources)

    def names_file(self, name: str) -> bool:
        """Whether a string is this name, or a path with it as one part."""
        return name.encode() in self._pieces

    def imports(self, module: str) -> bool:
        """Whether an import statement, `import_module` or a string "module:function" has this dotted name."""
        package, _, name = module.encode().rpartition(b".")
        for source in [source for source in self._sources if name in source]:
            for parts in _imported(source, name):
                # An import may be relative, so inside a package the last name is enough.
                if name in parts if package else name == parts[0]:
                    return True
        return False

    def may_import(self, module: str) -> bool:
        """Like `imports`, but any string that starts with the name counts, and many names cost no more."""
        return module.encode() in self._heads

    @functools.cached_property
    def _pieces(self) -> set[bytes]:
        pieces: set[bytes] = set()
        for source in self._sources:
            pieces.update(source.translate(_EDGES).split(b'"')[1:-1])
        return pieces

    @functools.cached_property
    def _heads(self) -> set[bytes]:
        heads = {piece.partition(b".")[0].partition(b":")[0] for piece in self._pieces}
        for source in self._sources:
            for package, names in re.findall(_IMPORT, source):
                modules = [package] if package else names.replace(b",", b" ").split()
                heads.update(module.partition(b".")[0] for module in modules)
        return heads


def _imported(source: bytes, name: bytes) -> Iterable[list[bytes]]:
    """The parts of the dotted names that are imported on lines with `name`."""
    at = source.find(name)
    while at >= 0:
        start, end = source.rfind(b"\n", 0, at) + 1, source.find(b"\n", at)
        end = len(source) if end < 0 else end
        line = source[start:end]
        if b"import" in line or name + b":" in line:
            for package, names in re.findall(_IMPORT, line):
                for one in re.split(rb"[\s,()]+", names):
                    yield (package + b"." + one if package else one).split(b".")
            for called, quoted in re.findall(_BY_NAME, line):
                yield (called or quoted).split(b".")
        elif (opening := source.rfind(b"import (", max(at - 2000, 0), at)) >= 0 and b")" not in source[
            opening:at
        ]:
            yield [b"", *re.split(rb"\W+", line)]
        at = source.find(name, end)
