"""Emptying an instance without ending it: no new work, running tasks finished, results handed over."""

import asyncio
import logging
import time
from collections import defaultdict
from collections.abc import Callable

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from daskstack.agent.clock import Clock
from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.instances.record import InstanceRecord, State
from daskstack.loops import Backoff
from daskstack.protocol import rpc
from daskstack.protocol.scheduler_worker import Pause, Resume, Stop

logger = logging.getLogger("distributed.daskstack")

_POLL_SECONDS = 0.02
_ASK_AGAIN_SECONDS = 2
# A handover that moves nothing for this long has failed, as when the recipients cannot load a result.
STALL_SECONDS = 60

# The workers that may take an instance's results, each with its room in bytes, the best first.
Recipients = Callable[[InstanceRecord], list[tuple[WorkerState, int]]]


class CannotDrainError(Exception):
    """The text completes "keeping these workers: ..."."""


def stranded_results(scheduler: Scheduler, record: InstanceRecord) -> list[TaskState]:
    """The instance's results that no staying worker has. Those that cannot be recomputed come first."""
    staying = {one for one in scheduler.workers.values() if one.status in (Status.running, Status.paused)}
    held = {task for worker in record.workers for task in worker.has_what}
    results = [task for task in held if not task.actor and staying.isdisjoint(task.who_has or ())]
    return sorted(results, key=lambda task: (task.run_spec is not None, scheduler_ops.priority(task)))


class Drain:
    """The steps of a drain. Each reads the record afresh, since its state and workers change meanwhile."""

    def __init__(
        self, scheduler: Scheduler, record: InstanceRecord, recipients: Recipients, clock: Clock
    ) -> None:
        self._scheduler, self._record, self._recipients, self._clock = scheduler, record, recipients, clock
        self._pauses: dict[WorkerState, asyncio.Task[None]] = {}
        self._requested: dict[TaskState, tuple[WorkerState, float]] = {}

    async def empty(self) -> bool:
        """False if the drain was called off. Raises CannotDrainError, unless the instance is terminating."""
        record, remaining, last_progress = self._record, 0, self._clock()
        while record.state in (State.DRAINING, State.TERMINATING):
            began, is_paused = time.monotonic(), self._pause_all()
            stranded = stranded_results(self._scheduler, record)
            if is_paused and not stranded and not any(worker.processing for worker in record.workers):
                return True
            if len(stranded) != remaining or not stranded or not is_paused:
                remaining, last_progress = len(stranded), self._clock()
            has_room = self._hand_over(stranded)
            if record.state is State.DRAINING and not has_room:
                raise CannotDrainError("no other worker has room for their results")
            if record.state is State.DRAINING and self._clock() - last_progress > STALL_SECONDS:
                raise CannotDrainError("other workers could not load their results")
            await asyncio.sleep(max(_POLL_SECONDS, 10 * (time.monotonic() - began)))
        return False

    async def resume(self) -> None:
        # A resume that overtook its pause would leave the worker paused for good.
        await asyncio.gather(*self._pauses.values())
        self._pauses.clear()
        await asyncio.gather(*map(self._resume, self._record.workers))

    async def stop(self) -> None:
        await asyncio.gather(*(self._call(worker, Stop()) for worker in self._record.workers))

    def close(self) -> None:
        for pause in self._pauses.values():
            pause.cancel()

    def _hand_over(self, stranded: list[TaskState]) -> bool:
        """Returns whether every result has a recipient."""
        if not stranded:
            return True
        now, is_terminating = time.monotonic(), self._record.state is State.TERMINATING
        room = dict(self._recipients(self._record))
        if is_terminating and stranded[0].run_spec is None:
            # Time may be short, so no other result may compete with those that cannot be recomputed.
            stranded = [task for task in stranded if task.run_spec is None]
        batches: dict[WorkerState, list[TaskState]] = defaultdict(list)
        all_placed = True
        for task in stranded:
            recipient, asked_at = self._requested.get(task, (None, now))
            is_due = recipient not in room or now - asked_at > _ASK_AGAIN_SECONDS
            if recipient not in room:
                recipient = next((one for one, free in room.items() if free >= task.nbytes), None)
                if recipient is None and is_terminating and room:
                    recipient = max(room, key=room.__getitem__)  # it can spill to disk
            if recipient is None:
                all_placed = False
                continue
            room[recipient] -= task.nbytes
            if is_due:
                self._requested[task] = (recipient, now)
                batches[recipient].append(task)
        for recipient, tasks in batches.items():
            scheduler_ops.copy_results(self._scheduler, tasks, recipient)
        return all_placed

    def _pause_all(self) -> bool:
        """Returns whether every worker has paused."""
        for worker in self._record.workers:
            if worker not in self._pauses:
                self._pauses[worker] = asyncio.create_task(self._pause(worker))
            elif self._pauses[worker].done():
                self._pauses[worker].result()  # raises what the pause raised
        return all(pause.done() for pause in self._pauses.values())

    async def _pause(self, worker: WorkerState) -> None:
        """Only the worker knows which of its tasks have started. The rest go to other workers."""
        while True:
            assigned = list(worker.processing)
            started = await self._call(worker, Pause([task.key for task in assigned]))
            if started is None:
                return
            # A status of "running" that the worker sent before the pause may have arrived since.
            scheduler_ops.set_accepting_work(self._scheduler, worker, False)
            waiting = [task for task, has_started in zip(assigned, started, strict=True) if not has_started]
            scheduler_ops.take_back(self._scheduler, worker, waiting)
            if worker.processing <= set(assigned):
                return

    async def _resume(self, worker: WorkerState) -> None:
        await self._call(worker, Resume())
        if self._record.state is State.RESUMING:
            scheduler_ops.set_accepting_work(self._scheduler, worker, True)

    async def _call(self, worker: WorkerState, request: rpc.Request[rpc.Reply]) -> rpc.Reply | None:
        """Tries until the worker answers. None if it has left."""
        backoff = Backoff(0.1, _ASK_AGAIN_SECONDS)
        while worker in self._record.workers:
            try:
                return await rpc.call(self._scheduler.rpc(worker.address), request, self._record.version)
            except OSError as error:
                logger.info("No answer to %s from %s; trying again: %s", request.OP, worker.name, error)
                await backoff.wait()
        return None
