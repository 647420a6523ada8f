"""Between a client and a scheduler: workers that a job has to itself. None of it is pickled."""

import uuid
from dataclasses import dataclass, field
from typing import Literal

from daskstack.protocol.rpc import Request

# A task's annotation: the reservations in whose blocks it was submitted, the innermost first, with spaces
# between. In a worker's `extra`: the one that it belongs to.
RESERVATION = "daskstack-reservation"

Failure = Literal["impossible", "no-workers", "timeout"]


def new_name(group: str) -> str:
    """It includes the group, on which the reservation's tasks run once it has ended."""
    return f"{group}/{uuid.uuid4().hex}"


def group_in(name: str) -> str:
    return name.rpartition("/")[0]


@dataclass(frozen=True)
class Grant:
    # Those of one instance are next to each other.
    addresses: list[str] = field(default_factory=list)
    # Set if there are none, and nothing is held.
    failure: Failure | None = None
    reason: str = ""


@dataclass(frozen=True)
class Reserve(Request[Grant]):
    """Answered when `count` instances are the client's alone, cannot be, or `seconds` have passed."""

    OP = "daskstack_reserve"
    name: str
    client: str
    count: int
    seconds: float | None = None
    # Whether the client's process holds a reservation whose block this wait could hold up.
    holds_another: bool = False


@dataclass(frozen=True)
class Released:
    # False if the reservation had ended before, or was another scheduler's.
    was_held: bool = False
    # A sentence for each instance that it lost.
    losses: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Release(Request[Released]):
    """Ends a reservation, or the wait for one."""

    OP = "daskstack_release"
    name: str
