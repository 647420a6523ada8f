"""How many workers a group's work calls for. Pure."""

import math
from dataclasses import dataclass

from daskstack.contract import Shape

# Tasks that nobody has timed may take a millisecond or an hour. This many workers go and find out.
SCOUTS = 2
# However fast workers start, a shorter backlog is not worth another.
SHORTEST_HORIZON_SECONDS = 2
MEMORY_HIGH, MEMORY_TARGET = 0.7, 0.6


@dataclass
class Load:
    """Work for one group. A task's share is the part of one worker that it takes while it runs."""

    tasks: int = 0
    shares: float = 0
    # Worker-seconds of the tasks whose duration is known, and the shares of those whose is not.
    seconds: float = 0
    untimed_shares: float = 0

    def add(self, count: float, share: float, duration: float | None) -> None:
        self.tasks += math.ceil(count)
        self.shares += count * share
        if duration is None:
            self.untimed_shares += count * share
        else:
            self.seconds += count * share * duration


def workers_needed(
    shape: Shape, ready: Load, upcoming: Load, *, serving: int, stored_bytes: int, start_seconds: float
) -> int:
    """Enough workers to clear the backlog in the time that it takes to start one.

    More would arrive to find the work done. `upcoming` is the work that will be ready by then.
    """
    if not ready.tasks and not upcoming.tasks:
        return 0
    horizon = max(start_seconds, SHORTEST_HORIZON_SECONDS)
    usable = _whole(ready.shares + upcoming.shares)
    worth_starting = _whole((ready.seconds + upcoming.seconds) / horizon)
    scouts = min(_whole(ready.untimed_shares), SCOUTS)
    # The horizon limits growth only: a worker that is here and has work stays.
    occupied = min(_whole(ready.shares), serving)
    needed = max(1, min(usable, max(worth_starting, scouts)), occupied)
    if serving and stored_bytes > MEMORY_HIGH * serving * shape.memory:
        needed = max(
            needed, min(_whole(stored_bytes / (MEMORY_TARGET * shape.memory)), serving + ready.tasks)
        )
    return needed


def estimate_duration(average: float, longest_running: float) -> float | None:
    """Dask's average is negative until a task of the kind has finished."""
    if longest_running > max(average, 0):
        # A task that has outlasted all that is known is, at a guess, half done.
        return 2 * longest_running
    return average if average >= 0 else None


def _whole(workers: float) -> int:
    return math.ceil(workers - 1e-6)
