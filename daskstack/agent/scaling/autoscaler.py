"""Turns a model's work into the number of workers that each group should have."""

import contextlib
import itertools
import logging
import math
from collections.abc import Collection, Iterator, Mapping
from dataclasses import replace

from distributed import Scheduler

from daskstack.agent.instances.drain_manager import DrainManager
from daskstack.agent.instances.pods import PodChoice, choose_pods
from daskstack.agent.instances.record import IMPAIRED, State
from daskstack.agent.instances.registry import Registry
from daskstack.agent.instances.scale_down import cheaper_group_for_results, cheaper_groups, room
from daskstack.agent.news import News
from daskstack.agent.reservations.book import Reservations
from daskstack.agent.routing.router import Router
from daskstack.agent.scaling.group_state import GroupState
from daskstack.agent.scaling.need_reader import NeedReader
from daskstack.agent.scaling.scale_requests import ScaleRequests
from daskstack.agent.scaling.starts import ASSUMED_SECONDS, Starts, StartTimes
from daskstack.agent.scaling.target import within_model_limit
from daskstack.agent.scaling.task_load import LoadReader, ReadyWork
from daskstack.agent.scaling.wait_reader import WaitReader
from daskstack.agent.scaling.wait_reasons import Wait
from daskstack.agent.scaling.waiting_work import WaitingWork
from daskstack.protocol.constants import MOST_WORKERS
from daskstack.protocol.memory import usual
from daskstack.protocol.reports import GroupReport
from daskstack.protocol.shares import Claim, describe_pool
from daskstack.protocol.units import Shape, how_many_fit

logger = logging.getLogger("distributed.daskstack")

# A worker counts as idle only after this, or a job would lose it between two of its tasks.
YIELD_SECONDS = 2


class Autoscaler:
    def __init__(
        self,
        scheduler: Scheduler,
        registry: Registry,
        router: Router,
        drains: DrainManager,
        load: LoadReader,
        requests: ScaleRequests,
        reservations: Reservations,
        news: News,
    ) -> None:
        self._registry, self._router, self._drains = registry, router, drains
        self._load, self._requests, self._reservations = load, requests, reservations
        self._groups: dict[str, GroupState] = {}
        self.start_times = StartTimes()
        self._needs = NeedReader(registry, router, load, reservations, self.start_times, self._groups)
        self._waits = WaitReader(scheduler, registry)
        self._waiting_work = WaitingWork(scheduler, registry, router, load.tasks, self._groups, news)
        self._awaited: list[Mapping[str, int]] = []
        self._recently_busy: set[str | None] = set()
        # The addresses of the workers that some task insisted on at the last step.
        self.pinned: Collection[str] = ()

    def step(self, now: float, busy_clients: Collection[str], *, controller_is_away: bool) -> None:
        self._follow_shapes(now)
        shapes = self._registry.shapes
        for name, state in self._groups.items():
            state.bounds = self._requests.bounds(shapes[name], busy_clients)
        work = self._load.ready({name: state.bounds.ceiling for name, state in self._groups.items()})
        self.pinned = work.pinned
        self._update_needs(work, now)
        # The most expensive group shrinks first, while cheaper workers are still there to take its results.
        for shape in sorted(shapes.values(), key=lambda one: one.size, reverse=True):
            self._resize(shape, work, now, controller_is_away)
        self._waiting_work.step(work, busy_clients, now)
        self._recently_busy.clear()

    def note_busy(self, group: str | None) -> None:
        """Work that came and went between two steps must still restart the group's idle timeout."""
        self._recently_busy.add(group)

    @contextlib.contextmanager
    def awaiting(self, counts: Mapping[str, int]) -> Iterator[None]:
        """Need these workers during the block, for a caller that has no task to show for them."""
        self._awaited.append(counts)
        try:
            yield
        finally:
            self._awaited.remove(counts)

    def ceiling(self, group: str) -> int:
        return self._groups[group].bounds.ceiling if group in self._groups else 0

    def why_hopeless(self, group: str, count: int) -> str | None:
        """Why waiting for `count` workers of the group is pointless."""
        if group not in self._groups:
            return f"The group {group!r} has been removed."
        if self._groups[group].bounds.is_capped and self.ceiling(group) < count:
            return f"A model may have {MOST_WORKERS:,} Dask workers in all its groups."
        if (ceiling := self.ceiling(group)) < count:
            return f"The group {group!r} is held at {ceiling} workers at most. Scale it up first."
        shape = self._groups[group].wait.shape
        if (most := how_many_fit(shape.requests, shape.capacity)) < count:
            pool = describe_pool(shape.pool, shape.capacity)
            return f"At most {most:g} workers of the group {group!r} fit in {pool}. Ask for fewer."
        return self._groups[group].wait.shortfall

    @property
    def only_queues(self) -> bool:
        """Whether nothing runs or starts until a pool has room."""
        is_queued = any(one.wait.queue.workers and not one.wait.target for one in self._groups.values())
        return is_queued and self._runs_nothing()

    def pod_choices(self) -> dict[str, PodChoice]:
        choices = {}
        for name, state in self._groups.items():
            replicas = state.wait.target + state.wait.impaired.count + state.wait.queue.trial
            choices[name] = choose_pods(replicas, self._registry.records(name))
            is_beyond_max = choices[name].replicas > state.wait.shape.max
            state.is_surging = is_beyond_max and (state.is_surging or replicas > state.wanted)
        return choices

    def claims(self) -> dict[str, Claim]:
        return {name: self._claim(name, state) for name, state in self._groups.items()}

    def surging(self) -> frozenset[str]:
        """As of the latest `pod_choices`."""
        return frozenset(name for name, state in self._groups.items() if state.is_surging)

    def report(self, group: str) -> GroupReport:
        if (state := self._groups.get(group)) is None:
            return GroupReport()  # declared since the last step
        running, blocked = len(self._registry.serving(group)), len(self._registry.records(group, *IMPAIRED))
        return GroupReport(
            demand=state.need,
            wanted=state.wanted,
            starting=max(state.wait.target - running, 0),
            running=running,
            draining=len(self._registry.joined(group)) - running - blocked,
            waiting_tasks=state.wait.tasks,
            reason=state.wait.reason or state.scale_down.reason or "",
            start_seconds=state.outlook.usual_seconds,
            drains=self._drains.completed[group],
            blocked=blocked,
            queued=state.wait.queue.workers,
            failed_starts=state.failed_starts,
        )

    def _claim(self, group: str, state: GroupState) -> Claim:
        wait, starts = state.wait, self.start_times.of(state.wait.shape)
        asked = wait.target + wait.impaired.count + wait.queue.workers
        need = asked if wait.needs_successor else state.claimed
        return Claim(
            wanted=max(state.wanted, need),
            need=need,
            awaited=self._reservations.awaited(group),
            reserved=self._reservations.held(group),
            delay=wait.queue.delay,
            start_seconds=usual(starts, "image") or usual(starts, "process") or ASSUMED_SECONDS["process"],
            is_blocked=bool(wait.queue.workers and wait.tasks and not wait.target) and self._runs_nothing(),
        )

    def _runs_nothing(self) -> bool:
        is_starting = any(one.wait.serving < one.wait.target for one in self._groups.values())
        workers = itertools.chain.from_iterable(self._registry.workers.values())
        return not is_starting and not any(worker.processing for worker in workers)

    def _follow_shapes(self, now: float) -> None:
        for name in self._groups.keys() - self._registry.shapes.keys():
            del self._groups[name]
        for name in self._registry.shapes.keys() - self._groups.keys():
            self._groups[name] = GroupState(Wait(self._registry.shapes[name]), Starts(self.start_times))
            # The workers of an earlier scheduler get a full idle timeout to rejoin and find work.
            self._groups[name].target.note(self._registry.units[name].replicas, now)

    def _update_needs(self, work: ReadyWork, now: float) -> None:
        for name, for_work in self._needs.read(work, now).items():
            for_recent_work = int(name in self._recently_busy and bool(self._registry.serving(name)))
            awaited = (counts.get(name, 0) for counts in self._awaited)
            self._groups[name].need = max(for_work, for_recent_work, *awaited)

    def _resize(self, shape: Shape, work: ReadyWork, now: float, controller_is_away: bool) -> None:
        state, ready = self._groups[shape.name], work.loads[shape.name]
        others = (one for one in self._groups.values() if one is not state)
        taken = sum(one.wanted * one.wait.shape.processes for one in others)
        state.bounds = within_model_limit(state.bounds, shape, taken)
        bounds, allowance = state.bounds, self._registry.allowances.get(shape.name)
        busy = state.busy.update(state.need, bounds, min(shape.idle_timeout, YIELD_SECONDS), now)
        state.claimed = max(busy, min(self._workers_for_results(shape), bounds.ceiling))
        if allowance:
            bounds = replace(bounds, ceiling=min(bounds.ceiling, max(allowance.ceiling, busy)))
        wanted = max(state.target.update(state.need, bounds, shape.idle_timeout, now), state.claimed)
        if wanted != state.wanted:
            allowed = f"{state.bounds.floor} to {state.bounds.ceiling} allowed"
            why = f"{state.need} needed for {ready.tasks} ready tasks, {allowed}"
            logger.info("%s: %d -> %d workers (%s)", shape.name, state.wanted, wanted, why)
        state.wanted = wanted
        target = min(wanted, allowance.ceiling) if allowance else wanted
        # Without the controller nobody would delete a drained pod, so it may as well go on serving.
        target = max(target, len(self._registry.joined(shape.name))) if controller_is_away else target
        keeps_paid = self._keeps_paid(shape, state, now) and not allowance
        pinned = {*work.pinned, *self._reservations.addresses}
        state.scale_down = self._drains.resize(shape, target, pinned, keeps_paid=keeps_paid)
        if allowance and allowance.waiters:
            self._drains.hasten(shape, pinned)
        state.wait = self._waits.read(
            shape,
            state,
            work,
            now,
            has_progressed=shape.name in self._recently_busy,
            controller_is_away=controller_is_away,
        )

    def _keeps_paid(self, shape: Shape, state: GroupState, now: float) -> bool:
        """Whether surplus workers stay where their nodes do. They wait as long as a new node takes."""
        serving = len(self._registry.serving(shape.name))
        state.surplus_since = min(state.surplus_since, now) if serving > state.wanted else math.inf
        seconds = usual(self.start_times.of(shape), "node") or 0
        may_stay = serving <= state.bounds.ceiling and not self._registry.pool(shape).is_contended
        return may_stay and 0 <= now - state.surplus_since < seconds

    def _workers_for_results(self, shape: Shape) -> int:
        """The workers of this group that it takes to hold the results of more expensive ones that leave."""
        shapes, incoming = self._registry.shapes, 0
        for name, state in self._groups.items():
            unmovable = state.scale_down.unmovable_bytes
            if unmovable and cheaper_group_for_results(shapes[name], unmovable, shapes) == shape:
                incoming += unmovable
            if shapes[name].size > shape.size:
                incoming += self._bytes_from_drains(shapes[name], shape)
            for record in self._registry.records(name, State.REPLACING, State.TERMINATING):
                # A terminating instance cannot wait to see whether its successor gets a node.
                is_for_cheaper = record.state is State.TERMINATING or not record.needs_successor
                size = record.homeless_bytes
                if size and is_for_cheaper and cheaper_group_for_results(shapes[name], size, shapes) == shape:
                    incoming += size
        return (incoming + self._registry.stored_bytes(shape.name)) // room(shape, 0) + 1 if incoming else 0

    def _bytes_from_drains(self, source: Shape, shape: Shape) -> int:
        """At least 1 until those drains are over, since their running tasks have results still to come."""
        registry, draining = self._registry, self._registry.records(source.name, State.DRAINING)
        size = sum(
            max(record.stranded_bytes, any(one.processing or one.has_what for one in record.workers))
            for record in draining
        )
        if not size or registry.serving(shape.name):
            return size
        if any(map(registry.serving, [source.name, *cheaper_groups(source, registry.shapes)])):
            return 0
        return size if cheaper_group_for_results(source, size, registry.shapes) == shape else 0
