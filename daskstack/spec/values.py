"""The kinds of value that keys take."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Protocol, TypeGuard

from pydantic import AfterValidator, BeforeValidator, Field, PlainSerializer, WithJsonSchema

from daskstack.protocol.quantities import parse_bytes, parse_cores, parse_disk, parse_memory, parse_seconds
from daskstack.spec.yaml_reader import Unquoted


class Deferred(Protocol):
    """A Pulumi output, known here by its shape so that reading a spec does not load Pulumi."""

    def apply(self, func: Callable[[Any], Any]) -> Any: ...

    def is_secret(self) -> Any: ...


def is_deferred(value: object) -> TypeGuard[Deferred]:
    # Asked of the type, because an output answers to every attribute.
    return hasattr(type(value), "apply") and hasattr(type(value), "is_secret")


def as_text(value: object) -> str:
    if isinstance(value, bool):
        return str(value).lower()
    if not isinstance(value, str | int | float):
        raise ValueError("expected text. Put the value in quotes.")
    if re.search("[\0\ud800-\udfff]", str(value)):
        raise ValueError("text cannot hold a NUL character, or half of a surrogate pair.")
    return "".join(str(value))  # a plain str, also of a subclass


def as_data(value: Any) -> Any:
    """Free-form data, with unquoted scalars typed as YAML would."""
    if isinstance(value, Mapping):
        return {as_text(key): as_data(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_data(item) for item in value]
    return value.typed() if isinstance(value, Unquoted) else value


def matching(pattern: str, rule: str) -> Callable[[object], str]:
    """A validator for text of one form. `rule` completes "'x' is not ..."."""
    form = re.compile(pattern)

    def check(value: object) -> str:
        text = as_text(value)
        if len(text) > 1024 or not form.fullmatch(text):
            raise ValueError(f"{text!r:.140} is not {rule}.")
        return text

    return check


def _not_boolean(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError(f"expected a whole number, not {as_text(value)}.")
    return value


def _finite(seconds: float) -> float:
    if not 0 < seconds < math.inf:
        raise ValueError("this needs a real duration above zero, like 10m.")
    return seconds


def _spell_never(seconds: float) -> float | str:
    # JSON has no infinity, and null would be read back as the default.
    return "never" if math.isinf(seconds) else seconds


def number_or_size(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return parse_bytes(text)


def _amount(value: object) -> float:
    amount = number_or_size(text := as_text(value))
    if not 0 < amount < math.inf:
        raise ValueError(f"a worker cannot offer {text} of a resource. Give a number above zero.")
    return amount


def _share(value: object) -> float:
    text = as_text(value)
    if (
        not re.fullmatch(r"\+?([0-9]{1,4}(\.[0-9]*)?|\.[0-9]+)", text.strip())
        or not 0.01 <= float(text) <= 1000
    ):
        raise ValueError(
            f"{text!r:.60} is not a weight from 0.01 to 1000. Write 2 for twice the usual share."
        )
    return float(text)


_DNS_LABEL = r"[a-z0-9]([-a-z0-9]{0,61}[a-z0-9])?"
_DNS_NAME = rf"(?=.{{1,253}}$){_DNS_LABEL}(\.{_DNS_LABEL})*"
_LABEL_WORD = r"[A-Za-z0-9]([-A-Za-z0-9_.]{0,61}[A-Za-z0-9])?"
_WORD_RULE = "up to 63 letters, digits, '-', '_' or '.', with a letter or digit at each end"

check_name = matching(
    r"[A-Za-z0-9][-A-Za-z0-9_.]{0,127}",
    "a valid name. Use up to 128 letters, digits, '-', '_' or '.', and start with a letter or digit",
)

Text = Annotated[str, BeforeValidator(as_text)]
Name = Annotated[str, BeforeValidator(check_name)]
DnsLabel = Annotated[
    str, BeforeValidator(matching(_DNS_LABEL, "valid here. Use up to 63 lower-case letters, digits or '-'"))
]
ObjectName = Annotated[
    str, BeforeValidator(matching(_DNS_NAME, "a Kubernetes name. Use lower-case letters, digits, '-' or '.'"))
]
LabelKey = Annotated[
    str,
    BeforeValidator(
        matching(rf"({_DNS_LABEL}(\.{_DNS_LABEL})*/)?{_LABEL_WORD}", f"a Kubernetes key. Use {_WORD_RULE}")
    ),
]
LabelValue = Annotated[str, BeforeValidator(matching(f"({_LABEL_WORD})?", f"a label. Use {_WORD_RULE}"))]
ResourceName = Annotated[
    str, BeforeValidator(matching(r"[A-Za-z][-\w./]*", "a resource's name. Use letters, digits, '-' or '_'"))
]
Amount = Annotated[float, BeforeValidator(_amount)]
Share = Annotated[float, BeforeValidator(_share)]
Count = Annotated[
    int,
    Field(ge=0, le=100_000),
    BeforeValidator(_not_boolean),
    WithJsonSchema({"type": "integer", "minimum": 0}),
]
PositiveCount = Annotated[
    int,
    Field(ge=1, le=100_000),
    BeforeValidator(_not_boolean),
    WithJsonSchema({"type": "integer", "minimum": 1}),
]
UserId = Annotated[int, Field(ge=1, lt=2**31), BeforeValidator(_not_boolean)]
Cores = Annotated[float, BeforeValidator(parse_cores)]
Memory = Annotated[int, BeforeValidator(parse_memory)]
Disk = Annotated[int, BeforeValidator(parse_disk)]
Seconds = Annotated[
    float, BeforeValidator(parse_seconds), PlainSerializer(_spell_never, return_type=Any, when_used="json")
]
FiniteSeconds = Annotated[Seconds, AfterValidator(_finite)]
Data = Annotated[dict[str, Any], BeforeValidator(as_data)]
