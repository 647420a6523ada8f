"""Throttles loaders while a slower group has a backlog of their results to get through.

A loader is the first task of a chain, and a consumer is a task with an input from another group. Loaders
are throttled only while a ready consumer has yet to run. No consumer is throttled, so nothing deadlocks.
Each job is throttled by its own backlog alone, or another's could keep it waiting to the end.
"""

import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Generator, Iterable, Sequence
from dataclasses import dataclass, field

from distributed import Scheduler
from distributed.scheduler import TaskState

from daskstack.agent.dask_internals import placement, scheduler_ops
from daskstack.agent.dask_internals.by_job import job_of
from daskstack.agent.routing.pools import Pools
from daskstack.agent.routing.routes import Route
from daskstack.agent.routing.slices import Slices, Work

# A consuming worker may have this much input, or what it is running and the next task's if that is more.
BUDGET_BYTES = 8 * 2**20
# A task with more dependents than this is shared, like an open dataset, and no part of any one chain.
_MOST_DEPENDENTS = 16
_FEWEST_LOADERS = 8
_READY = ("no-worker", "queued", "processing")
_ENDED = ("memory", "erred", "forgotten")


@dataclass(eq=False)
class LoaderQueue:
    """One job's loaders of one group that feed the same other groups."""

    job: int
    group: str
    feeds: frozenset[str]
    throttled: list[tuple[tuple[float, ...], int, TaskState]] = field(default_factory=list)
    admitted: int = 0
    unfinished: int = 0


class Backpressure:
    """Each task counts towards the first group of its route, whichever group ends up running it.

    Tasks are listed by `id`, and each is taken off the lists before Dask forgets it.
    """

    def __init__(
        self,
        scheduler: Scheduler,
        pools: Pools,
        slices: Slices,
        route_of: Callable[[TaskState], Route],
        open_groups: Callable[[Route], tuple[str, ...]],
        on_admitted: Callable[[TaskState], None],
    ) -> None:
        self._scheduler, self._pools, self._slices = scheduler, pools, slices
        self._route_of, self._open_groups, self._on_admitted = route_of, open_groups, on_admitted
        # The routes of loaders and consumers, by their first group.
        self._routes: dict[str, set[Route]] = {}
        self._queues: dict[tuple[int, str, frozenset[str]], LoaderQueue] = {}
        self.loaders: dict[int, LoaderQueue] = {}
        self._admitted: set[int] = set()
        self.consumers: dict[int, str] = {}
        # The consumers that are ready, each with its job and the bytes of its inputs.
        self._backlog: dict[int, tuple[int, int]] = {}
        self._backlog_bytes: Counter[tuple[int, str]] = Counter()
        self._backlog_tasks: Counter[tuple[int, str]] = Counter()
        self._order = itertools.count()
        self._is_release_due = False

    @property
    def is_active(self) -> bool:
        return bool(self.loaders or self.consumers)

    def watch(self, tasks: Sequence[TaskState]) -> Work:
        """Find a new graph's consumers, and the loaders that feed them."""
        groups: dict[int, str | None] = {}
        for task in tasks:
            groups[id(task)] = next(iter(self._route_of(task).groups), None)
            yield
        consumers, fed = [], set()
        for task in tasks:
            group = groups[id(task)]
            if group and any(groups.get(id(source), group) != group for source in task.dependencies):
                consumers.append(task)
                fed.add(group)
            yield
        loaders = yield from _first_in_chains(consumers, groups)
        if len(loaders) < _FEWEST_LOADERS:
            return
        if not self.is_active:
            self._routes.clear()
        feeds = frozenset(fed)
        for index, task in enumerate(itertools.chain(consumers, loaders)):
            if (group := groups[id(task)]) and task.state not in _ENDED:
                self._routes.setdefault(group, set()).add(self._route_of(task))
                if index < len(consumers):
                    self.consumers.setdefault(id(task), group)
                elif id(task) not in self.loaders:
                    self._enlist(task, group, feeds)
                if task.state in _READY:  # Dask has gone on with a large graph meanwhile
                    self.transition(task, task.state)
            yield

    def is_loader(self, task: TaskState) -> bool:
        return id(task) in self.loaders

    def is_throttled(self, task: TaskState) -> bool:
        return id(task) in self.loaders and id(task) not in self._admitted

    def throttled_in(self, task: TaskState) -> LoaderQueue | None:
        return None if id(task) in self._admitted else self.loaders.get(id(task))

    def waits_for_consumers(self, queue: LoaderQueue) -> bool:
        """Whether more workers of the queue's own group would not start its tasks any sooner."""
        return any(self._is_congested(queue.job, group) for group in queue.feeds)

    def transition(self, task: TaskState, finish: str) -> None:
        if id(task) in self.consumers:
            self._consumer_moved(task, finish)
        elif id(task) in self.loaders:
            self._loader_moved(task, finish)
        else:
            return
        if not self._is_release_due and finish not in ("waiting", "processing"):
            self._is_release_due = True
            self._slices.start_soon("release", self._release)

    def job_changed(self, task: TaskState) -> None:
        if queue := self.throttled_in(task):
            self._strike_off(task)
            self._enlist(task, queue.group, queue.feeds)
            if task.state == "no-worker":
                self.transition(task, task.state)
                self._on_admitted(task)

    def release(self) -> None:
        if self._queues:
            self._slices.start("release", self._release)

    def _release(self) -> Work:
        self._is_release_due = False
        for queue in list(self._queues.values()):
            # As in Dask's own queue: a little more than can run, so that no thread waits for a round trip.
            slots = max(math.ceil(1.1 * self._size(queue.group)[1]), 2)
            room = 0 if self.waits_for_consumers(queue) else slots - queue.admitted
            while queue.throttled and room > 0:
                task = heapq.heappop(queue.throttled)[-1]
                if self.throttled_in(task) is queue and task.state == "no-worker":
                    self._admitted.add(id(task))
                    queue.admitted += 1
                    room -= 1
                    self._on_admitted(task)
                    placement.place(self._scheduler, task)
                yield

    def _enlist(self, task: TaskState, group: str, feeds: frozenset[str]) -> None:
        if (key := (job_of(task), group, feeds)) not in self._queues:
            self._queues[key] = LoaderQueue(*key)
        self.loaders[id(task)] = self._queues[key]
        self._queues[key].unfinished += 1

    def _strike_off(self, task: TaskState) -> None:
        queue = self.loaders.pop(id(task))
        queue.unfinished -= 1
        if not queue.unfinished:
            del self._queues[queue.job, queue.group, queue.feeds]
        if id(task) in self._admitted:
            self._admitted.remove(id(task))
            queue.admitted -= 1

    def _loader_moved(self, task: TaskState, finish: str) -> None:
        if finish == "no-worker" and (queue := self.throttled_in(task)):
            heapq.heappush(queue.throttled, (scheduler_ops.priority(task), next(self._order), task))
        elif finish not in (*_READY, "waiting"):
            self._strike_off(task)

    def _consumer_moved(self, task: TaskState, finish: str) -> None:
        group = self.consumers[id(task)]
        if finish in _READY and id(task) not in self._backlog:
            # An input that many tasks share is no part of the backlog.
            size = sum(source.nbytes // len(source.dependents) for source in task.dependencies)
            self._backlog[id(task)] = (job := job_of(task)), size
            self._backlog_bytes[job, group] += size
            self._backlog_tasks[job, group] += 1
        elif finish not in _READY and id(task) in self._backlog:
            job, size = self._backlog.pop(id(task))
            self._backlog_bytes[job, group] -= size
            self._backlog_tasks[job, group] -= 1
            if not self._backlog_tasks[job, group]:
                del self._backlog_bytes[job, group], self._backlog_tasks[job, group]
        if finish in _ENDED:
            del self.consumers[id(task)]
            if id(task) in self.loaders:  # of a later graph
                self._loader_moved(task, finish)

    def _size(self, group: str) -> tuple[int, int]:
        """The workers and threads that may run the group's tasks just now, a fallback's included."""
        routes = self._routes.get(group, ())
        return self._pools.size({name for route in routes for name in self._open_groups(route)})

    def _is_congested(self, job: int, group: str) -> bool:
        workers, threads = self._size(group)
        has_enough_to_do = self._backlog_tasks[job, group] > max(threads + workers, 2)
        return has_enough_to_do and self._backlog_bytes[job, group] > BUDGET_BYTES * max(workers, 1)


def _first_in_chains(
    consumers: Iterable[TaskState], new: Collection[int]
) -> Generator[None, None, list[TaskState]]:
    def own_inputs(task: TaskState) -> list[TaskState]:
        return [
            one for one in task.dependencies if id(one) in new and len(one.dependents) <= _MOST_DEPENDENTS
        ]

    first, seen, pending = [], set(), []
    for consumer in consumers:
        seen.add(id(consumer))
        pending += own_inputs(consumer)
        yield
    while pending:
        if id(task := pending.pop()) not in seen:
            seen.add(id(task))
            pending += (inputs := own_inputs(task))
            # Throttling a result that the user keeps anyway would save nothing.
            if not inputs and not task.who_wants and not task.actor:
                first.append(task)
        yield
    return first
