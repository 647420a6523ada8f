"""The base of every spec model: strict about keys, and with all its faults told at once."""

import difflib
from collections.abc import Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from itertools import islice
from typing import Any, TypeVar, get_args, get_origin

from pydantic import (
    BaseModel,
    ConfigDict,
    ModelWrapValidatorHandler,
    SerializerFunctionWrapHandler,
    ValidationError,
    model_serializer,
    model_validator,
)
from pydantic_core import ErrorDetails

from daskstack.errors import Problem, SpecError, suggest
from daskstack.spec.yaml_reader import MAX_PROBLEMS, KeyPath

S = TypeVar("S", bound="Section")

_nested: ContextVar[bool] = ContextVar("nested", default=False)
_EXPECTED = {
    "bool": "true or false",
    "dict": "a map of keys and values",
    "float": "a number",
    "int": "a whole number",
    "list": "a list",
    "model": "a map of keys and values",
    "string": "text",
}
# Leaving a faulty value out can fault the section that holds it, which is then left out in turn.
_MOST_RETRIES = 4


@dataclass(frozen=True)
class Conflict:
    """Values that are each valid, but not together. `reads` names the other keys involved."""

    path: KeyPath
    message: str
    reads: tuple[KeyPath, ...] = ()


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, arbitrary_types_allowed=True, defer_build=True)

    def conflicts(self) -> Iterator[Conflict]:
        """Faults that only show across keys. They are looked for in the outermost section."""
        return iter(())

    def overridden_by(self: S, nearer: "Section") -> S:
        """This section with what `nearer` sets explicitly: maps merge, anything else is replaced."""
        keys = nearer.model_fields_set & type(self).model_fields.keys()
        changes = {key: self._merged(key, getattr(self, key), getattr(nearer, key)) for key in keys}
        return self.model_copy(update=changes)

    def _merged(self, key: str, own: Any, nearer: Any) -> Any:
        return own | nearer if isinstance(own, dict) else nearer

    @model_serializer(mode="wrap")
    def _dump_as_written(self, handler: SerializerFunctionWrapHandler) -> dict[str, Any]:
        """A default that is written out would override a farther level when it is read back."""
        return {key: value for key, value in handler(self).items() if key in self.model_fields_set}

    @model_validator(mode="wrap")
    @classmethod
    def _validate(cls: type[S], data: Any, handler: ModelWrapValidatorHandler[S]) -> S:
        if data is None or isinstance(data, Mapping):
            # A key with nothing after it says nothing.
            items = (data or {}).items()
            data = {key: value for key, value in items if value is not None or key not in cls.model_fields}
        if _nested.get():
            return handler(data)
        token = _nested.set(True)
        try:
            return _validate_outermost(cls, data, handler)
        finally:
            _nested.reset(token)


def faults_of_values(cls: type[Section], data: Any) -> list[Problem]:
    """What is wrong with `data` whatever else is merged into it."""
    token = _nested.set(True)
    try:
        cls.model_validate(data)
    except ValidationError as error:
        return [_explain(cls, details) for details in _errors(error) if details["type"] != "missing"]
    finally:
        _nested.reset(token)
    return []


def _validate_outermost(cls: type[S], data: Any, handler: ModelWrapValidatorHandler[S]) -> S:
    problems: list[Problem] = []
    faulty: set[KeyPath] = set()
    section: S | None
    try:
        section = handler(data)
    except ValidationError as error:
        errors = _errors(error)
        meant = {_meant(cls, details) for details in errors if details["type"] == "extra_forbidden"}
        # A misspelt key is one fault, and not also a missing one.
        told = (details for details in errors if details["type"] != "missing" or _path(details) not in meant)
        problems = [_explain(cls, details) for details in told]
        # The valid rest may hold conflicts too, and the user should hear of them in the same run.
        section, faulty = _valid_rest(data, errors, handler)
        faulty |= {path for path in meant if path and not _holds(data, path)}
    for conflict in islice(section.conflicts() if section else (), MAX_PROBLEMS):
        involved = (conflict.path, *conflict.reads)
        if not any(path[:length] in faulty for path in involved for length in range(len(path) + 1)):
            problems.append(Problem(conflict.path, conflict.message))
    if len(problems) >= MAX_PROBLEMS:
        problems.append(Problem((), f"there may be more faults than these {len(problems):,}."))
    if problems or section is None:
        raise SpecError(list(dict.fromkeys(problems))) from None
    return section


def _errors(error: ValidationError) -> list[ErrorDetails]:
    return error.errors(include_url=False)[:MAX_PROBLEMS]


def _path(details: ErrorDetails) -> KeyPath:
    # Pydantic marks a fault in a map's key by a last part of its own.
    is_marked = details["loc"][-1:] == ("[key]",) and details["input"] in details["loc"][-2:-1]
    return details["loc"][:-1] if is_marked and details["type"] != "extra_forbidden" else details["loc"]


def _valid_rest(
    data: Any, errors: list[ErrorDetails], handler: ModelWrapValidatorHandler[S]
) -> tuple[S | None, set[KeyPath]]:
    """The section without its faulty values, and the paths that were left out."""
    dropped: set[KeyPath] = set()
    for _ in range(_MOST_RETRIES if len(errors) < MAX_PROBLEMS else 0):
        dropped |= {_smallest_whole(details) for details in errors}
        try:
            return handler(_without(data, dropped)), dropped
        except ValidationError as error:
            errors = _errors(error)
    return None, dropped


def _smallest_whole(details: ErrorDetails) -> KeyPath:
    """What must go with a faulty value: neither a list nor a section that lacks a key is valid in part."""
    path = _path(details)[:-1] if details["type"] == "missing" else _path(details)
    return next((path[:length] for length, part in enumerate(path) if isinstance(part, int)), path)


def _meant(root: type[Section], unknown: ErrorDetails) -> KeyPath:
    *parents, key = _path(unknown)
    nearest = difflib.get_close_matches(str(key).lower()[:200], _keys_at(root, tuple(parents)), n=1)
    return (*parents, nearest[0]) if nearest else ()


def _holds(data: Any, path: KeyPath) -> bool:
    with suppress(LookupError, TypeError):
        for part in path:
            data = data[part]
        return True
    return False


def _without(data: Any, dropped: set[KeyPath], path: KeyPath = ()) -> Any:
    if not isinstance(data, Mapping):
        return data
    kept = (key for key in data if (*path, key) not in dropped)
    return {key: _without(data[key], dropped, (*path, key)) for key in kept}


def _explain(root: type[Section], details: ErrorDetails) -> Problem:
    path = _path(details)
    kind, value = details["type"], details["input"]
    context = details.get("ctx", {})
    if kind == "extra_forbidden":
        message = f"unknown key. {suggest(path[-1], _keys_at(root, path[:-1]))}"
    elif kind == "missing":
        message = "this key is required."
    elif kind == "value_error":
        message = str(context["error"])
    elif kind == "literal_error":
        choices = context["expected"].split("'")[1::2]
        message = f"{_describe(value)} is not a choice. {suggest(value, choices)}"
    elif expected := _EXPECTED.get(kind.partition("_")[0]):
        message = f"expected {expected}, not {_describe(value)}."
    else:
        message = details["msg"].replace("Input should", f"{_describe(value)} should") + "."
    return Problem(path, message)


def _describe(value: object) -> str:
    if isinstance(value, Mapping):
        return "a map"
    if isinstance(value, list):
        return "a list"
    return "nothing" if value is None else f"{value!r:.60}"


def _keys_at(root: type[Section], path: KeyPath) -> list[str]:
    holder: Any = root
    for part in path:
        if _is_section(holder):
            holder = _holder_in(field.annotation) if (field := holder.model_fields.get(part)) else None
        elif holder:
            holder = _holder_in(get_args(holder)[-1])
    return list(holder.model_fields) if _is_section(holder) else []


def _holder_in(annotation: Any) -> Any:
    """The section, map or list that an annotation allows."""
    if get_origin(annotation) in (dict, list) or _is_section(annotation):
        return annotation
    return next(filter(None, map(_holder_in, get_args(annotation))), None)


def _is_section(annotation: Any) -> bool:
    return not get_args(annotation) and isinstance(annotation, type) and issubclass(annotation, Section)


def within(path: tuple[str | int, ...], conflicts: Iterator[Conflict]) -> Iterator[Conflict]:
    """A section's conflicts, as seen from the section that holds it at `path`."""
    for one in conflicts:
        yield Conflict((*path, *one.path), one.message, tuple((*path, *read) for read in one.reads))
