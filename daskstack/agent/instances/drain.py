"""Emptying an instance without ending it: no new work, running tasks finished, results handed over."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import Callable

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from daskstack.agent.dask_internals import scheduler_ops

logger = logging.getLogger("distributed.daskstack")

_POLL_SECONDS = 0.02
_ASK_AGAIN_SECONDS = 2
# A handover that moves nothing for this long has failed, as when the recipients cannot load a result.
_STALL_SECONDS = 60

# The workers that may take results, each with its room in bytes, the best first.
Recipients = Callable[["Drain"], list[tuple[WorkerState, int]]]


class Drain:
    """A drain is `forced` when the instance will end whatever happens, and can be undone otherwise."""

    def __init__(
        self,
        scheduler: Scheduler,
        workers: list[WorkerState],
        recipients: Recipients,
        on_end: Callable[[], None],
        *,
        forced: bool,
    ) -> None:
        self.workers, self.forced = list(workers), forced
        self.is_complete = False
        # Why it was given up.
        self.failure = ""
        self._scheduler, self._recipients = scheduler, recipients
        self._is_cancelled = False
        self._requested: dict[TaskState, tuple[WorkerState, float]] = {}
        for worker in workers:
            scheduler_ops.set_accepting_work(scheduler, worker, False)
        self.task = asyncio.create_task(self._run())
        self.task.add_done_callback(lambda _: on_end())

    @property
    def is_undoable(self) -> bool:
        return not (self.forced or self.is_complete or self._is_cancelled)

    @property
    def present(self) -> list[WorkerState]:
        return [worker for worker in self.workers if self._scheduler.workers.get(worker.address) is worker]

    def cancel(self) -> None:
        self._is_cancelled = True

    async def stop_workers(self) -> None:
        """Some images' entrypoints do not pass SIGTERM on."""
        for worker in self.present:
            with contextlib.suppress(OSError):
                await self._scheduler.rpc(worker.address).daskstack_stop()

    def stranded(self) -> list[TaskState]:
        """The results that only leaving workers hold. What cannot be recomputed comes first."""
        everyone = self._scheduler.workers.values()
        staying = {worker for worker in everyone if worker.status.name in ("running", "paused")}
        held = {task for worker in self.present for task in worker.has_what}
        results = [task for task in held if not task.actor and staying.isdisjoint(task.who_has or ())]
        return sorted(results, key=lambda task: (task.run_spec is not None, scheduler_ops.priority(task)))

    async def _run(self) -> None:
        while True:
            pausing = asyncio.gather(*map(self._pause, self.workers))
            await self._empty(pausing)
            if self.is_complete:
                return
            await pausing  # a resume must not overtake its pause
            await asyncio.gather(*map(self._resume, self.present))
            if not self.forced:  # it may have become so meanwhile
                return

    async def _empty(self, pausing: "asyncio.Future[list[None]]") -> None:
        remaining, last_progress = 0, time.monotonic()
        while self.forced or not (self._is_cancelled or self.failure):
            began, stranded = time.monotonic(), self.stranded()
            if pausing.done() and not stranded and not any(worker.processing for worker in self.present):
                self.is_complete = True
                return
            if len(stranded) != remaining or not stranded or not pausing.done():
                remaining, last_progress = len(stranded), began
            if not self._hand_over(stranded):
                self.failure = "no other worker has room for their results"
            elif began - last_progress > _STALL_SECONDS:
                self.failure = "other workers could not load their results"
            await asyncio.sleep(max(_POLL_SECONDS, 10 * (time.monotonic() - began)))

    def _hand_over(self, stranded: list[TaskState]) -> bool:
        """Returns whether every result has a recipient."""
        if not stranded:
            return True
        now = time.monotonic()
        room = dict(self._recipients(self))
        if self.forced and stranded[0].run_spec is None:
            # Time may be short, so nothing competes with what cannot be recomputed.
            stranded = [task for task in stranded if task.run_spec is None]
        batches: dict[WorkerState, list[TaskState]] = defaultdict(list)
        all_placed = True
        for task in stranded:
            recipient, asked = self._requested.get(task, (None, 0.0))
            if recipient not in room:
                asked = 0
                recipient = next((one for one, free in room.items() if free >= task.nbytes), None)
                if recipient is None and self.forced and room:
                    recipient = max(room, key=room.__getitem__)  # it can spill to disk
            if recipient is None:
                all_placed = False
                continue
            room[recipient] -= task.nbytes
            if not asked or now - asked > _ASK_AGAIN_SECONDS:
                self._requested[task] = (recipient, now)
                batches[recipient].append(task)
        for recipient, tasks in batches.items():
            scheduler_ops.copy_results(self._scheduler, tasks, recipient)
        return all_placed

    async def _pause(self, worker: WorkerState) -> None:
        """Only the worker knows which of its tasks have started. The rest go to others."""
        while worker in self.present:
            try:
                assigned = list(worker.processing)
                keys = [task.key for task in assigned]
                started = await self._scheduler.rpc(worker.address).daskstack_pause(keys=keys)
            except OSError as error:
                logger.info("Still trying to pause %s: %s", worker.name, error)
                await asyncio.sleep(_ASK_AGAIN_SECONDS)
                continue
            # The worker's own "running" may have been under way when the drain began.
            scheduler_ops.set_accepting_work(self._scheduler, worker, False)
            waiting = [task for task, has_started in zip(assigned, started, strict=True) if not has_started]
            scheduler_ops.take_back(self._scheduler, worker, waiting)
            if worker.processing <= set(assigned):
                return

    async def _resume(self, worker: WorkerState) -> None:
        with contextlib.suppress(OSError):
            await self._scheduler.rpc(worker.address).daskstack_resume()
            scheduler_ops.set_accepting_work(self._scheduler, worker, True)
