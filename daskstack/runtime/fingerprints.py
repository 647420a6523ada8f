"""Digests that are equal for two copies of a function or a value, and differ after any edit.

Pickles will not do: they hold line numbers and classes' random ids, and only the name of an imported helper.
"""

import copyreg
import dis
import functools
import hashlib
import marshal
import pickle
import sys
from collections.abc import Iterator
from importlib.util import resolve_name
from types import CellType, CodeType, FunctionType, MappingProxyType, ModuleType
from typing import Any, NamedTuple

_PLAIN = frozenset({type(None), bool, int, float, complex, str, bytes})
# The last version of `marshal` whose bytes do not depend on which objects are shared.
_MARSHAL_VERSION = 2
_CODE_PARTS = (
    *("co_code", "co_consts", "co_names", "co_varnames", "co_freevars", "co_cellvars", "co_flags"),
    *("co_argcount", "co_posonlyargcount", "co_kwonlyargcount", "co_exceptiontable"),
)
_CLASS_BOOKKEEPING = frozenset(
    {"__dict__", "__weakref__", "__module__", "__doc__", "__slotnames__", "__firstlineno__", "_abc_impl"}
)


class Fingerprint(NamedTuple):
    digest: bytes
    # The user's own modules that were looked into.
    modules: frozenset[str]
    # Objects that count by their address, which is theirs only while they are kept.
    opaque: list[object]


def fingerprint(value: object) -> Fingerprint:
    """A function counts with its code and all that it names, down to the names of installed libraries."""
    reader = _Reader()
    return Fingerprint(reader.digest(value), frozenset(reader.modules), reader.opaque)


class _Reader:
    def __init__(self) -> None:
        self.modules: set[str] = set()
        self.opaque: list[object] = []
        # Each object is kept with its digest, so that no other gets its address.
        self._seen: dict[int, tuple[object, bytes]] = {}

    def digest(self, value: Any) -> bytes:
        if _is_flat(value):
            return hashlib.sha256(marshal.dumps(value, _MARSHAL_VERSION)).digest()
        if type(value) is pickle.PickleBuffer:
            return hashlib.sha256(value.raw()).digest()
        if id(value) not in self._seen:
            self._seen[id(value)] = value, b"a cycle"
            try:
                parts = [type(value).__name__.encode(), *map(self.digest, self._parts(value))]
            except Exception:
                # Locks, connections and the like cannot be copied, so each is only ever equal to itself.
                self.opaque.append(value)
                parts = [b"at %d" % id(value)]
            self._seen[id(value)] = value, hashlib.sha256(b"".join(parts)).digest()
        return self._seen[id(value)][1]

    def _parts(self, value: Any) -> Any:
        kind = type(value)
        if kind in (tuple, list):
            return value
        if kind in (dict, MappingProxyType):
            return list(value), list(value.values())
        if kind in (set, frozenset):
            return sorted(map(self.digest, value))
        if kind is CodeType:
            return [getattr(value, part, None) for part in _CODE_PARTS]
        if kind is FunctionType:
            return self._function_parts(value)
        if kind in (staticmethod, classmethod):
            return [value.__func__]
        if kind is property:
            return value.fget, value.fset, value.fdel
        if kind is functools.cached_property:
            return [value.func]
        if issubclass(kind, ModuleType):
            return [value.__name__]
        return _class_parts(value) if issubclass(kind, type) else _pickled_parts(value)

    def _function_parts(self, function: FunctionType) -> Iterator[object]:
        scope = function.__globals__
        home = sys.modules.get(scope.get("__name__", ""))
        is_installed = home is not None and vars(home) is scope and _is_library(home)
        # A library's wrapper around a user's function has that function's module and name.
        if is_installed and function.__module__ == scope["__name__"] and is_named(function):
            yield function.__module__, function.__qualname__
            return
        yield function.__code__, function.__defaults__, function.__kwdefaults__
        uses = _uses(function.__code__)
        values = list(map(_content, function.__closure__ or ()))
        # A library's decorator matters for the function that it holds, and not for the library's state.
        if not is_installed:
            values += [scope.get(name, ...) for name in uses.variables]
            imported = (_imported(name, scope.get("__package__")) for name in uses.imports)
            values += [module for module in imported if module and not _is_library(module)]
        entered: set[int] = set()
        for value in values:
            yield from self._with_members(value, uses.names, entered)

    def _with_members(self, value: object, names: tuple[str, ...], entered: set[int]) -> Iterator[object]:
        """Of one of the user's modules, only what the function names counts."""
        yield value
        if isinstance(value, ModuleType) and id(value) not in entered and not _is_library(value):
            entered.add(id(value))
            self.modules.add(value.__name__)
            for name in names:
                if name in vars(value):
                    yield from self._with_members(vars(value)[name], names, entered)


def is_named(value: Any) -> bool:
    """Whether its module and qualified name lead to this function or class."""
    found: Any = sys.modules.get(value.__module__)
    for name in value.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is value


def _is_flat(value: Any) -> bool:
    return type(value) in _PLAIN or (type(value) in (tuple, list) and _PLAIN.issuperset(map(type, value)))


def _is_library(module: ModuleType) -> bool:
    package, file = module.__name__.partition(".")[0], vars(module).get("__file__") or ""
    if package == "__main__":
        return False
    is_installed = "site-packages" in file or "dist-packages" in file
    return is_installed or package == "daskstack" or package in sys.stdlib_module_names


def _class_parts(kind: type) -> list[object]:
    home = sys.modules.get(kind.__module__)
    if home and _is_library(home) and (is_named(kind) or home.__name__ == "builtins"):
        return [kind.__module__, kind.__qualname__]
    members = {name: one for name, one in sorted(vars(kind).items()) if name not in _CLASS_BOOKKEEPING}
    return [kind.__name__, kind.__bases__, members]


def _pickled_parts(value: Any) -> list[object]:
    reduce = copyreg.dispatch_table.get(type(value))
    recipe: Any = reduce(value) if reduce else value.__reduce_ex__(5)
    if isinstance(recipe, str):
        # Pickled by name, as is a function under `functools.cache`.
        return [getattr(value, "__module__", None), recipe, getattr(value, "__wrapped__", None)]
    return [*recipe[:3], *(list(items or ()) for items in recipe[3:5])]


def _content(cell: CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return ...


def _imported(name: str, package: str | None) -> ModuleType | None:
    try:
        return sys.modules.get(resolve_name(name, package))
    except ImportError:
        return None


class _Uses(NamedTuple):
    variables: tuple[str, ...]
    imports: tuple[str, ...]
    # Those of attributes too.
    names: tuple[str, ...]


@functools.lru_cache(maxsize=1024)
def _uses(code: CodeType) -> _Uses:
    variables, imports, names = set(), set(), set(code.co_names)
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for index, step in enumerate(steps):
        if step.opname in ("LOAD_GLOBAL", "LOAD_NAME"):
            variables.add(step.argval)
        elif step.opname == "IMPORT_NAME":
            # The step before the last one loads the import's number of leading dots.
            dots = steps[index - 2].argval
            imports.add("." * dots + step.argval if isinstance(dots, int) else step.argval)
    for inner in (_uses(one) for one in code.co_consts if isinstance(one, CodeType)):
        variables.update(inner.variables)
        imports.update(inner.imports)
        names.update(inner.names)
    return _Uses(tuple(sorted(variables)), tuple(sorted(imports)), tuple(sorted(names)))
