"""When a reservation must wait, when it must fail, and what its tasks require. Pure."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass

from daskstack.agent.routing.routes import Requirements, fits
from daskstack.errors import count
from daskstack.protocol.reservations import group_in
from daskstack.protocol.shares import Allowance
from daskstack.protocol.units import Shape, how_many_fit


@dataclass(frozen=True)
class Standing:
    """Where one waiting reservation stands in its group. The counts are of instances."""

    shape: Shape
    asked: int
    # The group's, after `scale` and `adapt`.
    ceiling: int
    # Those of the reservations that have begun, and of those that wait and were asked for earlier.
    held: int = 0
    ahead: int = 0
    allowance: Allowance | None = None
    holds_another: bool = False

    @property
    def is_next(self) -> bool:
        return not self.ahead and self.held + self.asked <= self.ceiling

    @property
    def is_admitted(self) -> bool:
        """Whether workers may be set aside for it."""
        return self.is_next and (self.allowance is None or self.allowance.ceiling >= self.held + self.asked)

    @property
    def refusal(self) -> str | None:
        """Why it must fail at once."""
        asked, name = count(self.asked, "worker"), self.shape.name
        if self.asked > self.shape.max:
            return (
                f"Cannot reserve {asked}: the max of {name!r} is {self.shape.max}. "
                "Ask for less, or raise max in the stack file and run `daskstack up`."
            )
        if self.asked > self._most:
            return (
                f"Cannot reserve {asked} of {name!r}: its pool has room for {self._most:.0f} at most. "
                "Ask for less, or give the pool more capacity."
            )
        if self.holds_another and self.asked <= self.ceiling and self._is_behind_reservation:
            return (
                f"Cannot reserve {asked} of {name!r}: that would wait for a reservation to end while this "
                "job holds one, so both could wait for ever. Reserve all the workers in one call, or end "
                "the first block before the second."
            )
        return None

    @property
    def reason(self) -> str:
        """Empty if no other reservation of the group is in its way."""
        if self.ahead:
            return f"reservations of {count(self.ahead, 'worker')} were asked for earlier"
        if self.held + self.asked > self.ceiling:
            return f"other reservations hold {self.held} of the {self.ceiling} that the group may have"
        return ""

    @property
    def _most(self) -> float:
        return most_in_pool(self.shape, self.allowance)

    @property
    def _is_behind_reservation(self) -> bool:
        if self.allowance and self.allowance.is_behind_reservation:
            return True
        return self.held + self.ahead + self.asked > min(self.ceiling, self._most)


def most_in_pool(shape: Shape, allowance: Allowance | None) -> float:
    declared = how_many_fit(shape.requests, shape.capacity)
    return declared if allowance is None or allowance.most is None else min(declared, allowance.most)


def deadlocked(waits: Mapping[str, Collection[frozenset[str]]]) -> set[str]:
    """The jobs that hold each other up. Each of a job's waits is the jobs of which any one could end it."""
    jobs = set(waits)
    while True:
        hopeless = {job: [holders for holders in waits[job] if holders <= jobs] for job in jobs}
        awaited = {holder for some in hopeless.values() for holders in some for holder in holders}
        if (left := {job for job in awaited if hopeless[job]}) == jobs:
            return jobs
        jobs = left


def within(required: Requirements, reservations: str, shapes: Mapping[str, Shape]) -> Requirements:
    """For a task that was submitted in these reservations' blocks. It is for the first that can run it."""
    for name in () if required.conflict else reservations.split():
        shape = shapes.get(group_in(name))
        if shape and shape.name in (required.groups or shapes) and fits(required.resources, shape):
            return Requirements((shape.name,), required.resources, reservation=name)
    return required
