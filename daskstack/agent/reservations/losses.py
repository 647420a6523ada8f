"""Reports the workers that a reservation loses, and fails the tasks that cannot do without them."""

import itertools
from collections import OrderedDict

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from daskstack.agent.instances.record import InstanceRecord, State
from daskstack.agent.instances.registry import DELETED
from daskstack.agent.news import News
from daskstack.agent.reservations.book import Reservation, Reservations
from daskstack.agent.routing.router import Router
from daskstack.agent.scaling.task_index import TaskIndex
from daskstack.errors import WorkerLostError
from daskstack.protocol.constants import MOST_WORKERS
from daskstack.protocol.endings import what_happened
from daskstack.protocol.reservations import RESERVATION
from daskstack.protocol.units import Ending

# Of each kind of task. The rest take their turn when these have gone.
_MOST_TASKS_READ = 500


class Losses:
    def __init__(
        self, scheduler: Scheduler, router: Router, tasks: TaskIndex, book: Reservations, news: News
    ) -> None:
        self._scheduler, self._router, self._tasks = scheduler, router, tasks
        self._book, self._news = book, news
        # By address. A block's tasks may outlast it, so this does too.
        self._lost: OrderedDict[str, tuple[Reservation, InstanceRecord]] = OrderedDict()

    def look(self, one: Reservation) -> None:
        """A worker that is being emptied takes no more tasks, so it is lost from then on."""
        for worker, record in list(one.members.items()):
            if record.is_doomed or record.state is State.TERMINATING:
                self._lose(one, worker, "was told to stop, as when its node is drained or preempted")
            elif record.state is State.REPLACING and record.fault:
                self._lose(one, worker, f"must restart, since it {record.fault.text}")
            elif self._scheduler.workers.get(worker.address) is not worker:
                self._lose(one, worker, "died")

    def instance_ended(self, record: InstanceRecord, ending: Ending) -> None:
        """The controller knows the cause, a moment before or after Dask misses the worker."""
        for one in self._book.begun() if ending.reason != DELETED else ():
            for worker in [worker for worker, its in one.members.items() if its is record]:
                self._lose(one, worker, what_happened(ending))
            if one.losses.get(record) == _sentence(record, "died"):
                one.losses[record] = _sentence(record, what_happened(ending))

    def fail_tasks(self) -> None:
        for kind, tasks in self._tasks.unplaced() if self._lost else ():
            one = self._book.by_name.get(kind.shared.route.reservation or "")
            if kind.pinned_to is not None:
                for task in list(itertools.islice(tasks, _MOST_TASKS_READ)):
                    self._fail_if_stranded(task)
            elif one and not one.members:
                error = WorkerLostError(
                    f"The reservation has no worker left. {' '.join(one.losses.values())}"
                )
                self._router.fail(("lost", kind), list(tasks), error)

    def remaining(self, workers: list[str] | None) -> list[str] | None:
        """Of the workers that a scatter names, those that no reservation has lost."""
        if not workers or self._lost.keys().isdisjoint(workers):
            return workers
        if left := [name for name in workers if name not in self._lost]:
            return left
        one, record = self._lost[workers[0]]
        raise WorkerLostError(f"Cannot scatter to {workers[0]}. {one.losses[record]}")

    def _fail_if_stranded(self, task: TaskState) -> None:
        named = task.worker_restrictions or set()
        is_strict = named and not task.loose_restrictions and not task.host_restrictions
        if is_strict and RESERVATION in (task.annotations or ()) and named <= self._lost.keys():
            one, record = self._lost[address := min(named)]
            error = WorkerLostError(f"The task {task.key!r} needs {address}. {one.losses[record]}")
            self._router.fail(("lost", task.key), [task], error)

    def _lose(self, one: Reservation, worker: WorkerState, cause: str) -> None:
        record = one.members.pop(worker)
        self._router.pools.set_aside(worker, None)
        self._router.reconsider()
        self._lost[worker.address] = one, record
        if len(self._lost) > MOST_WORKERS:
            self._lost.popitem(last=False)
        if record not in one.losses:
            one.losses[record] = _sentence(record, cause)
            self._news.repeat(f"{one.group}: {one.losses[record]} It is not replaced.", [one.request.client])


def _sentence(record: InstanceRecord, cause: str) -> str:
    return f"The reserved worker {record.name} {cause}."
