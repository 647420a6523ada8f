"""Starts, undoes and follows drains, whether the autoscaler or Kubernetes began them."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection

from distributed import Scheduler
from distributed.scheduler import WorkerState

from daskstack.agent.clock import Clock
from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.instances.drain import CannotDrainError, Drain, stranded_results
from daskstack.agent.instances.record import InstanceRecord, State
from daskstack.agent.instances.registry import Registry
from daskstack.agent.instances.scale_down import Candidate, ScaleDown, choose_to_drain, room
from daskstack.loops import supervise
from daskstack.protocol.units import Shape

logger = logging.getLogger("distributed.daskstack")

SECONDS_BETWEEN_TRIES = 60
SILENCE_SECONDS = 5
_LINGER_SECONDS = 1


class DrainManager:
    def __init__(
        self, scheduler: Scheduler, registry: Registry, clock: Clock, on_change: Callable[[], None]
    ) -> None:
        self._scheduler, self._registry, self._clock, self._on_change = scheduler, registry, clock, on_change
        self.completed: Counter[str] = Counter()

    def resize(self, shape: Shape, target: int, pinned: Collection[str]) -> ScaleDown:
        """Start or undo drains, so that `target` instances of the group serve."""
        missing = target - len(self._registry.records(shape.name, State.SERVING, State.RESUMING))
        for record in self._registry.records(shape.name, State.DRAINING)[: max(missing, 0)]:
            record.state = State.RESUMING
        serving = {record.name: record for record in self._registry.serving(shape.name)}
        if len(serving) <= target:
            return ScaleDown()
        pinned = {*pinned, *scheduler_ops.shuffling_workers(self._scheduler)}
        candidates = [self._candidate(record, pinned) for record in serving.values()]
        elsewhere = sum(free for other in self._cheaper(shape) for _, free in self._rooms(other))
        under_way = self.bytes_to_move(shape.name, State.DRAINING, State.TERMINATING)
        outcome = choose_to_drain(shape, candidates, len(serving) - target, elsewhere - under_way)
        for name in outcome.to_drain:
            self._begin(serving[name], State.DRAINING)
        return outcome

    def bytes_to_move(self, group: str, *states: State) -> int:
        records = self._registry.records(group, *states)
        return sum(task.nbytes for record in records for task in stranded_results(self._scheduler, record))

    def follow_pods(self) -> None:
        """Drain the pods that are being deleted, and any drained instance that is no longer empty."""
        for record in self._registry.joined():
            is_deleted = record.pod is not None and record.pod.phase == "stopping"
            if is_deleted or record.state in (State.TERMINATING, State.DRAINED):
                self._terminate(record)
            if is_deleted and record.stop is None:
                # Some images' entrypoints do not pass SIGTERM on.
                record.stop = supervise(f"Stopping {record.name}", self._drain_of(record).stop)

    async def remove_lost_workers(self) -> None:
        """Those whose pods have vanished with their node. Dask would wait half a minute for each."""
        for record in self._registry.joined():
            if record.pod is None and record.group in self._registry.shapes:
                for worker in list(record.workers):
                    if time.time() - worker.last_seen > SILENCE_SECONDS:
                        await self._scheduler.remove_worker(
                            worker.address, stimulus_id=scheduler_ops.stimulus()
                        )

    async def drain_before_exit(self, address: str, seconds: float) -> None:
        """For a worker that got SIGTERM. Returns when it is empty, or after `seconds`."""
        worker, record = self._scheduler.workers.get(address), self._registry.record_at(address)
        if worker is None or record is None:
            return
        try:
            await asyncio.wait_for(self._until_empty(record, worker), seconds)
        except asyncio.TimeoutError:
            logger.warning("%s had to go before it was empty", worker.name)
        await self._scheduler.remove_worker(
            address, stimulus_id=scheduler_ops.stimulus(), expected=True, close=False
        )

    async def _until_empty(self, record: InstanceRecord, worker: WorkerState) -> None:
        while record.workers:
            self._terminate(record)
            if record.drain:
                await asyncio.wait([record.drain])
            if worker.has_what:
                # Peers may still be fetching from the worker, and a copy that was counted on may yet be lost.
                await asyncio.sleep(_LINGER_SECONDS)
            if self._is_empty(record):
                return

    def _is_empty(self, record: InstanceRecord) -> bool:
        return record.state is State.DRAINED and not stranded_results(self._scheduler, record)

    def _terminate(self, record: InstanceRecord) -> None:
        is_under_way = record.state is State.TERMINATING and record.drain and not record.drain.done()
        if not is_under_way and not self._is_empty(record):
            self._begin(record, State.TERMINATING)
            self._on_change()

    def _begin(self, record: InstanceRecord, state: State) -> None:
        reason = "it is surplus" if state is State.DRAINING else "it is being stopped"
        logger.info("Draining %s: %s", record.name, reason)
        record.state = state
        for worker in record.workers:
            scheduler_ops.set_accepting_work(self._scheduler, worker, False)
        if record.drain is None or record.drain.done():
            record.drain = supervise(f"The drain of {record.name}", lambda: self._carry_out(record))

    async def _carry_out(self, record: InstanceRecord) -> None:
        with contextlib.closing(self._drain_of(record)) as drain:
            while record.state in (State.DRAINING, State.TERMINATING, State.RESUMING):
                if record.state is State.RESUMING:
                    await drain.resume()
                    if record.state is State.RESUMING:  # it may have begun to terminate meanwhile
                        record.state = State.SERVING
                else:
                    await self._empty(record, drain)
                self._on_change()

    async def _empty(self, record: InstanceRecord, drain: Drain) -> None:
        try:
            if await drain.empty():
                record.state = State.DRAINED
                self.completed[record.group] += 1
        except CannotDrainError as error:
            logger.warning("Keeping %s: %s", record.name, error)
            record.state = State.RESUMING
            record.drain_failure, record.next_drain_at = str(error), self._clock() + SECONDS_BETWEEN_TRIES

    def _drain_of(self, record: InstanceRecord) -> Drain:
        return Drain(self._scheduler, record, self._recipients, self._clock)

    def _candidate(self, record: InstanceRecord, pinned: Collection[str]) -> Candidate:
        workers, own_group = record.workers, self._registry.workers[record.group]
        # A result with copies only inside the group counts as unique, since all its holders may be chosen.
        unique_sizes = [
            task.nbytes // len(task.who_has)
            for worker in workers
            for task in worker.has_what
            if task.who_has and task.who_has <= own_group
        ]
        blocked_reason = record.drain_failure if self._clock() < record.next_drain_at else None
        if any(worker.actors for worker in workers):
            blocked_reason = "they hold actors"
        elif any(worker.address in pinned for worker in workers):
            blocked_reason = "tasks that cannot move still need them"
        return Candidate(
            name=record.name,
            tasks=sum(len(worker.processing) for worker in workers),
            stored_bytes=sum(worker.nbytes for worker in workers),
            unique_results=len(unique_sizes),
            unique_bytes=sum(unique_sizes),
            blocked_reason=blocked_reason,
        )

    def _recipients(self, record: InstanceRecord) -> list[tuple[WorkerState, int]]:
        """The same group first, then cheaper ones. More expensive ones only to save results from loss."""
        shapes = self._registry.shapes
        own = shapes.get(record.group)
        groups = [own, *self._cheaper(own)] if own else []
        if record.state is State.TERMINATING:
            groups += [
                shape for shape in sorted(shapes.values(), key=lambda one: one.size) if shape not in groups
            ]
        return [entry for shape in groups for entry in sorted(self._rooms(shape), key=lambda one: -one[1])]

    def _cheaper(self, shape: Shape) -> list[Shape]:
        def rank(one: Shape) -> tuple[object, ...]:
            return one.size, not one.default, one.name

        shapes = self._registry.shapes.values()
        return sorted((other for other in shapes if rank(other) < rank(shape)), key=rank)

    def _rooms(self, shape: Shape) -> list[tuple[WorkerState, int]]:
        workers = self._registry.workers[shape.name] & self._scheduler.running
        return [(one, room(shape, one.nbytes * shape.processes) // shape.processes) for one in workers]
