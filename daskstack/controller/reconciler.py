"""Applies the decisions for one generation of a model, whenever anything about it changes."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable, Iterator
from dataclasses import replace

from daskstack.controller.changes import Changes
from daskstack.controller.memories import Memories
from daskstack.controller.platform import Platform
from daskstack.controller.replicas import SETTLE_SECONDS, Attention, sizes
from daskstack.controller.scheduler_health import SILENT_AFTER_SECONDS, SchedulerHealth
from daskstack.controller.sharing.shares import Shares
from daskstack.loops import Backoff, supervise
from daskstack.protocol.channel import Channel
from daskstack.protocol.client_controller import Wake
from daskstack.protocol.memory import Memory, Start, usual
from daskstack.protocol.reports import SchedulerReport
from daskstack.protocol.scheduler_controller import Demand, ScaleRequest
from daskstack.protocol.units import Step, Unit, UnitKind, earlier_step, scheduler_unit, step_of
from daskstack.protocol.usage import Tally

logger = logging.getLogger(__name__)

_LONGEST_RETRY_SECONDS = 5
# A scheduler without clients is also asked whenever somebody wants to know.
_IDLE_PING_TICKS = 30


class Reconciler:
    def __init__(
        self,
        model: str,
        name: str,
        platform: Platform,
        memories: Memories,
        shares: Shares,
        on_change: Callable[[], None],
        on_tally: Callable[[Tally], None],
    ) -> None:
        self.model, self.name, self._on_change, self._on_tally = model, name, on_change, on_tally
        # The open wakes of jobs. Those of callers that run no task only keep the scheduler awake.
        self.claims: list[Wake] = []
        self.outdated_since: float | None = None
        # While this is set, every instance is stopped. The units then follow their templates again.
        self.is_ending = False
        self.attention = Attention(absent_since=time.monotonic())
        # Kept when the scheduler goes, for the next one.
        self.scale_requests: list[ScaleRequest] = []
        self._platform, self._memories, self._shares = platform, memories, shares
        # When a wake found the scheduler asleep, and the first step that its start has waited for.
        self._woken_at: float | None = None
        self._wake_step: Step = "process"
        self.health = SchedulerHealth(scheduler_unit(self.units), time.monotonic())
        self.ping_is_due = asyncio.Event()
        self._ticks_since_ping = 0
        # Set, and replaced, when the scheduler answers or is found not to.
        self._verdict = asyncio.Event()
        self._scheduler: Channel | None = None
        self.changes = Changes()
        self._task = supervise(f"The scaling of {model}", self._run)

    @property
    def units(self) -> list[Unit]:
        return [one for one in self._platform.units(self.model) if one.declaration.generation == self.name]

    @property
    def report(self) -> SchedulerReport | None:
        """None while no scheduler is attached, and while its figures are stale."""
        demand = self.attention.demand
        return demand.report if demand and not self.health.silent_seconds else None

    @property
    def is_awake(self) -> bool:
        return (scheduler := scheduler_unit(self.units)) is not None and scheduler.replicas > 0

    @property
    def has_work(self) -> bool:
        if demand := self.attention.demand:
            return demand.is_used or demand.report.clients > 0
        # Only a unit that has served is held, and its scheduler may have yet to find a new controller.
        scheduler = scheduler_unit(self.units)
        running = (one.phase == "running" and not one.trouble for one in scheduler.live) if scheduler else ()
        return scheduler is not None and scheduler.is_held and any(running)

    @property
    def usual_wake_seconds(self) -> float:
        return usual(self._memories.recall(self.model).wakes, self._wake_step) or 0

    def is_unused(self, now: float) -> bool:
        return not (self.has_work or self.claims or now - self.attention.last_wake < SETTLE_SECONDS)

    def changed(self) -> None:
        if scheduler := scheduler_unit(self.units):
            self.health.observe(scheduler, time.monotonic())
            self._wake_step = earlier_step(self._wake_step, step_of(scheduler.trouble()))
        self.changes.announce()
        self._on_change()

    @contextlib.contextmanager
    def kept_awake(self, wake: Wake) -> Iterator[None]:
        if not self.is_awake and not self.attention.wakes:
            self._woken_at, self._wake_step = time.monotonic(), "process"
        self.attention.wakes += 1
        self.claims += [] if wake.code is None else [wake]
        self.changed()
        try:
            yield
        finally:
            self.attention.wakes -= 1
            self._woken_at = self._woken_at if self.attention.wakes else None
            self.attention.last_wake = time.monotonic()
            self.claims = [claim for claim in self.claims if claim is not wake]

    @contextlib.contextmanager
    def attached(self, channel: Channel, process: str) -> Iterator[None]:
        if self._scheduler:
            self._scheduler.close()
        self._scheduler, self.attention.demand = channel, None
        self.attention.absent_since = time.monotonic()
        self.health.attach(process)
        if self._woken_at is not None:
            wake = Start(round(time.monotonic() - self._woken_at, 1), self._wake_step)
            self._memories.learn(self.model, Memory(wakes=[*self._memories.recall(self.model).wakes, wake]))
            self._woken_at = None
        # A new one, so that what is due to this scheduler cannot go to the last one.
        self.ping_is_due = asyncio.Event()
        self._conclude()
        try:
            yield
        finally:
            if self._scheduler is channel:
                self._scheduler = self.attention.demand = None
                self.attention.absent_since = time.monotonic()
                self.health.detach()
                self._conclude()
                self.changed()

    async def probe(self) -> None:
        """Returns once it is known whether the scheduler answers now."""
        if self._scheduler and self.health.process and not self.health.silent_seconds:
            verdict = self._verdict
            self._ping()
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(verdict.wait(), SILENT_AFTER_SECONDS + 2)

    def hear_pong(self) -> None:
        was_silent = self.health.silent_seconds
        self.health.pong()
        self._conclude()
        if was_silent:
            logger.info("%s: the scheduler answers again after %d s", self.model, was_silent)
            self.changed()

    def hear(self, demand: Demand) -> None:
        self.health.runs_in(demand.report.instance)
        if demand.tally:
            self._on_tally(demand.tally)
            demand = replace(demand, tally=None)
        before, self.attention.demand = self.attention.demand, demand
        self.scale_requests = demand.scale_requests
        if before is None or before.learnt != demand.learnt:
            self._memories.learn(self.model, demand.learnt)
        # The report changes all the time, and no decision depends on it.
        if before is None or replace(before, report=demand.report) != demand:
            self.changed()

    def tick(self) -> None:
        # Some decisions turn on time alone, but none for a model that is asleep.
        if self._scheduler or self.is_ending or any(unit.replicas for unit in self.units):
            self._check_scheduler()
            self.changed()

    def close(self) -> None:
        self._task.cancel()
        self._conclude()
        self.changed()

    def _check_scheduler(self) -> None:
        was_silent = self.health.silent_seconds
        self.health.tick(scheduler_unit(self.units), time.monotonic())
        if self.health.silent_seconds and not was_silent:
            logger.warning("%s: the scheduler does not answer", self.model)
            self._conclude()
        self._ticks_since_ping += 1
        is_used = self.report is not None and self.report.clients > 0
        if (
            self._scheduler
            and self.health.process
            and (is_used or self._ticks_since_ping >= _IDLE_PING_TICKS)
        ):
            self._ping()

    def _ping(self) -> None:
        if not self.health.awaits_pong:
            self._ticks_since_ping = 0
            self.health.ping()
            self.ping_is_due.set()

    def _conclude(self) -> None:
        self._verdict.set()
        self._verdict = asyncio.Event()

    async def _run(self) -> None:
        backoff = Backoff(0.1, _LONGEST_RETRY_SECONDS)
        async for _ in self.changes.follow():
            try:
                await self._apply()
                backoff.reset()
            except OSError as error:
                logger.warning("%s: cannot scale, will retry: %s", self.model, error)
                await backoff.wait()
                self.changed()

    async def _apply(self) -> None:
        units = self.units
        wanted = sizes(units, self.attention, time.monotonic(), self._shares.most_replicas(units))
        if self.is_ending:
            wanted = {unit.name: 0 for unit in units}
        changes = [self._change(unit, wanted.get(unit.name, unit.replicas)) for unit in units]
        if not any(wanted.values()) and all(map(_has_stopped, units)):
            held = [unit for unit in units if unit.is_held]
            changes += map(self._platform.release, held)
            if self.is_ending and not held:
                self.is_ending = False
                self.changed()
        elif self._scheduler and not self.is_ending:
            changes += (self._platform.hold(unit) for unit in units if not unit.is_held)
        for outcome in await asyncio.gather(*changes, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome

    async def _change(self, unit: Unit, replicas: int) -> None:
        demand = self.attention.demand if unit.kind is UnitKind.WORKER else None
        retire = {one.name for one in unit.live} & demand.retire if demand else set()
        # Before the resize, which would start their whole grace period.
        if demand and (kill := {one.name for one in unit.instances} & demand.kill):
            await self._platform.kill(unit, kill)
        if (overdue := self.health.overdue) and any(one.name == overdue for one in unit.live):
            logger.warning("%s: killing %s, which does not answer", self.model, overdue)
            await self._platform.kill(unit, [overdue])
        if replicas != unit.replicas or retire:
            await self._platform.resize(unit, replicas, retire)


def _has_stopped(unit: Unit) -> bool:
    """A worker that is stopping gets no task. A scheduler that is stopping still has its port."""
    return not (unit.replicas or (unit.live if unit.kind is UnitKind.WORKER else unit.instances))
