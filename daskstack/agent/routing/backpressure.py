"""Throttles loaders while a slower group has a backlog of their results to get through.

A loader is the first task of a chain, and a consumer is a task with an input from another group. Loaders
are throttled only while a ready consumer has yet to run. No consumer is throttled, so nothing deadlocks.
"""

import asyncio
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.instances.registry import Registry
from daskstack.agent.routing.routes import Route

# A consuming worker may have this much input, or what it is running and the next task's if that is more.
BUDGET_BYTES = 8 * 2**20
# A task with more dependents than this is shared, like an open dataset, and no part of any one chain.
_MOST_DEPENDENTS = 16
_FEWEST_LOADERS = 8
_READY = ("no-worker", "queued", "processing")


@dataclass
class _Queue:
    """The loaders of one group that feed the same other groups."""

    group: str
    feeds: frozenset[str]
    throttled: list[tuple[tuple[float, ...], int, TaskState]] = field(default_factory=list)
    admitted: int = 0


class Backpressure:
    """Each task counts towards the first group of its route, whichever group ends up running it."""

    def __init__(
        self,
        scheduler: Scheduler,
        registry: Registry,
        route_of: Callable[[TaskState], Route],
        open_groups: Callable[[Route], tuple[str, ...]],
    ) -> None:
        self._scheduler, self._registry = scheduler, registry
        self._route_of, self._open_groups = route_of, open_groups
        # The routes of loaders and consumers, by their first group.
        self._routes: dict[str, set[Route]] = {}
        self._queues: dict[tuple[str, frozenset[str]], _Queue] = {}
        self.loaders: dict[TaskState, _Queue] = {}
        self._admitted: set[TaskState] = set()
        self.consumers: dict[TaskState, str] = {}
        # The consumers that are ready, each with the bytes of its inputs.
        self._backlog: dict[TaskState, int] = {}
        self._backlog_bytes: Counter[str] = Counter()
        self._backlog_tasks: Counter[str] = Counter()
        self._order = itertools.count()
        self._is_release_due = False

    @property
    def is_active(self) -> bool:
        return bool(self.loaders or self.consumers)

    def watch(self, tasks: Collection[TaskState]) -> None:
        """Find a new graph's consumers, and the loaders that feed them."""
        groups = {task: next(iter(self._route_of(task).groups), None) for task in tasks}
        consumers = {
            task: group
            for task, group in groups.items()
            if group and any(groups.get(source, group) != group for source in task.dependencies)
        }
        loaders = _first_in_chains(consumers, groups)
        if len(loaders) < _FEWEST_LOADERS:
            return
        if not self.is_active:
            self._routes.clear()
        for task in (*loaders, *consumers):
            if group := groups[task]:
                self._routes.setdefault(group, set()).add(self._route_of(task))
        self.consumers |= consumers
        feeds = frozenset(consumers.values())
        for task in loaders:
            if group := groups[task]:
                self.loaders[task] = self._queues.setdefault((group, feeds), _Queue(group, feeds))

    def is_throttled(self, task: TaskState) -> bool:
        return bool(self.loaders) and task in self.loaders and task not in self._admitted

    def waits_for_consumers(self, task: TaskState) -> bool:
        """Whether more workers of the task's own group would not start it any sooner."""
        return self.is_throttled(task) and any(map(self._is_congested, self.loaders[task].feeds))

    def transition(self, task: TaskState, finish: str) -> None:
        if task in self.consumers:
            self._consumer_moved(task, finish)
        elif task not in self.loaders:
            return
        elif finish == "no-worker" and task not in self._admitted:
            heapq.heappush(
                self.loaders[task].throttled, (scheduler_ops.priority(task), next(self._order), task)
            )
        elif finish not in (*_READY, "waiting"):
            queue = self.loaders.pop(task)
            if task in self._admitted:
                self._admitted.remove(task)
                queue.admitted -= 1
        if not self._is_release_due and finish not in ("waiting", "processing"):
            self._is_release_due = True
            asyncio.get_running_loop().call_soon(self.release)

    def release(self) -> None:
        self._is_release_due = False
        released = []
        for key, queue in list(self._queues.items()):
            threads = sum(worker.nthreads for worker in self._workers(queue.group))
            # As in Dask's own queue: a little more than can run, so that no thread waits for a round trip.
            slots = max(math.ceil(1.1 * threads), 2) if not any(map(self._is_congested, queue.feeds)) else 0
            while queue.throttled and queue.admitted < slots:
                task = heapq.heappop(queue.throttled)[-1]
                if (
                    self.loaders.get(task) is queue
                    and task.state == "no-worker"
                    and task not in self._admitted
                ):
                    self._admitted.add(task)
                    queue.admitted += 1
                    released.append(task)
            if not self.loaders:
                del self._queues[key]
        scheduler_ops.place(self._scheduler, released)

    def _consumer_moved(self, task: TaskState, finish: str) -> None:
        group = self.consumers[task]
        if finish in _READY and task not in self._backlog:
            # An input that many tasks share is no part of the backlog.
            self._backlog[task] = sum(source.nbytes // len(source.dependents) for source in task.dependencies)
            self._backlog_bytes[group] += self._backlog[task]
            self._backlog_tasks[group] += 1
        elif finish not in _READY and task in self._backlog:
            self._backlog_bytes[group] -= self._backlog.pop(task)
            self._backlog_tasks[group] -= 1
        if finish in ("memory", "erred", "forgotten"):
            del self.consumers[task]

    def _workers(self, group: str) -> list[WorkerState]:
        """Those that may run the group's loaders or consumers just now, a fallback's included."""
        groups = {name for route in self._routes.get(group, ()) for name in self._open_groups(route)}
        return [worker for name in groups for worker in self._registry.workers[name]]

    def _is_congested(self, group: str) -> bool:
        workers = self._workers(group)
        threads = sum(worker.nthreads for worker in workers)
        has_enough_to_do = self._backlog_tasks[group] > max(threads + len(workers), 2)
        return has_enough_to_do and self._backlog_bytes[group] > BUDGET_BYTES * max(len(workers), 1)


def _first_in_chains(consumers: Collection[TaskState], new: Collection[TaskState]) -> list[TaskState]:
    def own_inputs(task: TaskState) -> list[TaskState]:
        return [one for one in task.dependencies if one in new and len(one.dependents) <= _MOST_DEPENDENTS]

    first, seen = [], set(consumers)
    pending = [source for consumer in consumers for source in own_inputs(consumer)]
    while pending:
        if (task := pending.pop()) not in seen:
            seen.add(task)
            pending += (inputs := own_inputs(task))
            # Throttling a result that the user keeps anyway would save nothing.
            if not inputs and not task.who_wants and not task.actor:
                first.append(task)
    return first
