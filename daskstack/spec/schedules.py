"""Scripts that run at set times."""

import functools
import re
import zoneinfo
from collections.abc import Collection, Iterator
from pathlib import PurePath
from typing import Annotated, Literal

from pydantic import AfterValidator, BeforeValidator, PlainValidator

from daskstack.errors import suggest
from daskstack.protocol.cron import parse_cron
from daskstack.protocol.job_records import MOST_RETRIES
from daskstack.protocol.quantities import GIB
from daskstack.protocol.schedules import UTC
from daskstack.spec.base import Conflict, Section
from daskstack.spec.values import (
    Cores,
    Count,
    FiniteSeconds,
    Memory,
    Name,
    Seconds,
    Text,
    as_text,
    is_deferred,
)
from daskstack.spec.yaml_reader import KeyPath, Unquoted

# Kubernetes looks at a CronJob about this often, and would miss a run whose deadline is shorter.
_SHORTEST_DEADLINE_SECONDS = 10
# Files of the time zone database that name no zone.
_NOT_ZONES = {"localtime", "posixrules", "Factory"}


def _cron(value: object) -> str:
    line = " ".join(as_text(value).split())
    parse_cron(line)
    return line


@functools.cache
def _zones() -> list[str]:
    return sorted(zoneinfo.available_timezones() - _NOT_ZONES)


def _timezone(value: object) -> str:
    name = as_text(value)
    # By the list, since a file system that ignores case would load europe/paris, and Kubernetes would not.
    if name == UTC or name in _zones():
        return name
    ending = "/" + name.strip().lower().replace(" ", "_")
    near = next((zone for zone in _zones() if f"/{zone.lower()}".endswith(ending)), None)
    advice = f"Did you mean {near!r}?" if near and not re.search("[0-9]", name) else ""
    if not advice and "/" in name:
        advice = suggest(name, _zones()).partition("Choose from")[0]
    advice = advice or "Give a name from the IANA database, like Europe/Paris, America/New_York or UTC."
    raise ValueError(f"{name!r:.60} is not a time zone. {advice}")


def _path(value: object) -> str:
    path = as_text(value.as_posix() if isinstance(value, PurePath) else value)
    if not path.strip() or not path.isprintable():
        raise ValueError(f"{path!r:.60} is not a path. Give one from the project's folder, like jobs/run.py.")
    return path


def _arguments(value: object) -> object:
    if not isinstance(value, list | tuple):
        raise ValueError("expected a list with one argument to an item, like [--days, 7].")
    return value


def _argument(value: object) -> str:
    if is_deferred(value):
        raise ValueError("an argument cannot be a Pulumi output. Pass it as a variable, in the model's env.")
    argument = as_text(value)
    if isinstance(value, Unquoted) and (flag := re.match(r"(--?[A-Za-z][-\w]*)\s", argument)):
        raise ValueError(
            f"an item is one argument, and no shell splits {argument!r:.60}. Put a comma after {flag[1]}, "
            "or quotes around the whole if it is one."
        )
    return argument


def _code(value: object) -> bool | list[str]:
    if isinstance(typed := value.typed() if isinstance(value, Unquoted) else value, bool):
        return typed
    if not isinstance(value, str | PurePath | list | tuple):
        raise ValueError("expected true, false, or a list of paths, like [src/ranker].")
    return [_path(one) for one in (value if isinstance(value, list | tuple) else [value])] or False


def _retries(retries: int) -> int:
    if retries > MOST_RETRIES:
        raise ValueError(f"a run may have {MOST_RETRIES} retries at most. Lower this.")
    return retries


def _timeout(seconds: float) -> float:
    if seconds < 1:
        raise ValueError("this would end every run at once. Give a duration like 4h, or never.")
    return seconds


def _deadline(seconds: float) -> float:
    if seconds < _SHORTEST_DEADLINE_SECONDS:
        raise ValueError(f"with less than {_SHORTEST_DEADLINE_SECONDS}s, runs would be missed. Give more.")
    return seconds


class ScheduleSpec(Section):
    """A script that runs in a model's image at set times."""

    model: Name
    cron: Annotated[str, BeforeValidator(_cron)]
    timezone: Annotated[str, BeforeValidator(_timezone)] = UTC
    script: Annotated[str, BeforeValidator(_path)]
    args: Annotated[list[Annotated[str, BeforeValidator(_argument)]], BeforeValidator(_arguments)] = []
    code: Annotated[
        bool | list[str], PlainValidator(_code, json_schema_input_type=bool | Text | list[Text])
    ] = True
    retries: Annotated[Count, AfterValidator(_retries)] = 0
    timeout: Annotated[Seconds, AfterValidator(_timeout)] | None = None
    cpu: Cores = 0.5
    memory: Memory = 2 * GIB
    gpus: Count = 0
    overlap: Literal["forbid", "allow", "replace"] = "forbid"
    starting_deadline: Annotated[FiniteSeconds, AfterValidator(_deadline)] = 3600
    suspend: bool = False

    def model_conflicts(self, path: KeyPath, models: Collection[str]) -> Iterator[Conflict]:
        if self.model not in models:
            message = f"the model {self.model!r} is not declared. {suggest(self.model, models)}"
            yield Conflict((*path, "model"), message, reads=(("models", self.model),))
