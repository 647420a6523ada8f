"""Every instance that is on its way out, whoever sent it."""

import asyncio
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection

from distributed import Scheduler
from distributed.scheduler import WorkerState

from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.instances.drain import Drain
from daskstack.agent.instances.registry import Fleet, group_of, instance_of
from daskstack.agent.instances.scale_down import Member, Retirement, choose_leavers, room
from daskstack.protocol.constants import Shape

logger = logging.getLogger("distributed.daskstack")

_SECONDS_BETWEEN_TRIES = 60
_SILENCE_SECONDS = 5
_LINGER_SECONDS = 1


def _has_emptied(drain: Drain, workers: list[WorkerState]) -> bool:
    """Of an instance with several processes, one may have joined since the drain began."""
    return drain.is_complete and not drain.stranded() and set(workers) <= set(drain.workers)


class Departures:
    def __init__(self, scheduler: Scheduler, fleet: Fleet, on_change: Callable[[], None]) -> None:
        self._scheduler, self._fleet, self._on_change = scheduler, fleet, on_change
        self._drains: dict[str, Drain] = {}
        self._stopping: dict[str, asyncio.Task[None]] = {}
        self._given_up: dict[str, tuple[str, float]] = {}
        # Empty instances that the controller has been told to end. There is no way back for these.
        self.retired: set[str] = set()
        self.completed: Counter[str | None] = Counter()

    def serving(self, group: str) -> dict[str, list[WorkerState]]:
        instances = self._fleet.instances[group].items()
        return {name: workers for name, workers in instances if name not in self._drains}

    def draining(self, group: str) -> dict[str, Drain]:
        return {name: self._drains[name] for name in self._fleet.instances[group] if name in self._drains}

    def follow_platform(self) -> None:
        """Drain what the platform is ending, even if no signal reaches the worker, and forget what ended."""
        known = {one.name: one for unit in self._fleet.units.values() for one in unit.instances}
        for joined in self._fleet.instances.values():
            for name, workers in joined.items():
                if (name in known and known[name].phase == "stopping") or name in self.retired:
                    drain = self._force(name, workers)
                    if name not in self._stopping and name in known and known[name].phase == "stopping":
                        self._stopping[name] = asyncio.create_task(drain.stop_workers())
        present = {name for joined in self._fleet.instances.values() for name in joined}
        self._stopping = {name: task for name, task in self._stopping.items() if name in present}
        self.retired &= known.keys() | present
        now = time.monotonic()
        self._given_up = {name: note for name, note in self._given_up.items() if note[1] > now}

    def lost_workers(self) -> list[WorkerState]:
        """Those whose pods have vanished with their node. Dask would wait half a minute for each."""
        known = {one.name for unit in self._fleet.units.values() for one in unit.instances}
        return [
            worker
            for group in self._fleet.units
            for worker in self._fleet.workers[group]
            if instance_of(worker) not in known and time.time() - worker.last_seen > _SILENCE_SECONDS
        ]

    def worker_left(self, worker: WorkerState) -> None:
        name = instance_of(worker)
        drain = self._drains.get(name)
        if drain and not drain.present:
            del self._drains[name]

    async def leave(self, worker: WorkerState, seconds: float) -> None:
        """A worker got SIGTERM. Returns when it may exit, or must."""
        try:
            await asyncio.wait_for(self._empty(worker), seconds)
        except asyncio.TimeoutError:
            logger.warning("%s had to go before it was empty", worker.name)
        await self._scheduler.remove_worker(
            worker.address, stimulus_id=scheduler_ops.stimulus(), expected=True, close=False
        )

    def resize(self, shape: Shape, target: int, pinned: Collection[str]) -> Retirement:
        """Start or cancel drains, so that `target` instances of the group serve."""
        serving = self.serving(shape.name)
        drains = self.draining(shape.name).values()
        returning = sum(not (drain.is_undoable or drain.forced or drain.is_complete) for drain in drains)
        for drain in [drain for drain in drains if drain.is_undoable][
            : max(target - len(serving) - returning, 0)
        ]:
            drain.cancel()
        if len(serving) <= target:
            return Retirement()
        tied = {*pinned, *scheduler_ops.shuffling_workers(self._scheduler)}
        members = [self._member(name, workers, tied) for name, workers in serving.items()]
        elsewhere = sum(free for other in self._cheaper(shape) for _, free in self._rooms(other))
        under_way = sum(task.nbytes for drain in drains for task in drain.stranded())
        outcome = choose_leavers(shape, members, len(serving) - target, elsewhere - under_way)
        for name in outcome.leaving:
            self._start(name, serving[name], forced=False)
        return outcome

    async def _empty(self, worker: WorkerState) -> None:
        name = instance_of(worker)
        while workers := self._fleet.instances[group_of(worker)].get(name):
            drain = self._force(name, workers)
            self._on_change()
            await asyncio.wait([drain.task])
            if worker.has_what or not drain.is_complete:
                # Peers may still be fetching from it, and a copy that was counted on may yet be lost.
                await asyncio.sleep(_LINGER_SECONDS)
            if _has_emptied(drain, workers):
                return

    def _member(self, name: str, workers: list[WorkerState], tied: Collection[str]) -> Member:
        # With copies only inside the group, a result is as good as unique: both holders may be chosen.
        own_group = self._fleet.workers[group_of(workers[0])]
        unique = [task for one in workers for task in one.has_what if (task.who_has or set()) <= own_group]
        tie = self._given_up.get(name, ("", 0))[0]
        if any(worker.actors for worker in workers):
            tie = "they hold actors"
        elif any(worker.address in tied for worker in workers):
            tie = "tasks that cannot move still need them"
        return Member(
            name=name,
            tasks=sum(len(worker.processing) for worker in workers),
            stored_bytes=sum(worker.nbytes for worker in workers),
            unique_results=len(unique),
            unique_bytes=sum(task.nbytes // len(task.who_has or "1") for task in unique),
            tie=tie,
        )

    def _force(self, name: str, workers: list[WorkerState]) -> Drain:
        drain = self._drains.get(name)
        if drain is None or (drain.task.done() and not _has_emptied(drain, workers)):
            drain = self._start(name, workers, forced=True)
        drain.forced = True
        return drain

    def _start(self, name: str, workers: list[WorkerState], *, forced: bool) -> Drain:
        logger.info("Draining %s: %s", name, "it is being stopped" if forced else "it is surplus")
        drain = Drain(
            self._scheduler, workers, self._recipients, lambda: self._ended(name, drain), forced=forced
        )
        self._drains[name] = drain
        return drain

    def _ended(self, name: str, drain: Drain) -> None:
        if drain.is_complete:
            self.completed[group_of(drain.workers[0])] += 1
            if not drain.forced:
                self.retired.add(name)
        elif self._drains.get(name) is drain:
            del self._drains[name]
            if drain.failure:
                logger.warning("Keeping %s: %s", name, drain.failure)
                self._given_up[name] = (drain.failure, time.monotonic() + _SECONDS_BETWEEN_TRIES)
        self._on_change()

    def _recipients(self, drain: Drain) -> list[tuple[WorkerState, int]]:
        """The same group first, then cheaper ones. Dearer ones only to save results from loss."""
        shapes = self._fleet.shapes
        own = shapes.get(group_of(drain.workers[0]) or "")
        groups = [own, *self._cheaper(own)] if own else []
        if drain.forced:
            groups += [
                shape for shape in sorted(shapes.values(), key=lambda one: one.size) if shape not in groups
            ]
        return [entry for shape in groups for entry in sorted(self._rooms(shape), key=lambda one: -one[1])]

    def _cheaper(self, shape: Shape) -> list[Shape]:
        def rank(one: Shape) -> tuple[object, ...]:
            return one.size, not one.default, one.name

        return sorted((other for other in self._fleet.shapes.values() if rank(other) < rank(shape)), key=rank)

    def _rooms(self, shape: Shape) -> list[tuple[WorkerState, int]]:
        workers = self._fleet.workers[shape.name] & self._scheduler.running
        return [(one, room(shape, one.nbytes * shape.processes) // shape.processes) for one in workers]
