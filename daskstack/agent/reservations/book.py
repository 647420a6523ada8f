"""The reservations of a scheduler's jobs."""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field

from distributed.scheduler import WorkerState

from daskstack.agent.instances.record import InstanceRecord
from daskstack.agent.scaling.wait_reasons import Narrator
from daskstack.protocol.reservations import Grant, Reserve, group_in


@dataclass(eq=False)
class Reservation:
    request: Reserve
    deadline: float
    # Whether it is the first of its group to wait, and fits beside those that have begun.
    is_next: bool = False
    # The workers that are set aside for it, each with its instance. It begins once they are clear.
    members: dict[WorkerState, InstanceRecord] = field(default_factory=dict)
    # None while it waits.
    answer: Grant | None = None
    # Why it waits. Empty while it only waits for workers to start, which its group's own news covers.
    reason: str = ""
    narrator: Narrator = field(default_factory=Narrator)
    # How many instances of its group cannot be set aside just now.
    unfit: int = 0
    # By instance that it has lost, what happened.
    losses: dict[InstanceRecord, str] = field(default_factory=dict)

    @property
    def name(self) -> str:
        return self.request.name

    @property
    def group(self) -> str:
        return group_in(self.request.name)

    @property
    def has_begun(self) -> bool:
        return self.answer is not None and self.answer.failure is None

    @property
    def instances(self) -> int:
        return len(set(self.members.values()))


class Reservations:
    """In the order in which they were asked for."""

    def __init__(self) -> None:
        self.by_name: dict[str, Reservation] = {}

    def __iter__(self) -> Iterator[Reservation]:
        return iter(list(self.by_name.values()))

    def begun(self, group: str | None = None) -> list[Reservation]:
        return [one for one in self if one.has_begun and group in (None, one.group)]

    def waiting(self, group: str) -> list[Reservation]:
        return [one for one in self if not one.has_begun and one.group == group]

    def held(self, group: str) -> int:
        """The instances of the reservations that have begun."""
        return sum(one.instances for one in self.begun(group))

    def awaited(self, group: str) -> int:
        """The instances of the reservation that is next. None would be of use while `max` has no room."""
        return sum(one.request.count for one in self.waiting(group) if one.is_next)

    def needed(self, group: str) -> int:
        return self.held(group) + self.awaited(group)

    @property
    def addresses(self) -> Collection[str]:
        """Those of the workers that must not be drained."""
        return {worker.address for one in self for worker in one.members}

    @property
    def clients(self) -> set[str]:
        return {one.request.client for one in self}
