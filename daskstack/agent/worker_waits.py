"""Waiting for workers on behalf of callers that have no task: `wait_for_workers` and `scatter`."""

import math
from collections.abc import Callable, Mapping

from distributed import Scheduler
from distributed.comm.core import Comm, CommClosedError
from distributed.core import Status

from daskstack.agent.clock import Clock
from daskstack.agent.dask_internals.job_hooks import client_behind
from daskstack.agent.instances.record import State
from daskstack.agent.instances.registry import Registry
from daskstack.agent.reservations.book import Reservations
from daskstack.agent.reservations.members import is_set_aside, reservation_of
from daskstack.agent.routing import routes
from daskstack.agent.scaling.autoscaler import Autoscaler
from daskstack.agent.scaling.wait_reasons import Narrator
from daskstack.agent.steps import Steps
from daskstack.errors import RoutingError, WorkerStartError, WorkerTimeoutError


class WorkerWaits:
    def __init__(
        self,
        scheduler: Scheduler,
        registry: Registry,
        autoscaler: Autoscaler,
        reservations: Reservations,
        steps: Steps,
        clock: Clock,
        tell: Callable[[str], None],
    ) -> None:
        self._scheduler, self._registry, self._autoscaler = scheduler, registry, autoscaler
        self._steps, self._clock, self._tell = steps, clock, tell
        self._reservations = reservations

    async def wait(self, comm: Comm, counts: Mapping[str, int], seconds: float | None) -> str | None:
        """Until the workers are there, or `seconds` have passed. If they cannot come, returns why."""
        deadline = math.inf if seconds is None else self._clock() + seconds
        with self._autoscaler.awaiting(counts):
            await self._steps.take()
            while short := [name for name, count in counts.items() if self._complete_instances(name) < count]:
                for name in short:
                    if failure := self._autoscaler.why_hopeless(name, counts[name]):
                        return failure
                if self._clock() >= deadline or comm.closed():
                    break
                await self._steps.wait()
        return None

    async def workers_for_scatter(
        self, comm: Comm, names: list[str] | None, seconds: float
    ) -> list[str] | None:
        """Data goes to the default group, or to the groups among `names`, which are started if need be."""
        shapes, default = self._registry.shapes, self._registry.default
        groups, real_workers = [], []
        for name in [default] if names is None and default else names or []:
            if matched := routes.groups_matching(str(name), shapes):
                groups += matched
            elif name in self._scheduler.aliases or ":" in str(name):
                real_workers.append(name)
            else:
                raise RoutingError(routes.choose(routes.Requirements((name,)), shapes).refusal)
        if not groups:
            return names
        if not self._running(groups) and (own := self._reserved_by(client_behind(comm), groups)):
            return [*real_workers, *own]
        if not self._running(groups):
            await self._wait_beside_reservations(comm, groups)
        if not self._running(groups):
            await self._wait_until_running(comm, groups, seconds)
        for group in groups:
            self._autoscaler.note_busy(group)
        return [*real_workers, *self._running(groups)]

    def _reserved_by(self, client: str | None, groups: list[str]) -> list[str]:
        own = (one for one in self._reservations.begun() if one.request.client == client)
        members = (worker for one in own if one.group in groups for worker in one.members)
        return [worker.address for worker in members if worker.status is Status.running]

    async def _wait_beside_reservations(self, comm: Comm, groups: list[str]) -> None:
        """For as long as they have every worker. That is no failure, however long it lasts."""
        group, book, narrator = groups[0], self._reservations, Narrator()
        while not self._running(groups) and any(map(is_set_aside, self._registry.serving(group))):
            if comm.closed():
                raise CommClosedError("the client has left")
            if narrator.should_tell(group, self._clock()):
                self._tell(f"{group}: scatter is waiting, since every worker is reserved by another job")
            with self._autoscaler.awaiting({group: book.needed(group) + 1}):
                await self._steps.wait()

    async def _wait_until_running(self, comm: Comm, groups: list[str], seconds: float) -> None:
        """Workers that are paused for memory take no data, so start one more if the group may grow."""
        group, deadline = groups[0], None
        count = max(min(self._paused_instances(group) + 1, self._autoscaler.ceiling(group)), 1)
        with self._autoscaler.awaiting({group: count}):
            await self._steps.take()
            while not (self._running(groups) and any(map(self._complete_instances, groups))):
                if comm.closed():
                    raise CommClosedError("the client has left")
                if self._paused_instances(group) < count:
                    if failure := self._autoscaler.why_hopeless(group, count):
                        raise WorkerStartError(failure)
                elif deadline is None:
                    deadline = self._clock() + seconds
                    self._tell(f"{group}: scatter is waiting, since every worker is paused for memory")
                elif self._clock() >= deadline:
                    raise WorkerTimeoutError(
                        f"For {seconds:g} s, every worker of the group {group!r} was too short of memory to "
                        "take scattered data. Release some results, or raise the group's memory or max."
                    )
                await self._steps.wait()

    def _complete_instances(self, group: str) -> int:
        """Those that stay, and of which every process has joined."""
        shape = self._registry.shapes.get(group)
        joined = self._registry.records(group, State.SERVING, State.BLOCKED)
        return sum(len(record.workers) >= shape.processes for record in joined) if shape else 0

    def _paused_instances(self, group: str) -> int:
        joined = self._registry.records(group, State.SERVING, State.BLOCKED)
        return sum(all(worker.status == Status.paused for worker in record.workers) for record in joined)

    def _running(self, groups: list[str]) -> list[str]:
        workers = (
            one
            for group in groups
            for record in self._registry.records(group, State.SERVING, State.BLOCKED)
            for one in record.workers
            if not reservation_of(one)
        )
        return [worker.address for worker in workers if worker.status is Status.running]
