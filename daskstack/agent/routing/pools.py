"""Each group's running workers, kept so that placing a task need not look at all of them."""

import itertools
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from typing import NamedTuple

from distributed import Scheduler
from distributed.scheduler import WorkerState

from daskstack.agent.instances.registry import group_of
from daskstack.agent.reservations.members import assign, reservation_of
from daskstack.agent.routing.routes import Resources
from daskstack.protocol.reservations import group_in

# None stands for the workers that somebody started by hand. A reservation counts as a group of its own.
Groups = tuple[str | None, ...]

_MOST_SELECTIONS = 256
_SHORTLIST_PER_GROUP = 3


class _Selection(NamedTuple):
    workers: set[WorkerState]
    # Copies of Dask's tables of the resources asked for. Those change without notice.
    tables: list[dict[str, float]]


class _Pool:
    def __init__(self) -> None:
        self.workers: set[WorkerState] = set()
        self.threads = 0
        # By their number of tasks, and then by how long they have had that number.
        self.by_tasks: dict[int, dict[str, WorkerState]] = {}

    def enter(self, worker: WorkerState, tasks: int) -> None:
        self.by_tasks.setdefault(tasks, {})[worker.address] = worker

    def leave(self, worker: WorkerState, tasks: int) -> None:
        del self.by_tasks[tasks][worker.address]
        if not self.by_tasks[tasks]:
            del self.by_tasks[tasks]

    def least_busy_first(self) -> Iterator[WorkerState]:
        for tasks in sorted(self.by_tasks):
            yield from self.by_tasks[tasks].values()


class Pools:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._pools: dict[str | None, _Pool] = defaultdict(_Pool)
        # Each running worker's pool, and the number of tasks under which it is listed there.
        self._listed: dict[str, tuple[_Pool, int]] = {}
        self._selections: dict[tuple[Groups, Resources, frozenset[str]], _Selection] = {}

    def add(self, worker: WorkerState) -> None:
        pool = self._pools[_pool_of(worker)]
        pool.workers.add(worker)
        pool.threads += worker.nthreads
        pool.enter(worker, tasks := _tasks_on(worker))
        self._listed[worker.address] = pool, tasks
        self._selections.clear()

    def remove(self, worker: WorkerState) -> None:
        pool, tasks = self._listed.pop(worker.address)
        pool.workers.remove(worker)
        pool.threads -= worker.nthreads
        pool.leave(worker, tasks)
        if not pool.workers:
            del self._pools[_pool_of(worker)]
        self._selections.clear()

    def set_aside(self, worker: WorkerState, reservation: str | None) -> None:
        if is_running := worker in self._scheduler.running:
            self.remove(worker)
        assign(worker, reservation)
        if is_running:
            self.add(worker)

    def note_load(self, worker: WorkerState) -> None:
        if (listed := self._listed.get(worker.address)) and listed[1] != (tasks := _tasks_on(worker)):
            pool, before = listed
            pool.leave(worker, before)
            pool.enter(worker, tasks)
            self._listed[worker.address] = pool, tasks

    def size(self, groups: Collection[str]) -> tuple[int, int]:
        """The groups' workers and threads. A reservation that has ended stands for its group."""
        names = (name if name in self._pools else group_in(name) for name in groups)
        pools = [self._pools[name] for name in names if name in self._pools]
        return sum(len(pool.workers) for pool in pools), sum(pool.threads for pool in pools)

    def select(self, groups: Groups, resources: Resources, named: frozenset[str]) -> set[WorkerState]:
        """The workers of these groups or addresses that offer the resources. Do not change the set."""
        tables = [self._scheduler.resources.get(name, {}) for name, _ in resources] if resources else []
        selection = self._selections.get(key := (groups, resources, named))
        if selection is None or selection.tables != tables:
            workers = set(self._at(named)).union(*(self._pools[group].workers for group in groups))
            for (_, amount), table in zip(resources, tables, strict=True):
                workers = {one for one in workers if table.get(one.address, -1) >= amount}
            if len(self._selections) >= _MOST_SELECTIONS:
                self._selections.clear()
            selection = self._selections[key] = _Selection(workers, [dict(table) for table in tables])
        return selection.workers

    def shortlist(self, groups: Groups, named: frozenset[str], among: set[WorkerState]) -> list[WorkerState]:
        """A few of each group's workers with the fewest tasks, and those named."""
        chosen = [worker for worker in self._at(named) if worker in among]
        for group in groups:
            fitting = filter(among.__contains__, self._pools[group].least_busy_first())
            chosen += itertools.islice(fitting, _SHORTLIST_PER_GROUP)
        return chosen

    def _at(self, addresses: Iterable[str]) -> list[WorkerState]:
        named = (self._scheduler.workers[address] for address in addresses if address in self._listed)
        return [worker for worker in named if not reservation_of(worker)]


def _pool_of(worker: WorkerState) -> str | None:
    return reservation_of(worker) or group_of(worker)


def _tasks_on(worker: WorkerState) -> int:
    return len(worker.processing) - len(worker.long_running)
