"""In a worker: shares its threads and resources between the jobs that have tasks on it."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from distributed import Worker

from daskstack.agent.clock import Clock
from daskstack.agent.dask_internals.by_job import Task, is_subtask, job_of
from daskstack.agent.dask_internals.worker_queues import WorkerQueues
from daskstack.agent.jobs.time_shares import TimeShares, Want


class WorkerTurns:
    def __init__(self, worker: Worker, clock: Clock) -> None:
        self._clock, self._queues = clock, WorkerQueues(worker, self)
        # While one job is alone, nothing is counted and this is its number.
        self._only_job: int | None = None
        self._shares = TimeShares(clock())
        # Each running task, with what it takes and when it was first seen to run.
        self._running: dict[Task, tuple[Want, float]] = {}
        self._holds: dict[Want, asyncio.TimerHandle] = {}

    def takes_charge(self) -> bool:
        queues, only = self._queues, self._only_job
        if only is not None and {only}.issuperset((*queues.plain.counts, *queues.needy.counts)):
            return False
        self._only_job, now, waiting = None, self._clock(), self._waiting()
        before, self._running = self._running, {}
        for want, began in before.values():
            self._shares.note_run(want.job, now - began)
        for task in queues.running():
            self._running[task] = before.pop(task) if task in before else (_want(task), now)
        for ended, _ in before.values():
            if seconds := self._shares.hold_seconds(ended.job, waiting):
                self._holds[ended] = asyncio.get_running_loop().call_later(seconds, self._give_up, ended)
        self._update(waiting)
        return True

    def choose(self) -> Task | None:
        if not (waiting := self._waiting()):
            return None
        running = self._parts(want for want, _ in self._running.values())
        chosen, kept = self._shares.choose(waiting, self._holds, running, *self._queues.free())
        if chosen is None:
            return None
        own = [hold for hold in self._holds if hold.job == chosen.job]
        for hold in self._holds.keys() - {*kept, *own[1:]}:
            self._holds.pop(hold).cancel()
        self._shares.note_start(chosen.job)
        self._running[waiting[chosen]] = chosen, self._clock()
        return waiting[chosen]

    def has_chosen(self) -> None:
        self._update(self._waiting())
        if len(self._shares.jobs) == 1 and not self._holds:
            (self._only_job,) = self._shares.jobs
            self._shares, self._running = TimeShares(self._clock()), {}

    def _update(self, waiting: dict[Want, Task]) -> None:
        taken = (*(want for want, _ in self._running.values()), *self._holds)
        self._shares.update(self._clock(), self._parts(taken), waiting)

    def _give_up(self, hold: Want) -> None:
        del self._holds[hold]
        self._queues.choose_again()

    def _waiting(self) -> dict[Want, Task]:
        return {_want(task): task for task in (*self._queues.plain.firsts(), *self._queues.needy.firsts())}

    def _parts(self, wants: Iterable[Want]) -> dict[int, float]:
        parts: dict[int, float] = defaultdict(float)
        for want in wants:
            parts[want.job] += self._queues.part(want.resources)
        return parts


def _want(task: Task) -> Want:
    return Want(job_of(task), task.priority, task.resource_restrictions or {}, is_subtask(task))
