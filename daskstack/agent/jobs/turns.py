"""Fair turns between the jobs of one scheduler.

Each worker shares its time between the jobs that have tasks on it: see `worker_turns`. So the scheduler has
only to see that every job with a backlog has tasks on every worker that it may use.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from operator import attrgetter
from typing import Any

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from daskstack.agent.dask_internals import job_queues
from daskstack.agent.dask_internals.by_job import NO_JOB, number_new, rank
from daskstack.agent.instances.registry import Registry
from daskstack.agent.jobs.owners import Job, Owners
from daskstack.agent.jobs.spread import spread
from daskstack.agent.routing.router import Router
from daskstack.agent.routing.slices import Work


class Turns:
    def __init__(self, scheduler: Scheduler, registry: Registry, router: Router, owners: Owners) -> None:
        self._scheduler, self._registry = scheduler, registry
        self._router, self._owners = router, owners
        self._queues = job_queues.JobQueues(scheduler, self._feed_soon)

    def install(self) -> None:
        self._queues.install(self._feed)
        job_queues.watch_priorities(self._scheduler, self._number)

    def step(self) -> None:
        if self._queues.is_contended:
            self._feed_soon()
            self._router.slices.start("spread", lambda: spread(self._scheduler, self._registry, self._queues))

    def _number(self, client: str, parent: Any, tasks: Collection[TaskState]) -> None:
        owners = self._owners
        job = owners.in_turn_of(parent) or next(iter(owners.of(parent)), owners.connected.get(client))
        # Ranks start in Dask's order on every worker. By turns, two trainings could each get half of theirs.
        number_new(ranks := self._ranks(tasks), NO_JOB)
        for task in number_new(tasks, job.number if job else NO_JOB):
            if job and task not in ranks and self._takes_over(job, task, len(tasks)):
                self._queues.hand_over(task, job.number)
                self._router.backpressure.job_changed(task)

    def _ranks(self, tasks: Iterable[TaskState]) -> set[TaskState]:
        """The tasks that are each their graph's only one for a certain worker, as those of a training are."""
        pinned: dict[str, list[TaskState]] = defaultdict(list)
        for task in filter(attrgetter("worker_restrictions"), tasks):
            if len(named := task.worker_restrictions or set()) == 1:
                pinned[min(named)].append(task)
        return {own[0] for name, own in pinned.items() if len(own) == 1 and name in self._scheduler.workers}

    def _takes_over(self, job: Job, task: TaskState, graph_size: int) -> bool:
        """A task that two jobs want waits with the one that should get to it much sooner."""
        if task.state in ("memory", "erred"):
            return False
        if task.state == "released" or (holder := self._owners.in_turn_of(task.key)) is None:
            return True
        backlog = self._queues.backlog
        return (
            2 * graph_size <= len(holder.keys) and backlog(job.number) <= backlog(holder.number) + graph_size
        )

    def _feed_soon(self) -> None:
        if self._queues.is_contended:
            self._router.slices.start_soon("turns", self._feed_all)

    def _feed_all(self) -> Work:
        scheduler, queues = self._scheduler, self._queues
        for job in list(queues.queued.counts):
            # The least busy workers first, so that a few tasks do not all wait for the same one.
            while task := self._next_of(job):
                least_busy = self._router.default_shortlist(scheduler.running)
                if not (with_room := [worker for worker in least_busy if queues.has_room(worker, task)]):
                    break
                queues.send(task, min(with_room, key=lambda worker: queues.load(worker, job)))
                yield
        for worker in list(scheduler.running) if queues.queued else ():
            self._feed([worker])
            yield

    def _feed(self, workers: Iterable[WorkerState]) -> None:
        """Dask queues root tasks while workers are full. Here a worker is full only of a job's own tasks."""
        for worker in workers:
            if worker in self._scheduler.running and self._router.serves_default(worker):
                self._queues.fill(worker)

    def _next_of(self, job: int) -> TaskState | None:
        """None while another job has a queued task of higher priority."""
        queued = self._queues.queued
        task: TaskState | None = queued.first_of(job)
        return task if task and rank(task) == rank(queued.peek()) else None
