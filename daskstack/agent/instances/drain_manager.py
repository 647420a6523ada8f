"""Starts, undoes and follows every drain, whether the autoscaler, a fault or Kubernetes began it."""

import asyncio
import functools
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator
from typing import NoReturn

from distributed import Scheduler
from distributed.scheduler import WorkerState

from daskstack.agent.clock import Clock
from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.instances.drain import Drain, stop_workers
from daskstack.agent.instances.handover import Handover
from daskstack.agent.instances.record import EMPTYING, InstanceRecord, State
from daskstack.agent.instances.registry import Registry
from daskstack.agent.instances.scale_down import (
    Candidate,
    ScaleDown,
    cheaper_group_for_results,
    cheaper_groups,
    choose_to_drain,
    room,
    sparing_paid,
)
from daskstack.loops import supervise
from daskstack.protocol.units import Shape

logger = logging.getLogger("distributed.daskstack")

# A handover that moves nothing for this long has failed, as when the recipients cannot load a result.
STALL_SECONDS = 60
SECONDS_BETWEEN_TRIES = 60
# A result with nowhere to go is waited for this long, since its job may be about to fetch and release it.
RELEASE_SECONDS = 3
# A drain that must wait longer for a task is better done on another instance.
LONG_SECONDS = 5
_POLL_SECONDS = 0.02
# The drains let the event loop run after this much work, and rest this many times as long after each round.
_SLICE_SECONDS, _REST_FACTOR = 0.005, 3
_LINGER_SECONDS = 1


class DrainManager:
    def __init__(
        self, scheduler: Scheduler, registry: Registry, clock: Clock, on_change: Callable[[], None]
    ) -> None:
        self._scheduler, self._registry, self._clock, self._on_change = scheduler, registry, clock, on_change
        self._handover = Handover(scheduler, registry)
        self._drains: dict[InstanceRecord, Drain] = {}
        self._has_drains = asyncio.Event()
        # By group, how many more instances should serve.
        self._shortage: Counter[str] = Counter()
        self._to_restart: list[InstanceRecord] = []
        # By address, the scatters that are sending data to a worker. Dask learns of it only afterwards.
        self.scatters: Counter[str] = Counter()
        self.completed: Counter[str] = Counter()

    def resize(self, shape: Shape, target: int, pinned: Collection[str], *, keeps_paid: bool) -> ScaleDown:
        """Start or undo drains, so that `target` instances of the group serve."""
        missing = target - len(self._registry.records(shape.name, State.SERVING, State.RESUMING))
        self._shortage[shape.name] = missing
        for record in self._registry.records(shape.name, State.DRAINING)[: max(missing, 0)]:
            self.begin(record, State.RESUMING)
        serving = {record.name: record for record in self._registry.serving(shape.name)}
        if len(serving) <= target:
            return ScaleDown()
        candidates, outcome = self._choose(shape, serving.values(), len(serving) - target, pinned)
        shared = self._registry.pool(shape).shared_nodes
        if keeps_paid:
            outcome = sparing_paid(outcome, candidates.values(), shared)
        if outcome.to_drain:
            logger.info("Draining as surplus: %s", ", ".join(outcome.to_drain))
        for name in outcome.to_drain:
            self._drain(serving[name], candidates[name])
        return outcome

    def hasten(self, shape: Shape, pinned: Collection[str]) -> None:
        """While another model waits, a drain that a long task holds up moves to a quicker instance."""
        draining = self._registry.records(shape.name, State.DRAINING)
        slowest = max(draining, key=lambda record: record.seconds_left, default=None)
        if slowest is None or slowest.seconds_left <= LONG_SECONDS:
            return
        serving = self._registry.serving(shape.name)
        candidates, outcome = self._choose(shape, [*serving, slowest], 1, pinned)
        for record in serving:
            if record.name in outcome.to_drain and 2 * record.seconds_left < slowest.seconds_left:
                logger.info("Draining %s in place of %s, which runs a long task", record.name, slowest.name)
                self.begin(slowest, State.RESUMING)
                self._drain(record, candidates[record.name])

    def bytes_to_move(self, group: str, *states: State) -> int:
        return sum(record.stranded_bytes for record in self._registry.records(group, *states))

    def holds_nothing(self, record: InstanceRecord) -> bool:
        """Whether ending the instance would lose no task and no result."""
        is_used = any(one.processing or self.scatters[one.address] for one in record.workers)
        return not is_used and next(self._handover.stranded(record), None) is None

    def is_draining(self, address: str) -> bool:
        record = self._registry.record_at(address)
        return record is not None and record.state in (*EMPTYING, State.DRAINED)

    def is_drained(self, address: str) -> bool:
        record = self._registry.record_at(address)
        return record is not None and record.state is State.DRAINED

    def begin(self, record: InstanceRecord, state: State) -> None:
        record.state, record.needs_successor = state, False
        record.stranded_bytes = record.homeless_bytes = 0
        if record not in self._drains:
            self._drains[record] = Drain(self._scheduler, record, self._clock())
        self._drains[record].progressed_at = self._clock()
        self._has_drains.set()

    def follow_pods(self) -> None:
        """Drain the pods that are being deleted."""
        for record in self._registry.joined():
            if record.is_doomed or record.state is State.TERMINATING:
                self.terminate(record)
            if record.is_deleted and record.stop is None:
                # Some images' entrypoints do not pass SIGTERM on.
                stop = functools.partial(stop_workers, self._scheduler, record)
                record.stop = supervise(f"Stopping {record.name}", stop)

    def terminate(self, record: InstanceRecord) -> None:
        if record.state not in (State.TERMINATING, State.DRAINED) or record not in self._drains:
            logger.info("Draining %s: it is being stopped", record.name)
            self.begin(record, State.TERMINATING)
            self._drains[record].align()
            self._on_change()

    async def drain_before_exit(self, address: str, seconds: float) -> None:
        """For a worker that got SIGTERM. Returns when it is empty, or after `seconds`."""
        worker, record = self._scheduler.workers.get(address), self._registry.record_at(address)
        if worker is None or record is None:
            return
        deadline, linger_until = time.monotonic() + seconds, None
        while worker in record.workers:
            self.terminate(record)
            now = time.monotonic()
            if record.state is State.DRAINED:
                # Peers may still be fetching from the worker.
                linger_until = linger_until or now + (_LINGER_SECONDS if worker.has_what else 0)
                # No await between this look and the removal: a copy that was counted on may yet be lost.
                if now >= linger_until and self.holds_nothing(record):
                    break
            if now >= deadline:
                logger.warning("%s had to go before it was empty", worker.name)
                break
            await asyncio.sleep(5 * _POLL_SECONDS)
        await self._scheduler.remove_worker(
            address, stimulus_id=scheduler_ops.stimulus(), expected=True, close=False
        )

    async def run(self) -> NoReturn:
        while True:
            await self._has_drains.wait()
            spent, began = 0.0, time.thread_time()
            for _ in self._round():
                if (took := time.thread_time() - began) > _SLICE_SECONDS:
                    await asyncio.sleep(0)
                    spent, began = spent + took, time.thread_time()
            while self._to_restart:
                await self._restart(self._to_restart.pop())
            if not self._drains:
                self._has_drains.clear()
                self._handover = Handover(self._scheduler, self._registry)
            await asyncio.sleep(max(_POLL_SECONDS, _REST_FACTOR * spent))

    def _choose(
        self, shape: Shape, among: Iterable[InstanceRecord], surplus: int, pinned: Collection[str]
    ) -> tuple[dict[str, Candidate], ScaleDown]:
        pinned = {*pinned, *scheduler_ops.shuffling_workers(self._scheduler)}
        copied = self._copied_bytes(shape.name)
        candidates = {record.name: self._candidate(record, pinned, copied) for record in among}
        elsewhere = sum(map(self._room_in, cheaper_groups(shape, self._registry.shapes)))
        under_way, shared = self.bytes_to_move(shape.name, *EMPTYING), self._registry.pool(shape).shared_nodes
        return candidates, choose_to_drain(shape, candidates.values(), surplus, elsewhere - under_way, shared)

    def _drain(self, record: InstanceRecord, candidate: Candidate) -> None:
        self.begin(record, State.DRAINING)
        record.stranded_bytes = candidate.unique_bytes

    def _round(self) -> Iterator[None]:
        yield from self._handover.settle()
        # The terminating come first, since they cannot wait for room.
        for record in sorted(self._drains, key=lambda one: one.state is not State.TERMINATING):
            before = record.state, bool(record.homeless_bytes), record.needs_successor
            yield from self._advance(record, self._drains[record])
            if before != (record.state, bool(record.homeless_bytes), record.needs_successor):
                self._on_change()
            yield

    def _advance(self, record: InstanceRecord, drain: Drain) -> Iterator[None]:
        if not record.workers or record.state not in (*EMPTYING, State.DRAINED, State.RESUMING):
            del self._drains[record]
        elif record.state is State.RESUMING:
            if drain.align():
                record.state, record.fault = State.SERVING, None
        elif record.state is State.DRAINED:
            if not self.holds_nothing(record):
                self.begin(record, State.TERMINATING)
        else:
            drain.align()
            state, left = record.state, record.stranded_bytes
            yield from self._handover.hand_over(record)
            if record.state is state:
                is_paused = drain.align()
                if not is_paused or not record.stranded_bytes or record.stranded_bytes != left:
                    drain.progressed_at = self._clock()
                self._conclude(record, drain, is_paused)

    def _conclude(self, record: InstanceRecord, drain: Drain, is_paused: bool) -> None:
        has_stalled = self._clock() - drain.progressed_at > STALL_SECONDS
        if is_paused and not record.stranded_bytes and self.holds_nothing(record):
            if record.state is State.REPLACING and self._shortage[record.group] > 0:
                self._to_restart.append(record)
            else:
                record.state = State.DRAINED
                self.completed[record.group] += 1
        elif record.state is State.DRAINING and record.homeless_bytes:
            if self._clock() - drain.progressed_at > RELEASE_SECONDS:
                self._give_up(record, "no other worker has room for their results")
        elif record.state is State.DRAINING and has_stalled:
            self._give_up(record, "other workers could not load their results")
        elif record.state is State.TERMINATING:
            record.needs_successor = bool(record.homeless_bytes)
        elif record.state is State.REPLACING and not record.needs_successor:
            if has_stalled:
                self._handover.start_afresh(record)
            record.needs_successor = has_stalled or not self._has_other_home(record)

    def _has_other_home(self, record: InstanceRecord) -> bool:
        """Whether its results have recipients, or will have once a cheaper group has started."""
        shapes = self._registry.shapes
        if not record.homeless_bytes or record.group not in shapes:
            return True
        return cheaper_group_for_results(shapes[record.group], record.homeless_bytes, shapes) is not None

    async def _restart(self, record: InstanceRecord) -> None:
        """A worker that its scheduler closes starts over in place."""
        if record.state is State.REPLACING and self.holds_nothing(record):
            await scheduler_ops.remove_workers(self._scheduler, record.workers, expected=True)

    def _give_up(self, record: InstanceRecord, reason: str) -> None:
        logger.warning("Keeping %s: %s", record.name, reason)
        self.begin(record, State.RESUMING)
        # Without any other worker, the next try waits for one anyway.
        if self._registry.records(None, State.SERVING):
            record.drain_failure, record.next_drain_at = reason, self._clock() + SECONDS_BETWEEN_TRIES

    def _copied_bytes(self, group: str) -> Counter[WorkerState]:
        """For each worker, the bytes that need not move since other workers have them too.

        Copies inside the group count once between them, since all their holders may be chosen.
        """
        copied: Counter[WorkerState] = Counter()
        members = self._registry.workers[group]
        for task in scheduler_ops.replicated(self._scheduler):
            holders = task.who_has or set()
            own_part = -(-task.nbytes // len(holders)) if holders <= members else 0
            for worker in holders:
                copied[worker] += task.nbytes - own_part
        return copied

    def _candidate(
        self, record: InstanceRecord, pinned: Collection[str], copied: Counter[WorkerState]
    ) -> Candidate:
        workers = record.workers
        stored = sum(worker.nbytes for worker in workers)
        unique = stored - sum(copied[worker] for worker in workers)
        # Of an empty result, Dask knows no size.
        holds_results = unique > 0 or (not stored and any(worker.has_what for worker in workers))
        blocked_reason = None
        if any(worker.actors for worker in workers):
            blocked_reason = "they hold actors"
        elif any(worker.address in pinned for worker in workers):
            blocked_reason = "tasks that cannot move still need them"
        elif any(map(self._handover.is_receiving, workers)):
            blocked_reason = "they are taking over results"
        elif holds_results and self._clock() < record.next_drain_at:
            blocked_reason = record.drain_failure
        return Candidate(
            name=record.name,
            tasks=sum(len(worker.processing) for worker in workers),
            stored_bytes=stored,
            unique_bytes=max(unique, int(holds_results)),
            blocked_reason=blocked_reason,
            node=record.pod.node if record.pod else "",
            # A few seconds matter only to a model that waits for the room.
            seconds_left=max(
                record.seconds_left, LONG_SECONDS * (record.group not in self._registry.allowances)
            ),
        )

    def _room_in(self, group: str) -> int:
        shape = self._registry.shapes[group]
        return sum(
            room(shape, sum(one.nbytes for one in record.workers)) for record in self._registry.serving(group)
        )
