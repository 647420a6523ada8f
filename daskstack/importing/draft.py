"""The stack being written. It takes only values that a stack file accepts."""

from dataclasses import dataclass, field
from typing import Any

from daskstack.errors import SpecError
from daskstack.importing.source import Value
from daskstack.spec import GroupSpec, SchedulerSpec
from daskstack.spec.base import Section
from daskstack.spec.values import check_name
from daskstack.spec.yaml_reader import Unquoted


@dataclass
class Draft:
    """The keys of one section."""

    kind: type[Section]
    keys: dict[str, Any] = field(default_factory=dict)

    def put(self, key: str, data: Any, source: Value) -> bool:
        """Set a key, or add to its map or list. What would not validate is noted at its source."""
        try:
            self.kind.model_validate({key: data})
        except SpecError as error:
            source.leave(f"left out: {error.problems[0].message}")
            return False
        if isinstance(data, dict):
            self.keys.setdefault(key, {}).update(data)
        elif isinstance(data, list):
            self.keys.setdefault(key, []).extend(data)
        else:
            self.keys[key] = data
        return True

    def copy_text(self, key: str, source: Value) -> bool:
        return bool(source) and self.put(key, source.text(), source)

    def copy_number(self, key: str, source: Value) -> bool:
        return bool(source) and self.put(key, number(source.text()), source)

    def copy_map(self, key: str, source: Value) -> None:
        for name, value in source.entries().items():
            self.put(key, {name: value.text()}, value)


@dataclass
class ModelDraft:
    name: str
    scheduler: Draft = field(default_factory=lambda: Draft(SchedulerSpec))
    groups: dict[str, Draft] = field(default_factory=dict)

    def add_group(self, name: str, source: Value) -> Draft:
        if valid_name(name, source) in self.groups:
            source.refuse(f"there is another worker group named {name!r}. Rename one.")
        return self.groups.setdefault(name, Draft(GroupSpec))


def valid_name(name: str, source: Value) -> str:
    try:
        return check_name(name)
    except ValueError as error:
        source.refuse(str(error) if name else "a name is required here.")


def number(text: str) -> object:
    """A number where the text is one, so that it is written without quotes."""
    typed = Unquoted(text).typed()
    return typed if str(typed) == text else text


def limit_to_replicas(group: Draft, replicas: Value, default: int) -> None:
    """A fixed number of workers becomes the most that a group grows to."""
    count = number(replicas.text()) if replicas else default
    if count == 0:
        replicas.note(f"the group grows from zero to the default max of {GroupSpec().max} workers.")
    elif group.put("max", count, replicas):
        replicas.note(f"became max: {count}. Workers start on demand; to keep them running, set min too.")
