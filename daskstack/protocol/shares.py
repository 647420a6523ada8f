"""What a group claims of its pool, and what the controller allows it."""

from dataclasses import dataclass, field
from typing import Literal

# Why a worker that should leave is still there.
Delay = Literal["task", "results", "pinned"]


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


@dataclass(frozen=True)
class Holder:
    model: str
    workers: int
    reserved: int = 0
    # Set while it has been asked to give a worker back, and has not.
    delay: Delay | None = None


@dataclass(frozen=True)
class Allowance:
    """For a group that may not have all that it wants."""

    # The most instances that the group may have, with its reserved ones.
    ceiling: int
    # The pool's capacity, such as "4 GPUs".
    capacity: str = ""
    # Its place among the groups that wait, from 1. 0 if it lacks nothing that its work needs.
    place: int = 0
    queue_length: int = 0
    # The first few of the other groups that have workers, and of the other models that wait.
    holders: list[Holder] = field(default_factory=list)
    waiters: list[str] = field(default_factory=list)
    # Whether its reservation cannot begin until another has ended.
    is_behind_reservation: bool = False
    # The most instances that the pool could hold, where that is certain.
    most: int | None = None
