"""When will the tasks that wait for others be ready? Pure."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)

# An untimed task is assumed to be short, so that the next stage's workers are started in time.
UNTIMED_SECONDS = 0.05


@dataclass(frozen=True)
class Step(Generic[T]):
    """An unfinished task."""

    group: str
    share: float
    seconds: float | None
    after: Iterable[T]


@dataclass(frozen=True)
class Capacity:
    """A group's workers, and the time until the first of them can work."""

    workers: int
    available_in: float


def ready_times(
    tasks: Iterable[T], step_of: Callable[[T], Step[T]], capacities: Mapping[str, Capacity]
) -> Iterator[tuple[T, Step[T], float]]:
    """Play the tasks through in the given order, each after what it depends on.

    Yields each with the seconds until its inputs are done. A group is one clock, which every task
    advances by its part of the group's capacity.
    """
    clocks = {group: capacity.available_in for group, capacity in capacities.items()}
    finished: dict[T, float] = {}
    for first in tasks:
        stack = [first]
        while stack:
            task = stack[-1]
            if task in finished:
                stack.pop()
                continue
            step = step_of(task)
            if unplayed := [other for other in step.after if other not in finished]:
                stack += unplayed
                continue
            ready = max((finished[other] for other in step.after), default=0)
            seconds = UNTIMED_SECONDS if step.seconds is None else step.seconds
            if step.group in clocks:
                finished[task] = max(ready, clocks[step.group]) + seconds
                clocks[step.group] += seconds * step.share / max(capacities[step.group].workers, 1)
            else:
                finished[task] = ready + seconds
            yield task, step, ready
