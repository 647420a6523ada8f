"""What a model's schedulers have measured. The controller keeps it for the next one."""

import statistics
from dataclasses import dataclass, field
from typing import TypeVar

from daskstack.protocol.units import Step

T = TypeVar("T")

MOST_KINDS = 100
LONGEST_KIND = 100
MOST_POOLS = 50
# Of those that began with each step. So one odd start changes no median, and two do.
RECENT_STARTS = 3
# No start or task is taken to last longer.
_LONGEST_SECONDS = 30 * 24 * 3600


@dataclass(frozen=True)
class Start:
    """The time from wanting an instance to having it."""

    seconds: float
    # The first that it had to wait for.
    step: Step = "process"


@dataclass(frozen=True)
class Timing:
    """How long one kind of task takes."""

    # None until a task of the kind has been seen to run.
    seconds: float | None = None
    # How many seconds of running this rests on.
    evidence: float = 0


@dataclass(frozen=True)
class Memory:
    # By pool, and by kind of task. The latest come last.
    starts: dict[str, list[Start]] = field(default_factory=dict)
    tasks: dict[str, Timing] = field(default_factory=dict)
    # The starts of the model's scheduler, which the controller measures.
    wakes: list[Start] = field(default_factory=list)

    def updated(self, newer: "Memory") -> "Memory":
        """The result is within the limits, whatever a scheduler has sent."""
        starts = {pool: recent(found) for pool, found in newer.starts.items() if len(pool) <= LONGEST_KIND}
        tasks = {
            kind: timing
            for kind, timing in newer.tasks.items()
            if len(kind) <= LONGEST_KIND and _is_duration(timing.seconds) and _is_duration(timing.evidence)
        }
        return Memory(
            _latest(self.starts, starts, MOST_POOLS),
            _latest(self.tasks, tasks, MOST_KINDS),
            recent(newer.wakes) or self.wakes,
        )


def recent(starts: list[Start]) -> list[Start]:
    """The latest of each step, in their order."""
    kept: list[Start] = []
    for start in reversed(starts):
        alike = sum(one.step == start.step for one in kept)
        kept += [start] if alike < RECENT_STARTS and _is_duration(start.seconds) else []
    return kept[::-1]


def usual(starts: list[Start], step: Step) -> float | None:
    """Their median, or the latest while they are too few to outvote it."""
    alike = [one.seconds for one in starts if one.step == step]
    return statistics.median(alike) if len(alike) >= RECENT_STARTS else alike[-1] if alike else None


def _is_duration(seconds: float | None) -> bool:
    return seconds is not None and 0 <= seconds <= _LONGEST_SECONDS


def _latest(older: dict[str, T], newer: dict[str, T], most: int) -> dict[str, T]:
    entries = [*((key, value) for key, value in older.items() if key not in newer), *newer.items()]
    return dict(entries[-most:])
