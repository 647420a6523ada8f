"""The base of every spec model: strict about keys, and with all its faults told at once."""

from collections.abc import Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar, get_args

from pydantic import BaseModel, ConfigDict, ModelWrapValidatorHandler, ValidationError, model_validator
from pydantic_core import ErrorDetails

from daskstack.errors import Problem, SpecError, suggest
from daskstack.spec.document import KeyPath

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
        changes = {}
        for key in nearer.model_fields_set & type(self).model_fields.keys():
            own, other = getattr(self, key), getattr(nearer, key)
            changes[key] = own | other if isinstance(own, dict) else other
        return self.model_copy(update=changes)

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


def _validate_outermost(cls: type[S], data: Any, handler: ModelWrapValidatorHandler[S]) -> S:
    problems: list[Problem] = []
    try:
        section = handler(data)
    except ValidationError as error:
        problems = [_explain(cls, details) for details in error.errors(include_url=False)]
        try:
            # The valid rest may hold conflicts too, and the user should hear of them in the same run.
            section = handler(_without(data, {_smallest_whole(problem.path) for problem in problems}))
        except ValidationError:
            raise SpecError(problems) from None
    faulty = {problem.path for problem in problems}
    for conflict in section.conflicts():
        involved = (conflict.path, *conflict.reads)
        if not any(path[:length] in faulty for path in involved for length in range(len(path) + 1)):
            problems.append(Problem(conflict.path, conflict.message))
    if problems:
        raise SpecError(list(dict.fromkeys(problems))) from None
    return section


def _smallest_whole(path: KeyPath) -> KeyPath:
    """What must go with a faulty value: a list, a variable or a volume is not valid in part."""
    for length, part in enumerate(path):
        if isinstance(part, int):
            return path[:length]
        if part in ("env", "volumes") and path[length - 1] not in ("models", "groups", "pools"):
            return path[: length + 2]
    return path


def _without(data: Any, dropped: set[KeyPath], path: KeyPath = ()) -> Any:
    if not isinstance(data, Mapping):
        return data
    kept = (key for key in data if (*path, key) not in dropped)
    return {key: _without(data[key], dropped, (*path, key)) for key in kept}


def _explain(root: type[Section], details: ErrorDetails) -> Problem:
    path = tuple(part for part in details["loc"] if part != "[key]")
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
    section = root
    parts = iter(path)
    for part in parts:
        if field := section.model_fields.get(str(part)):
            holder = field.annotation
            section = _section_in(holder) or section
            if getattr(holder, "__origin__", None) in (dict, list):
                next(parts, None)  # the entry's own name or index
    return list(section.model_fields)


def _section_in(annotation: Any) -> type[Section] | None:
    if not get_args(annotation):
        return annotation if isinstance(annotation, type) and issubclass(annotation, Section) else None
    return next(filter(None, map(_section_in, get_args(annotation))), None)
