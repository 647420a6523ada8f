"""Which jobs each task is for, and when a job is over."""

import itertools
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

from distributed import Scheduler

from daskstack.agent.dask_internals.by_job import NO_JOB, job_of

_UNFINISHED = ("waiting", "queued", "no-worker", "processing")
# The client through which a worker's tasks submit others. It serves every job.
_WORKERS_CLIENT = "Client-worker-"


@dataclass(eq=False)
class Job:
    client: str
    is_connected: bool = True
    # Its tasks' priorities end with this.
    number: int = NO_JOB
    # Those of its tasks that the scheduler still knows.
    keys: set[Any] = field(default_factory=set)
    # The tasks that were unfinished at the last search.
    awaited: list[Any] = field(default_factory=list)


class Owners:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self.connected: dict[str, Job] = {}
        self._numbers = itertools.count(NO_JOB + 1)
        # Several, since Dask runs a task once for all who submit the same key.
        self._by_key: dict[Any, tuple[Job, ...]] = {}

    def client_joined(self, client: str) -> None:
        if not client.startswith(_WORKERS_CLIENT):
            self.connected[client] = Job(client, number=next(self._numbers))

    def client_left(self, client: str) -> None:
        if job := self.connected.pop(client, None):
            job.is_connected = False

    def submitted(self, client: str, parent: Any, keys: Iterable[Any]) -> None:
        """`parent` is the key of the task that submitted these, if one did."""
        own = (self.connected[client],) if client in self.connected else ()
        if not (jobs := self.of(parent) or own):
            return
        new = self._scheduler.tasks.keys() & keys
        shared = {
            key: (*(job for job in self._by_key[key] if job.is_connected and job not in jobs), *jobs)
            for key in self._by_key.keys() & new
        }
        self._by_key |= dict.fromkeys(new, jobs) | shared
        for job in jobs:
            job.keys |= new

    def forget(self, key: Any) -> None:
        for job in self._by_key.pop(key, ()):
            job.keys.discard(key)

    def of(self, key: Any) -> tuple[Job, ...]:
        return self._by_key.get(key, ())

    def in_turn_of(self, key: Any) -> Job | None:
        """Which of a task's jobs it waits with, and is charged to."""
        if (task := self._scheduler.tasks.get(key)) is None:
            return None
        return next((job for job in self.of(key) if job.number == job_of(task)), None)

    def at_work(self) -> set[Job]:
        """The jobs that are connected or have a task on a worker."""
        assigned = (task.key for worker in self._scheduler.workers.values() for task in worker.processing)
        return {*self.connected.values(), *(job for key in assigned for job in self.of(key))}

    def is_over(self, job: Job) -> bool:
        """Its tasks can outlast its client, by `fire_and_forget` or as a published dataset."""
        return not job.is_connected and not self.has_work(job)

    def has_work(self, job: Job) -> bool:
        while job.awaited and not self._is_unfinished(job.awaited[-1]):
            job.awaited.pop()
        job.awaited = job.awaited or list(filter(self._is_unfinished, job.keys))
        return bool(job.awaited)

    def _is_unfinished(self, key: Any) -> bool:
        task = self._scheduler.tasks.get(key)
        return task is not None and task.state in _UNFINISHED
