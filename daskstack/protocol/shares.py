"""What a group claims of its pool, what the controller allows it, and how users read that."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Literal

from daskstack.errors import count

# Why a worker that should leave is still there.
Delay = Literal["task", "results", "pinned"]
_DELAY_WORDS: dict[Delay, str] = {
    "task": "finishing a task",
    "results": "holding results that have nowhere to go yet",
    "pinned": "in use by work that cannot move",
}


@dataclass(frozen=True)
class Claim:
    """The counts are of instances. `wanted` includes `need`, which includes `awaited` and `reserved`."""

    # With those that only wait out their idle timeout.
    wanted: int = 0
    need: int = 0
    # Those of the reservation that is next, which are of no use unless all come.
    awaited: int = 0
    # Those of the reservations that have begun. They are never taken back.
    reserved: int = 0
    delay: Delay | None = None
    # On a node that is up.
    start_seconds: float = 0
    # Whether its tasks wait for the pool while its scheduler has nothing else to run.
    is_blocked: bool = False


@dataclass(frozen=True)
class Holder:
    model: str
    workers: int
    reserved: int = 0
    # Set while it has been asked to give a worker back, and has not.
    delay: Delay | None = None

    def __str__(self) -> str:
        notes = [f"{self.reserved} reserved" * bool(self.reserved), self.delay and _DELAY_WORDS[self.delay]]
        return f"{self.model} ({', '.join(filter(None, [count(self.workers, 'worker'), *notes]))})"


@dataclass(frozen=True)
class Allowance:
    """For a group that may not have all that it wants."""

    # The most instances that the group may have, with its reserved ones.
    ceiling: int
    # Pods that it may ask for beyond those, to see whether the cluster has more to give.
    trial: int = 0
    # The pool's capacity in the resource that this group uses up first.
    capacity: dict[str, float] = field(default_factory=dict)
    # Its place among the groups that wait, from 1. 0 if it lacks nothing that its work needs.
    place: int = 0
    queue_length: int = 0
    # The first few of the other groups that have workers, and of the other models that wait.
    holders: list[Holder] = field(default_factory=list)
    more_holders: int = 0
    waiters: list[str] = field(default_factory=list)
    # Whether its reservation cannot begin until another has ended.
    is_behind_reservation: bool = False
    # The most instances that the pool could hold, where that is certain.
    most: int | None = None
    # Whether all that hold the pool are blocked too, and this is the one that must give up.
    is_deadlocked: bool = False


@dataclass(frozen=True)
class PoolStatus:
    """A pool that is in use, and whose capacity is known."""

    capacity: dict[str, float]
    holders: list[Holder]
    # The models that wait, from the first in line.
    queue: list[str]


def describe_pool(name: str, capacity: Mapping[str, float]) -> str:
    """Such as "the pool gpu (4 GPUs)". Groups that name no pool share the cluster."""
    words = {
        "gpus": count(capacity.get("gpus", 0), "GPU"),
        "cpu": count(round(capacity.get("cpu", 0), 1), "core"),
        "memory": f"{round(capacity.get('memory', 0) / 2**30, 1):g}Gi",
    }
    amounts = ", ".join(text for resource, text in words.items() if resource in capacity)
    return (f"the pool {name}" if name else "the cluster") + (f" ({amounts})" if amounts else "")


def listed(items: Iterable[object], more: int = 0) -> str:
    *others, last = [*map(str, items), *([f"{more} more"] if more else [])]
    return f"{', '.join(others)} and {last}" if others else last
