"""Dataclasses to plain data and back, with the types checked. Model images have no pydantic.

Every message names its kind in `op` and its sender's protocol in `version`. A reader ignores the fields that
it does not know, so a new field needs only a default. A new kind, or a new value of an enum, needs a new
version, and must not be sent to an older peer.
"""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import MISSING, dataclass, field, fields, is_dataclass
from enum import Enum
from numbers import Real
from types import NoneType, UnionType
from typing import Any, ClassVar, Literal, TypeVar, Union, get_args, get_origin, get_type_hints

VERSION = 5
# The first version that knows of generations and users' code.
WITH_GENERATIONS = 3
WITH_RESERVATIONS = 4
# The first with jobs, usage and Refs.
WITH_JOBS = 5

# Version 1 sent these without `op` and `version`. The first of these keys that a message has gives its kind.
_VERSION_1_KINDS = {
    "units": "supply",
    "workers": "demand",
    "models": "status-report",
    "ready": "wake-progress",
    "news": "news",
    "function": "call",
    "result": "call-result",
    "message": "call-failure",
    "error": "refusal",
    "call": "cancel",
}

_PLAIN = frozenset({str, int, float, bool, NoneType})

T = TypeVar("T")
M = TypeVar("M", bound="Message")


class MalformedError(ValueError):
    """A peer sent something that is not the message expected."""


class UnknownKindError(MalformedError):
    """The message may be sound, but is of a kind that has no place here."""


@dataclass(frozen=True)
class Message:
    OP: ClassVar[str]
    version: int = field(default=VERSION, kw_only=True)


def encode(message: Message) -> dict[str, Any]:
    return {"op": message.OP, **to_data(message)}


def decode(data: Mapping[str, Any], *expected: type[M]) -> M:
    op = data.get("op") or next((kind for key, kind in _VERSION_1_KINDS.items() if key in data), None)
    for kind in expected:
        if op == kind.OP:
            return from_data(kind, {"version": 1, **data})
    if not isinstance(op, str):
        raise MalformedError("the message has no `op`")
    raise UnknownKindError(f"{op!r:.60} is not one of {', '.join(kind.OP for kind in expected)}")


def to_data(value: Any) -> Any:
    """What JSON and msgpack can carry. A dataclass with `to_json` travels as that text."""
    if type(value) in _PLAIN:
        return value
    if is_dataclass(value):
        return value.to_json() if hasattr(value, "to_json") else fields_to_data(value)
    if isinstance(value, dict):
        return {key: to_data(item) for key, item in value.items()}
    if isinstance(value, list):
        return [to_data(item) for item in value]
    if isinstance(value, frozenset):
        return sorted(value)
    return value.value if isinstance(value, Enum) else value


def fields_to_data(value: Any) -> dict[str, Any]:
    return {name: to_data(getattr(value, name)) for name in _field_names(type(value))}  # type: ignore[arg-type]


@functools.cache
def _field_names(kind: Any) -> tuple[str, ...]:
    return tuple(one.name for one in fields(kind))


def from_data(kind: type[T], data: object) -> T:
    """Raises MalformedError, which names the field, unless `data` has the type `kind`."""
    value: T = _reader(kind)(data)  # type: ignore[arg-type]
    return value


@functools.cache
def _reader(hint: Any) -> Callable[[Any], Any]:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return lambda data: data
    if hint in (int, float):
        return functools.partial(_read_number, hint)
    if hint in (str, bool, NoneType):
        return functools.partial(_expect, hint)
    if origin is Literal:
        return functools.partial(_read_choice, {choice: choice for choice in arguments})
    if origin in (Union, UnionType):
        (read,) = (_reader(one) for one in arguments if one is not NoneType)
        return lambda data: None if data is None else read(data)
    if origin is dict:
        read_key, read = map(_reader, arguments)
        return lambda data: {read_key(key): read(item) for key, item in _expect(Mapping, data).items()}
    if origin is tuple and ... not in arguments:
        return functools.partial(_read_row, list(map(_reader, arguments)))
    if origin in (list, tuple, frozenset):
        read = _reader(arguments[0])
        return lambda data: origin(map(read, _expect(list | tuple, data)))
    if issubclass(hint, Enum):
        return functools.partial(_read_choice, {member.value: member for member in hint})
    return _dataclass_reader(hint)


def _dataclass_reader(kind: Any) -> Callable[[Any], Any]:
    hints = get_type_hints(kind)
    readers = {one.name: _reader(hints[one.name]) for one in fields(kind)}
    required = [one.name for one in fields(kind) if one.default is one.default_factory is MISSING]

    def read(data: Any) -> Any:
        if isinstance(data, str) and hasattr(kind, "from_json"):
            return kind.from_json(data)
        values = {}
        for name in readers.keys() & (data if type(data) is dict else _expect(Mapping, data)).keys():
            try:
                values[name] = readers[name](data[name])
            except MalformedError as error:
                raise MalformedError(f"{name}: {error}") from None
        if missing := [name for name in required if name not in values]:
            raise MalformedError(f"{missing[0]} is missing")
        return kind(**values)

    return read


def _expect(kind: Any, data: Any) -> Any:
    if not isinstance(data, kind):
        raise MalformedError(f"expected {getattr(kind, '__name__', kind)}, not {type(data).__name__}")
    return data


def _read_number(kind: type, data: Any) -> Any:
    # The usual case first, since a check against `Real` is slow.
    if type(data) is kind and data == data:
        return data
    # NaN is the one number that differs from itself. `isnan` would overflow on a huge integer.
    if _expect(Real, data) != data or (kind is int and (abs(data) == math.inf or data % 1)):
        raise MalformedError(f"expected {kind.__name__}, not {data}")
    return int(data) if kind is int else data


def _read_choice(choices: Mapping[str, Any], data: Any) -> Any:
    if _expect(str, data) not in choices:
        raise MalformedError(f"{data!r:.60} is not one of {', '.join(choices)}")
    return choices[data]


def _read_row(readers: list[Callable[[Any], Any]], data: Any) -> tuple[Any, ...]:
    if len(_expect(list | tuple, data)) != len(readers):
        raise MalformedError(f"expected {len(readers)} items, not {len(data)}")
    return tuple(read(item) for read, item in zip(readers, data, strict=True))
