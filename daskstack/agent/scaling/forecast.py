"""When will the tasks that wait for others be ready, and when done? Pure."""

import heapq
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)

# An untimed task is assumed to be short, so that the next stage's workers are started in time.
UNTIMED_SECONDS = 0.05
_ARRIVES, _ENDS, _IS_READY = range(3)


@dataclass(slots=True)
class Step(Generic[T]):
    """An unfinished task. The forecast fills in the seconds until its inputs are done, and until it is."""

    group: str
    share: float
    seconds: float | None
    after: Collection[T]
    ready_in: float = math.inf
    done_in: float = math.inf
    # The length of the longest chain of tasks that it waits for.
    depth: int = 0


@dataclass(frozen=True)
class Capacity:
    """A group's serving workers, and the seconds until each further one is here."""

    serving: int
    arrivals: tuple[float, ...] = ()

    @property
    def workers(self) -> int:
        return self.serving + len(self.arrivals)

    @property
    def available_in(self) -> float:
        return 0 if self.serving else min(self.arrivals, default=math.inf)


@dataclass
class _Lane:
    """One group, while the tasks are played through."""

    free: float
    # The numbers of its ready tasks, as a heap.
    queue: list[int] = field(default_factory=list)


def forecast(
    tasks: Iterable[T],
    step_of: Callable[[T], Step[T]],
    capacities: Mapping[str, Capacity],
    *,
    most_inputs: float = math.inf,
    all_done_in: float = math.inf,
) -> dict[T, Step[T]]:
    """Plays the tasks and their inputs through. A worker with room takes the earliest of them that is ready.

    Only `most_inputs` dependencies are followed in all. A task with more than are left of those is taken
    to be ready when all work is, in `all_done_in`.
    """
    found, unfollowed = _with_inputs(tasks, step_of, most_inputs)
    steps, numbers = list(found.values()), {task: number for number, task in enumerate(found)}
    missing, waiters = [len(step.after) for step in steps], defaultdict(list)
    events = [(seconds, _ARRIVES, -1, name) for name, one in capacities.items() for seconds in one.arrivals]
    for number, (task, step) in enumerate(found.items()):
        if task in unfollowed or not step.after:
            events.append((all_done_in if step.after else 0, _IS_READY, number, step.group))
        else:
            for other in step.after:
                waiters[numbers[other]].append(number)
    heapq.heapify(events)
    lanes: dict[str, _Lane] = defaultdict(lambda: _Lane(math.inf))
    lanes |= {name: _Lane(one.serving) for name, one in capacities.items()}
    while events:
        now, event, number, group = heapq.heappop(events)
        if event == _IS_READY:
            steps[number].ready_in = now
            heapq.heappush(lanes[group].queue, number)
        elif event == _ARRIVES:
            lanes[group].free += 1
        else:
            lanes[group].free += steps[number].share
            for waiter in waiters[number]:
                missing[waiter] -= 1
                steps[waiter].depth = max(steps[waiter].depth, steps[number].depth + 1)
                if not missing[waiter]:
                    heapq.heappush(events, (now, _IS_READY, waiter, steps[waiter].group))
        if events and events[0][0] == now:
            continue  # all that is ready at one moment competes for the workers
        for name, lane in lanes.items():
            while lane.queue and steps[lane.queue[0]].share <= lane.free + 1e-6:
                step = steps[number := heapq.heappop(lane.queue)]
                lane.free -= step.share
                step.done_in = now + (UNTIMED_SECONDS if step.seconds is None else step.seconds)
                heapq.heappush(events, (step.done_in, _ENDS, number, name))
    return found


def _with_inputs(
    tasks: Iterable[T], step_of: Callable[[T], Step[T]], most_inputs: float
) -> tuple[dict[T, Step[T]], set[T]]:
    """Also returns the tasks whose inputs were too many to follow."""
    found: dict[T, Step[T]] = {}
    unfollowed = set()
    for first in tasks:
        stack = [first]
        while stack:
            if (task := stack.pop()) in found:
                continue
            step = found[task] = step_of(task)
            if len(step.after) > most_inputs:
                unfollowed.add(task)
            else:
                most_inputs -= len(step.after)
                stack += step.after
    return found, unfollowed
