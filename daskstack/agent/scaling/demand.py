"""How many workers a group's work calls for. Pure."""

import math
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from daskstack.agent.scaling.starts import SLOW_SECONDS, Outlook
from daskstack.protocol.memory import Timing
from daskstack.protocol.units import Shape

# A task that was never timed may take a millisecond or an hour, so only this many workers start for it.
SCOUTS = 2
# A start without scouts goes to the group's ceiling. For more tasks than these, in all or for each place
# to run one, it goes to a quarter: either they are tiny, or a second start is little beside their time.
MANY_TASKS, MANY_ROUNDS = 5000, 30
# Once the new workers are here, the work should take this part of their start. Tiny tasks may take a whole.
PATIENCE, TINY_SECONDS = 0.1, 1
# However fast workers start, a shorter backlog is not worth another.
SHORTEST_BACKLOG_SECONDS = 2
SCHEDULER_SECONDS_PER_TASK = 0.001
MEMORY_HIGH, MEMORY_TARGET = 0.7, 0.6


class Batch(NamedTuple):
    """Tasks of one kind. A task's share is the part of one worker that it takes while it runs."""

    tasks: float
    share: float
    timing: Timing
    # How long those that run have run.
    elapsed: float = 0

    @property
    def shares(self) -> float:
        return self.tasks * self.share


@dataclass
class TaskLoad:
    """The tasks of one group that are ready, or run, and the number of those that wait for others."""

    tasks: int = 0
    shares: float = 0
    batches: list[Batch] = field(default_factory=list)
    waiting: int = 0

    def add(self, batch: Batch) -> None:
        self.tasks += math.ceil(batch.tasks)
        self.shares += batch.shares
        self.batches.append(batch)


class Upcoming(NamedTuple):
    """A task that waits for others, with the seconds until it is ready and done if no worker is added."""

    share: float
    timing: Timing
    ready_in: float
    done_in: float
    # Tasks of one depth do not wait for each other.
    depth: int = 1


@dataclass(frozen=True)
class Workforce:
    """What a group has, and can get."""

    serving: int
    outlook: Outlook
    ceiling: int
    # How many more workers would need no new node.
    room: int = 0
    stored_bytes: int = 0

    @property
    def size(self) -> int:
        return self.serving + len(self.outlook.arrivals)

    @property
    def arrivals(self) -> tuple[float, ...]:
        """The seconds until each worker is here that is starting, or could start in the room."""
        return self.outlook.arrivals + (self.outlook.seconds_with_room,) * self.room


def workers_needed(shape: Shape, ready: TaskLoad, upcoming: Sequence[Upcoming], force: Workforce) -> int:
    outlook, serving = force.outlook, force.serving
    soon = [task for task in upcoming if task.ready_in <= outlook.seconds]
    # Only growth must be worth a start: a worker that has work stays, whether it is here or on its way.
    needed = min(_whole(max(ready.shares, _width(soon))), force.size)
    if outlook.nearly_there:
        needed = max(needed, serving + outlook.nearly_there)
    if not ready.tasks and not soon:
        return needed
    needed = max(needed, 1, _worth_starting(ready, soon, force, outlook.seconds))
    if force.room:
        # The need above has counted on the room, so work that is too short for a new node must get it.
        quick = _worth_starting(ready, soon, force, outlook.seconds_with_room)
        needed = max(needed, min(quick, force.size + force.room))
    if serving and force.stored_bytes > MEMORY_HIGH * serving * shape.memory:
        for_memory = _whole(force.stored_bytes / (MEMORY_TARGET * shape.memory))
        needed = max(needed, min(for_memory, serving + ready.tasks))
    return needed


def _worth_starting(ready: TaskLoad, upcoming: Sequence[Upcoming], force: Workforce, start: float) -> int:
    """The workers for what will be left to do when one that takes `start` seconds is here."""
    left, idle = _left_after(ready.batches, force, start)
    soon = [task for task in upcoming if task.ready_in <= start]
    later = Counter((task.share, task.timing) for task in soon if task.done_in > start)
    left += [Batch(count, share, timing) for (share, timing), count in later.items()]
    unproven, untimed = SCOUTS, sum(one.shares for one in ready.batches if one.timing.seconds is None)
    if not force.serving and force.outlook.is_slow_in_coming:
        # To wait for the scouts' findings would cost a second start.
        unproven = max(SCOUTS, _without_scouts(ready, soon, force.ceiling))
        untimed = max(untimed, _width(task for task in soon if task.timing.seconds is None))
    elif start >= SLOW_SECONDS and force.serving and idle > 0:
        untimed = 0  # a worker that is here will time them sooner
    # Growth is capped by the square of the seconds observed, so one slow task cannot start the whole group.
    proven = unproven + int(max((one.timing.evidence for one in left), default=0) ** 2)
    return min(_whole(_for_timed(left, start) + min(untimed, unproven)), proven)


def _left_after(batches: Iterable[Batch], force: Workforce, start: float) -> tuple[list[Batch], float]:
    """The tasks that the present workers will not have finished by then, and the workers that they leave."""
    spans = [start] * force.serving + [start - one for one in force.arrivals if one < start]
    idle, span, left = float(len(spans)), sum(spans) / max(len(spans), 1), []
    for batch in sorted(batches, key=lambda one: -(one.timing.seconds or 0)):
        if batch.timing.seconds is None:
            left.append(batch)
            continue
        rounds = (span + batch.elapsed) // max(batch.timing.seconds, 1e-6)
        if (tasks := batch.tasks - idle * rounds / batch.share) > 0:
            left.append(batch._replace(tasks=tasks))
        idle = max(idle - batch.shares / max(rounds, 1), 0)
    return left, idle


def _for_timed(batches: Iterable[Batch], start: float) -> float:
    workers = seconds = tasks = 0.0
    for batch in batches:
        if each := batch.timing.seconds:
            allowed = max(start if each < TINY_SECONDS else PATIENCE * start, SHORTEST_BACKLOG_SECONDS)
            workers += batch.shares / max(allowed // each, 1)
            seconds, tasks = seconds + batch.shares * each, tasks + batch.tasks
    # The scheduler could not hand out tasks fast enough for more workers than this.
    return min(workers, seconds / tasks / SCHEDULER_SECONDS_PER_TASK) if tasks else 0


def _without_scouts(ready: TaskLoad, soon: Sequence[Upcoming], ceiling: int) -> int:
    shares = ready.shares + ready.waiting * max((task.share for task in soon), default=0)
    are_many = ready.tasks + ready.waiting > MANY_TASKS or shares > MANY_ROUNDS * ceiling
    return ceiling // 4 if are_many else ceiling


def _width(tasks: Iterable[Upcoming]) -> float:
    """The workers that they could keep busy at once."""
    by_depth: dict[int, float] = defaultdict(float)
    for task in tasks:
        by_depth[task.depth] += task.share
    return max(by_depth.values(), default=0)


def _whole(workers: float) -> int:
    return math.ceil(workers - 1e-6)
