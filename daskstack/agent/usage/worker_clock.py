"""In a worker: times each job's tasks, and tells the scheduler about as often as it sends a heartbeat."""

import asyncio
from typing import Any, NamedTuple

from distributed import Worker
from distributed.core import Status

from daskstack.agent.clock import Clock
from daskstack.agent.dask_internals import execution, job_hooks
from daskstack.agent.dask_internals.by_job import NO_JOB, job_of
from daskstack.agent.dask_internals.execution import Execute, Key, Outcome
from daskstack.agent.usage.gauge import Gauge
from daskstack.agent.usage.split import Split
from daskstack.loops import supervise
from daskstack.protocol.messages import to_data
from daskstack.protocol.usage import USAGE_TOPIC, Peak, Worked


class _Unnumbered(NamedTuple):
    """Stands for the job of a task that takes no turns, as a training's. The scheduler knows its owner."""

    key: Any


class WorkerClock:
    def __init__(self, worker: Worker, clock: Clock) -> None:
        self._worker, self._clock, self._gauge = worker, clock, Gauge()
        self._sent_at = clock()
        self._split, self._asked_memory = Split(self._sent_at), 0
        self._sending: asyncio.Task[None] | None = None
        execution.around_tasks(worker, self._execute)

    def send(self) -> None:
        if not self._split.has_news:
            return
        now, (memory, cores) = self._clock(), self._gauge.read()
        seconds = self._split.take(now).items()
        worked = Worked(
            span=now - self._sent_at,
            jobs=[(owner, spent) for owner, spent in seconds if isinstance(owner, int)],
            tasks=[(owner.key, spent) for owner, spent in seconds if isinstance(owner, _Unnumbered)],
            memory=memory,
            peak=Peak(self._gauge.highest_memory, cores, self._asked_memory),
            is_busy=self._split.is_busy,
        )
        self._sent_at, self._asked_memory = now, 0
        self._worker.log_event(USAGE_TOPIC, to_data(worked))

    async def _execute(self, key: Key, execute: Execute) -> Outcome:
        if (task := execution.task(self._worker, key)) is None:
            return await execute()
        job, resources = job_of(task), task.resource_restrictions or {}
        owner, part = job or _Unnumbered(key), execution.part(self._worker, resources)
        self._asked_memory = max(self._asked_memory, int(resources.get("MEMORY", 0)))
        if is_first := self._sending is None or self._sending.done():
            self._gauge.begin()
            self._sent_at = self._clock()
            self._sending = supervise("The timing of jobs' tasks", self._send_while_busy)
        self._split.start(owner, part, self._clock())
        try:
            return await execute()
        finally:
            self._split.stop(owner, part, self._clock())
            # Ahead of the result, after which the job may end, the task be forgotten, or this worker exit.
            if is_first or job == NO_JOB or self._worker.status is not Status.running:
                self.send()

    async def _send_while_busy(self) -> None:
        await asyncio.sleep(job_hooks.heartbeat_seconds(self._worker))
        while self._split.has_news:
            self.send()
            await asyncio.sleep(job_hooks.heartbeat_seconds(self._worker))
