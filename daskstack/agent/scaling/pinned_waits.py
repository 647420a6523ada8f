"""Explains and ends the waits of tasks that insist on particular workers, which no scaling can help."""

import itertools

from distributed import Scheduler
from distributed.scheduler import TaskState

from daskstack.agent.dask_internals import restrictions, scheduler_ops
from daskstack.agent.instances.registry import Registry
from daskstack.agent.news import News
from daskstack.agent.reservations.members import reservation_of
from daskstack.agent.routing.router import Router
from daskstack.agent.scaling.task_index import TaskIndex
from daskstack.agent.scaling.wait_reasons import Narrator
from daskstack.errors import RoutingError, WorkerStartError, count

# A worker that restarts has a new address, so only one that is started by hand could still come.
ABSENT_SECONDS = 60
_MOST_NAMES = 3
# Of each kind of task. The rest take their turn when these have gone.
_MOST_TASKS_READ = 500


class PinnedWaits:
    def __init__(
        self, scheduler: Scheduler, registry: Registry, router: Router, tasks: TaskIndex, news: News
    ) -> None:
        self._scheduler, self._registry, self._router = scheduler, registry, router
        self._tasks, self._news = tasks, news
        self._since: dict[TaskState, float] = {}
        self._narrator = Narrator()

    def step(self, now: float) -> None:
        pinned = [tasks for kind, tasks in self._tasks.unplaced() if kind.pinned_to is not None]
        oldest = (task for tasks in pinned for task in itertools.islice(tasks, _MOST_TASKS_READ))
        self._since = {task: self._since.get(task, now) for task in oldest}
        reason = self._reason(next(iter(self._since))) if self._since else None
        if self._narrator.should_tell(reason, now):
            self._news.tell(f"{count(sum(map(len, pinned)), 'task')} waiting for {reason}")
        for task, since in self._since.items():
            if task.loose_restrictions:
                # It may run anywhere, but would start no worker while it names one.
                restrictions.unpin(task)
                self._router.on_change(task)
            elif now - since >= ABSENT_SECONDS and (error := self._failure(task, now - since)):
                scheduler_ops.fail(self._scheduler, [task], error)

    def _failure(self, task: TaskState, seconds: float) -> Exception | None:
        waited = f"The task {task.key!r} waited {seconds:.0f} s for {self._reason(task)}."
        if not (present := self._present(task)):
            return RoutingError(
                f"{waited} A worker that restarts has a new address, so name its group instead."
            )
        if self._is_kept_out(task):
            return None
        records = filter(None, map(self._registry.record_at, present))
        shapes = self._registry.shapes
        limits = [shapes[one.group].start_timeout for one in records if one.group in shapes]
        is_working = any(self._scheduler.workers[address].executing for address in present)
        return WorkerStartError(waited) if limits and seconds >= max(limits) and not is_working else None

    def _reason(self, task: TaskState) -> str:
        names = sorted({*(task.worker_restrictions or ()), *(task.host_restrictions or ())})
        state = "cannot take it" if self._present(task) else "is not connected"
        if self._is_kept_out(task):
            state = "another job has reserved"
        return f"the worker {' or '.join(names[:_MOST_NAMES])}, which {state}"

    def _is_kept_out(self, task: TaskState) -> bool:
        workers = (self._scheduler.workers[address] for address in self._present(task))
        own = self._router.route(task).reservation
        return any(reservation_of(one) not in (None, own) for one in workers)

    def _present(self, task: TaskState) -> list[str]:
        hosts = (self._scheduler.host_info.get(host, {}) for host in task.host_restrictions or ())
        named = itertools.chain(task.worker_restrictions or (), *(one.get("addresses", ()) for one in hosts))
        return [address for address in named if address in self._scheduler.workers]
