"""Turns a model's work into the number of workers that each group should have."""

import contextlib
import logging
import math
from collections.abc import Callable, Collection, Iterator, Mapping

from distributed import Scheduler

from daskstack.agent.instances.drain_manager import DrainManager
from daskstack.agent.instances.pods import PodChoice, choose_pods
from daskstack.agent.instances.record import State
from daskstack.agent.instances.registry import Registry
from daskstack.agent.instances.scale_down import cheaper_group_for_results, room
from daskstack.agent.routing.router import Router
from daskstack.agent.scaling.demand import TaskLoad, workers_needed
from daskstack.agent.scaling.forecast import Capacity
from daskstack.agent.scaling.group_state import GroupState
from daskstack.agent.scaling.scale_requests import ScaleRequests
from daskstack.agent.scaling.task_load import LoadReader, ReadyWork
from daskstack.agent.scaling.wait_reasons import Wait
from daskstack.agent.scaling.waiting_work import WaitingWork
from daskstack.protocol.reports import GroupReport
from daskstack.protocol.units import Shape

logger = logging.getLogger("distributed.daskstack")


class Autoscaler:
    def __init__(
        self,
        scheduler: Scheduler,
        registry: Registry,
        router: Router,
        drains: DrainManager,
        load: LoadReader,
        requests: ScaleRequests,
        tell: Callable[[str], None],
    ) -> None:
        self._registry, self._router, self._drains = registry, router, drains
        self._load, self._requests = load, requests
        self._groups: dict[str, GroupState] = {}
        self._waiting_work = WaitingWork(scheduler, router, self._groups, tell)
        self._awaited: list[Mapping[str, int]] = []
        self._recently_busy: set[str | None] = set()

    def step(self, now: float, busy_clients: Collection[str], *, controller_is_away: bool) -> None:
        self._follow_shapes(now)
        shapes = self._registry.shapes
        for name, state in self._groups.items():
            state.bounds = self._requests.bounds(shapes[name], busy_clients)
        work = self._load.ready({name: state.bounds.ceiling for name, state in self._groups.items()})
        self._update_needs(work, now)
        # The most expensive group shrinks first, while cheaper workers are still there to take its results.
        for shape in sorted(shapes.values(), key=lambda one: one.size, reverse=True):
            self._resize(shape, work, now, controller_is_away)
        self._waiting_work.step(work, now)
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
        if (ceiling := self.ceiling(group)) < count:
            return f"The group {group!r} is held at {ceiling} workers at most. Scale it up first."
        return self._groups[group].wait.shortfall

    def pod_choices(self) -> dict[str, PodChoice]:
        return {
            name: choose_pods(state.wanted, self._registry.records(name))
            for name, state in self._groups.items()
        }

    def report(self, group: str) -> GroupReport:
        if (state := self._groups.get(group)) is None:
            return GroupReport()  # declared since the last step
        running = len(self._registry.serving(group))
        return GroupReport(
            demand=state.need,
            wanted=state.wanted,
            starting=max(state.wanted - running, 0),
            running=running,
            draining=len(self._registry.joined(group)) - running,
            waiting_tasks=state.wait.tasks,
            reason=state.wait.reason or state.scale_down.reason or "",
            start_seconds=round(state.timer.seconds, 2) if state.timer.starts else 0,
            drains=self._drains.completed[group],
        )

    def _follow_shapes(self, now: float) -> None:
        for name in self._groups.keys() - self._registry.shapes.keys():
            del self._groups[name]
        for name in self._registry.shapes.keys() - self._groups.keys():
            self._groups[name] = GroupState(Wait(self._registry.shapes[name]))
            # The workers of an earlier scheduler get a full idle timeout to rejoin and find work.
            self._groups[name].target.note(self._registry.units[name].replicas, now)

    def _update_needs(self, work: ReadyWork, now: float) -> None:
        horizons = {name: state.timer.seconds for name, state in self._groups.items()}
        upcoming = self._load.upcoming({name: self._capacity(name, now) for name in self._groups}, horizons)
        for name, state in self._groups.items():
            serving = len(self._registry.serving(name))
            for_work = workers_needed(
                self._registry.shapes[name],
                work.loads[name],
                upcoming.get(name, TaskLoad()),
                serving=serving,
                stored_bytes=self._stored_bytes(name),
                start_seconds=horizons[name],
            )
            for_recent_work = min(serving, 1) if name in self._recently_busy else 0
            state.need = max(for_work, for_recent_work, *(counts.get(name, 0) for counts in self._awaited))

    def _capacity(self, name: str, now: float) -> Capacity:
        state = self._groups[name]
        if self._registry.serving(name):
            return Capacity(max(state.wanted, 1), 0)
        has_fallback = self._registry.shapes[name].fallback is not None
        is_stuck = not state.bounds.ceiling or (self._router.is_stalled(name) and not has_fallback)
        return Capacity(max(state.wanted, 1), math.inf if is_stuck else state.timer.next_arrival(now))

    def _stored_bytes(self, name: str) -> int:
        return sum(worker.nbytes for worker in self._registry.workers[name])

    def _resize(self, shape: Shape, work: ReadyWork, now: float, controller_is_away: bool) -> None:
        state, ready = self._groups[shape.name], work.loads[shape.name]
        wanted = state.target.update(state.need, state.bounds, shape.idle_timeout, now)
        wanted = max(wanted, min(self._workers_for_results(shape), state.bounds.ceiling))
        if wanted != state.wanted:
            allowed = f"{state.bounds.floor} to {state.bounds.ceiling} allowed"
            why = f"{state.need} needed for {ready.tasks} ready tasks, {allowed}"
            logger.info("%s: %d -> %d workers (%s)", shape.name, state.wanted, wanted, why)
        state.wanted = wanted
        # Without the controller nobody would delete a drained pod, so it may as well go on serving.
        target = max(wanted, len(self._registry.joined(shape.name))) if controller_is_away else wanted
        state.scale_down = self._drains.resize(shape, target, work.pinned)
        serving = self._registry.serving(shape.name)
        state.timer.update(wanted, len(serving), now)
        executing = sum(len(worker.executing) for record in serving for worker in record.workers)
        state.wait = Wait(
            shape=shape,
            serving=len(serving),
            target=wanted,
            ceiling=state.bounds.ceiling,
            tasks=max(ready.tasks - executing, work.unplaced[shape.name]),
            seconds=state.timer.waited(now),
            trouble=self._registry.trouble(shape.name),
            controller_is_away=controller_is_away,
        )

    def _workers_for_results(self, shape: Shape) -> int:
        """The workers of this group that it takes to hold the results of idle, more expensive workers."""
        shapes, incoming = self._registry.shapes, 0
        for name, state in self._groups.items():
            unmovable = state.scale_down.unmovable_bytes
            if unmovable and cheaper_group_for_results(shapes[name], unmovable, shapes) == shape:
                incoming += unmovable
            if shapes[name].size > shape.size:
                incoming += self._drains.bytes_to_move(name, State.DRAINING)
        return (incoming + self._stored_bytes(shape.name)) // room(shape, 0) + 1 if incoming else 0
