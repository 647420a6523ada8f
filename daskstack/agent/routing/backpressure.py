"""Holds loaders back while a slower group has a pile of their results to get through.

Only the first tasks of a chain are ever held, and only while a consumer that is ready has yet to
run. No consumer is held, so every hold ends.
"""

import asyncio
import heapq
import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from distributed import Scheduler
from distributed.scheduler import TaskState

from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.instances.registry import Fleet

# A consuming worker may have this much input, or what it is running and the next task's if that is more.
BUDGET_BYTES = 8 * 2**20
# A task with more dependents than this is shared, like an open dataset, and no part of any one chain.
_MOST_DEPENDENTS = 16
_FEWEST_LOADERS = 8
_READY = ("no-worker", "queued", "processing")


@dataclass
class _Line:
    """The loaders of one group that feed the same other groups."""

    group: str
    feeds: frozenset[str]
    held: list[tuple[tuple[float, ...], int, TaskState]] = field(default_factory=list)
    admitted: int = 0


class Backpressure:
    def __init__(
        self, scheduler: Scheduler, fleet: Fleet, group_of: Callable[[TaskState], str | None]
    ) -> None:
        self._scheduler, self._fleet, self._group_of = scheduler, fleet, group_of
        self._lines: dict[tuple[str, frozenset[str]], _Line] = {}
        self.loaders: dict[TaskState, _Line] = {}
        self._admitted: set[TaskState] = set()
        # Tasks with an input from another group, and of those that are ready, their inputs' bytes.
        self.consumers: dict[TaskState, str] = {}
        self._pile: dict[TaskState, int] = {}
        self._pile_bytes: Counter[str] = Counter()
        self._pile_tasks: Counter[str] = Counter()
        self._order = itertools.count()
        self._is_release_due = False

    @property
    def is_active(self) -> bool:
        return bool(self.loaders or self.consumers)

    def watch(self, tasks: Collection[TaskState]) -> None:
        """Find the seams between groups in a new graph, and the loaders above them."""
        groups = {task: self._group_of(task) for task in tasks}
        consumers = {
            task: group
            for task, group in groups.items()
            if group and any(groups.get(source, group) != group for source in task.dependencies)
        }
        loaders = _first_in_chains(consumers, groups)
        if len(loaders) < _FEWEST_LOADERS:
            return
        self.consumers |= consumers
        feeds = frozenset(consumers.values())
        for task in loaders:
            if group := groups[task]:
                self.loaders[task] = self._lines.setdefault((group, feeds), _Line(group, feeds))

    def holds(self, task: TaskState) -> bool:
        return bool(self.loaders) and task in self.loaders and task not in self._admitted

    def holds_for_others(self, task: TaskState) -> bool:
        """Whether more workers of the task's own group would not start it any sooner."""
        return self.holds(task) and any(map(self._is_congested, self.loaders[task].feeds))

    def transition(self, task: TaskState, finish: str) -> None:
        if task in self.consumers:
            self._consumer_moved(task, finish)
        elif task not in self.loaders:
            return
        elif finish == "no-worker" and task not in self._admitted:
            heapq.heappush(self.loaders[task].held, (scheduler_ops.priority(task), next(self._order), task))
        elif finish not in (*_READY, "waiting"):
            line = self.loaders.pop(task)
            if task in self._admitted:
                self._admitted.remove(task)
                line.admitted -= 1
        if not self._is_release_due and finish not in ("waiting", "processing"):
            self._is_release_due = True
            asyncio.get_running_loop().call_soon(self.release)

    def release(self) -> None:
        self._is_release_due = False
        released = []
        for key, line in list(self._lines.items()):
            threads = sum(worker.nthreads for worker in self._fleet.workers[line.group])
            # As in Dask's own queue: a little more than can run, so that no thread waits for a round trip.
            slots = max(math.ceil(1.1 * threads), 2) if not any(map(self._is_congested, line.feeds)) else 0
            while line.held and line.admitted < slots:
                task = heapq.heappop(line.held)[-1]
                if (
                    self.loaders.get(task) is line
                    and task.state == "no-worker"
                    and task not in self._admitted
                ):
                    self._admitted.add(task)
                    line.admitted += 1
                    released.append(task)
            if not self.loaders:
                del self._lines[key]
        scheduler_ops.place(self._scheduler, released)

    def _consumer_moved(self, task: TaskState, finish: str) -> None:
        group = self.consumers[task]
        if finish in _READY and task not in self._pile:
            # An input that many tasks share is no part of the pile.
            self._pile[task] = sum(source.nbytes // len(source.dependents) for source in task.dependencies)
            self._pile_bytes[group] += self._pile[task]
            self._pile_tasks[group] += 1
        elif finish not in _READY and task in self._pile:
            self._pile_bytes[group] -= self._pile.pop(task)
            self._pile_tasks[group] -= 1
        if finish in ("memory", "erred", "forgotten"):
            del self.consumers[task]

    def _is_congested(self, group: str) -> bool:
        workers = self._fleet.workers[group]
        threads = sum(worker.nthreads for worker in workers)
        has_enough_to_do = self._pile_tasks[group] > max(threads + len(workers), 2)
        return has_enough_to_do and self._pile_bytes[group] > BUDGET_BYTES * max(len(workers), 1)


def _first_in_chains(consumers: Collection[TaskState], new: Collection[TaskState]) -> list[TaskState]:
    def own_inputs(task: TaskState) -> list[TaskState]:
        return [one for one in task.dependencies if one in new and len(one.dependents) <= _MOST_DEPENDENTS]

    first, seen = [], set(consumers)
    pending = [source for consumer in consumers for source in own_inputs(consumer)]
    while pending:
        if (task := pending.pop()) not in seen:
            seen.add(task)
            pending += (inputs := own_inputs(task))
            # Holding back a result that the user keeps anyway would save nothing.
            if not inputs and not task.who_wants and not task.actor:
                first.append(task)
    return first
