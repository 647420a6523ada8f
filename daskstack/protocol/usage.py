"""What workers and schedulers measure of usage. Times are seconds since the epoch."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from daskstack.protocol.identity import Identity
from daskstack.protocol.units import Shape

# The event topic of `Worked`.
USAGE_TOPIC = "daskstack-usage"
HOUR, DAY = 3600, 86400


def periods(began: float, ended: float, length: int) -> Iterator[tuple[int, float]]:
    """The start of each hour or day that a span touches, with the seconds that it has there."""
    for start in range(int(began // length) * length, int(ended) + 1, length):
        if (seconds := min(ended, start + length) - max(began, start)) > 0:
            yield start, seconds


@dataclass(frozen=True, slots=True)
class Size:
    """A group at one of its sizes. What was measured at one says little of another."""

    group: str
    cores: float = 0
    memory: int = 0
    gpus: int = 0

    @classmethod
    def of(cls, shape: Shape) -> "Size":
        return cls(shape.name, shape.cores, shape.memory, shape.gpus)


@dataclass(frozen=True, slots=True)
class Peak:
    memory: int = 0
    cores: float = 0
    # The most MEMORY that a task has asked for. A smaller worker could not take that task.
    asked_memory: int = 0

    def __or__(self, other: "Peak") -> "Peak":
        return Peak(
            max(self.memory, other.memory),
            max(self.cores, other.cores),
            max(self.asked_memory, other.asked_memory),
        )


@dataclass(frozen=True)
class Worked:
    """From a worker: how its time was spent since its last message, `span` seconds ago."""

    span: float
    # Seconds by the number of a job, and by the key of each task that has no number.
    jobs: list[tuple[int, float]]
    tasks: list[tuple[Any, float]]
    # The peak of its memory in that time. That in `peak` is over the process's whole life.
    memory: int
    peak: Peak
    is_busy: bool


@dataclass(frozen=True)
class Charge:
    """All that one scheduler has so far put down to a job, for one hour and group."""

    hour: int
    size: Size
    who: Identity
    seconds: float
    memory: int = 0


@dataclass(frozen=True)
class GroupPeak:
    hour: int
    size: Size
    peak: Peak


@dataclass(frozen=True)
class Stay:
    """From when the first worker of an instance joined, until the last left."""

    instance: str
    size: Size
    began: float
    ended: float


@dataclass(frozen=True)
class Tally:
    """What has changed since a scheduler's last. The figures are totals, so one may be sent twice."""

    # Tells this scheduler's charges from those of the model's others.
    source: str
    charges: list[Charge] = field(default_factory=list)
    peaks: list[GroupPeak] = field(default_factory=list)
    # For a controller that was away when these instances ended.
    stays: list[Stay] = field(default_factory=list)
