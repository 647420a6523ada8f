"""Makes a scheduler keep its queue, and each worker's list of tasks, by job."""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.dask_internals.by_job import ByJob, job_of, rank, set_job

# A worker's room for a job is judged by this many times as many of the job's tasks as would fill it.
_LOOK_BACK = 8


class _Processing(set[TaskState]):
    """Dask changes a worker's tasks through these two methods alone, also when it steals one."""

    def __init__(self, totals: Counter[int]) -> None:
        self._totals = totals
        self.by_job: dict[int, dict[int, TaskState]] = {}
        # The jobs that were found to have no room here for a task of `full_rank`, and have lost none since.
        self.full: set[int] = set()
        self.full_rank = 0.0

    def add(self, task: TaskState) -> None:
        set.add(self, task)
        self.by_job.setdefault(job := job_of(task), {})[id(task)] = task
        self._totals[job] += 1

    def remove(self, task: TaskState) -> None:
        set.remove(self, task)
        own = self.by_job[job := job_of(task)]
        del own[id(task)]
        if not own:
            del self.by_job[job]
        self.full.discard(job)
        self._totals[job] -= 1
        if not self._totals[job]:
            self._totals.pop(job)


class JobQueues:
    def __init__(self, scheduler: Scheduler, on_new_first: Callable[[], None]) -> None:
        """`on_new_first` is called when a task joins the queue ahead of all its job's others."""
        self._scheduler = scheduler
        self.queued = ByJob(on_new_first)
        # How many tasks each job has on workers. Do not change it.
        self.assigned: Counter[int] = Counter()
        self._chosen: WorkerState | None = None

    def install(self, slots_opened: Callable[[Iterable[WorkerState]], None]) -> None:
        """While tasks are queued, `slots_opened` gets the workers that Dask has just looked at and filled."""
        scheduler, queued = self._scheduler, self.queued
        patched: Any = scheduler
        check, fill = scheduler.check_idle_saturated, scheduler.stimulus_queue_slots_maybe_opened
        decide = scheduler.decide_worker_rootish_queuing_enabled
        changed: dict[str, WorkerState] = {}

        def check_and_note(ws: WorkerState, occ: float = -1.0) -> None:
            check(ws, occ)
            if type(ws.processing) is set:  # it is joining
                self._index(ws)
            if queued.counts:
                changed[ws.address] = ws

        def fill_and_tell(*, stimulus_id: str) -> None:
            fill(stimulus_id=stimulus_id)
            if changed:
                if self.is_contended:
                    slots_opened(list(changed.values()))
                changed.clear()

        patched.queued = queued
        patched.check_idle_saturated = check_and_note
        patched.stimulus_queue_slots_maybe_opened = fill_and_tell
        patched.decide_worker_rootish_queuing_enabled = lambda: self._chosen or decide()

    def _index(self, worker: WorkerState) -> _Processing:
        if not isinstance(worker.processing, _Processing):
            before, worker.processing = worker.processing, _Processing(self.assigned)
            for task in before:
                worker.processing.add(task)
        return worker.processing

    @property
    def is_contended(self) -> bool:
        """Whether more than one job has tasks that are queued or on workers."""
        queued, assigned = self.queued.counts.keys(), self.assigned.keys()
        return len(queued) > 1 or len(assigned) > 1 or bool(queued and assigned and queued != assigned)

    def backlog(self, job: int) -> int:
        return self.queued.counts.get(job, 0) + self.assigned[job]

    def tasks_on(self, worker: WorkerState) -> Mapping[int, dict[int, TaskState]]:
        """By job, and then by `id` in the order of their arrival. Do not change it."""
        return self._index(worker).by_job

    def load(self, worker: WorkerState, job: int) -> int:
        """The job's tasks that have a thread of the worker or wait for one."""
        seceded = sum(job_of(task) == job for task in worker.long_running) if worker.long_running else 0
        return len(self.tasks_on(worker).get(job, ())) - seceded

    def has_room(self, worker: WorkerState, task: TaskState) -> bool:
        """By Dask's rule for root tasks, but counting only the job's own tasks that would run before this."""
        slots = max(math.ceil(self._scheduler.WORKER_SATURATION * worker.nthreads), 1)
        own = reversed(self.tasks_on(worker).get(job_of(task), {}).values())
        latest = itertools.islice((one for one in own if one not in worker.long_running), _LOOK_BACK * slots)
        own_rank = rank(task)
        return sum(rank(one) <= own_rank for one in latest) < slots

    def fill(self, worker: WorkerState) -> None:
        """Send a worker every job's queued tasks of the highest priority, as far as it has room for each."""
        if not (queued := self.queued):
            return
        tasks, best = self._index(worker), rank(queued.peek())
        # A task that secedes makes room without leaving.
        if tasks.full_rank != best or worker.long_running:
            tasks.full, tasks.full_rank = set(), best
        for job in list(itertools.filterfalse(tasks.full.__contains__, queued.counts)):
            while (task := queued.first_of(job)) and rank(task) == best:
                if not self.has_room(worker, task):
                    tasks.full.add(job)
                    break
                self.send(task, worker)

    def send(self, task: TaskState, worker: WorkerState) -> None:
        """Give a queued task to a worker that Dask counts as full."""
        self._chosen = worker
        try:
            rest = self._scheduler.transition(task.key, "processing", scheduler_ops.stimulus())
        finally:
            self._chosen = None
        self._scheduler.transitions(rest, scheduler_ops.stimulus())

    def hand_over(self, task: TaskState, job: int) -> None:
        """Make a task wait among another job's, wherever it waits."""
        worker = task.processing_on
        place: Any = worker.processing if worker else self.queued
        if is_listed := task in place:
            place.remove(task)
        set_job(task, job)
        if is_listed:
            place.add(task)
        if worker:
            # A worker learns a priority only when it is sent the task.
            scheduler_ops.offer(self._scheduler, task, worker)


def watch_priorities(scheduler: Scheduler, number: Callable[[str, Any, Collection[TaskState]], None]) -> None:
    """`number` gets a graph's client, submitting task and tasks, before any of them is given a worker."""
    patched: Any = scheduler
    create, set_priorities = patched._create_taskstate_from_graph, patched._set_priorities
    client = ""

    def note_and_create(**graph: Any) -> Any:
        nonlocal client
        client = graph["client"]
        return create(**graph)

    def set_and_tell(**graph: Any) -> None:
        set_priorities(**graph)
        number(client, graph["submitting_task"], graph["tasks"])

    patched._create_taskstate_from_graph, patched._set_priorities = note_and_create, set_and_tell


def transfer_seconds(scheduler: Scheduler, task: TaskState, worker: WorkerState) -> float:
    return scheduler.get_comm_cost(task, worker)
