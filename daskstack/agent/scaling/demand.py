"""How many workers a group's work calls for. Pure."""

import math
from dataclasses import dataclass

from daskstack.agent.scaling.estimates import Timing
from daskstack.protocol.units import Shape

# A task that was never timed may take a millisecond or an hour, so only this many workers start for it.
WORKERS_FOR_UNTIMED_TASKS = 2
# However fast workers start, a shorter backlog is not worth another.
SHORTEST_HORIZON_SECONDS = 2
SCHEDULER_SECONDS_PER_TASK = 0.001
MEMORY_HIGH, MEMORY_TARGET = 0.7, 0.6


@dataclass
class TaskLoad:
    """Work for one group. A task's share is the part of one worker that it takes while it runs."""

    tasks: int = 0
    shares: float = 0
    # Worker-seconds of the tasks whose duration is known, and the shares of those whose is not.
    seconds: float = 0
    untimed_shares: float = 0
    # The most seconds of running that any of the durations rests on.
    evidence: float = 0

    def add(self, count: float, share: float, timing: Timing) -> None:
        self.tasks += math.ceil(count)
        self.shares += count * share
        self.evidence = max(self.evidence, timing.evidence)
        if timing.seconds is None:
            self.untimed_shares += count * share
        else:
            self.seconds += count * share * timing.seconds


def workers_needed(
    shape: Shape,
    ready: TaskLoad,
    upcoming: TaskLoad,
    *,
    serving: int,
    stored_bytes: int,
    start_seconds: float,
) -> int:
    """Enough workers to clear the backlog in the time that it takes to start one.

    More would arrive to find the work done. `upcoming` is the work that will be ready by then.
    """
    if not ready.tasks and not upcoming.tasks:
        return 0
    horizon = max(start_seconds, SHORTEST_HORIZON_SECONDS)
    usable = _whole(ready.shares + upcoming.shares)
    seconds, tasks = ready.seconds + upcoming.seconds, ready.tasks + upcoming.tasks
    worth_starting = min(
        _whole(seconds / horizon),
        # The scheduler could not hand out tasks fast enough for more workers than this.
        _whole(seconds / tasks / SCHEDULER_SECONDS_PER_TASK),
        # Cap growth at 2 + (seconds observed)^2, so one slow task cannot start the whole group.
        WORKERS_FOR_UNTIMED_TASKS + int(max(ready.evidence, upcoming.evidence) ** 2),
    )
    for_untimed = min(_whole(ready.untimed_shares), WORKERS_FOR_UNTIMED_TASKS)
    # The horizon limits growth only: a worker that is here and has work stays.
    occupied = min(_whole(ready.shares), serving)
    needed = max(1, min(usable, max(worth_starting, for_untimed)), occupied)
    if serving and stored_bytes > MEMORY_HIGH * serving * shape.memory:
        needed = max(
            needed, min(_whole(stored_bytes / (MEMORY_TARGET * shape.memory)), serving + ready.tasks)
        )
    return needed


def _whole(workers: float) -> int:
    return math.ceil(workers - 1e-6)
