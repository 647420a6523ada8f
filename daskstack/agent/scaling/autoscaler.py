"""Turns a model's work into the number of workers that each group should have."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Collection
from dataclasses import dataclass, field

from distributed import Scheduler

from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.instances.drain_manager import Departures
from daskstack.agent.instances.registry import Fleet
from daskstack.agent.instances.scale_down import Retirement, cheaper_home, room
from daskstack.agent.routing.router import Router
from daskstack.agent.routing.routes import Route
from daskstack.agent.scaling.demand import Load, workers_needed
from daskstack.agent.scaling.forecast import Capacity
from daskstack.agent.scaling.scale_requests import Holds
from daskstack.agent.scaling.target import Bounds, StartTimer, Target
from daskstack.agent.scaling.task_load import Survey, Surveyor
from daskstack.agent.scaling.wait_reasons import Narrator, Wait
from daskstack.errors import WorkerStartError
from daskstack.protocol.channel import Message
from daskstack.protocol.constants import Shape

logger = logging.getLogger("distributed.daskstack")


@dataclass
class GroupState:
    target: Target = field(default_factory=Target)
    timer: StartTimer = field(default_factory=StartTimer)
    narrator: Narrator = field(default_factory=Narrator)
    bounds: Bounds = field(default_factory=lambda: Bounds(0, 0))
    retirement: Retirement = field(default_factory=Retirement)
    wait: Wait | None = None
    need: int = 0
    wanted: int = 0


class Scaler:
    def __init__(
        self,
        scheduler: Scheduler,
        fleet: Fleet,
        router: Router,
        departures: Departures,
        tell: Callable[[str], None],
    ) -> None:
        self._scheduler, self._fleet, self._router, self._departures = scheduler, fleet, router, departures
        self._tell = tell
        self.surveyor = Surveyor(scheduler, fleet, router)
        self.holds = Holds()
        self.groups: dict[str, GroupState] = {}
        # Workers that callers are waiting for without a task, as `scatter` does: (group, count).
        self.awaited: Counter[tuple[str, int]] = Counter()
        # Groups that finished a task since the last step, however short it was.
        self.recently_busy: set[str | None] = set()

    def step(self, now: float, jobs_at_work: Collection[str], *, controller_is_away: bool) -> None:
        self._follow_shapes(now)
        self.holds.expire(now)
        self._departures.follow_platform()
        shapes = self._fleet.shapes
        for name, state in self.groups.items():
            state.bounds = self.holds.bounds(shapes[name], jobs_at_work)
        survey = self.surveyor.survey({name: state.bounds.ceiling for name, state in self.groups.items()})
        needs = self._needs(survey, now)
        # The dearest first, so that the cheaper ones are still there to take their results.
        for shape in sorted(shapes.values(), key=lambda one: one.size, reverse=True):
            self._resize(shape, needs[shape.name], survey, now, controller_is_away)
        stalled = {name for name, state in self.groups.items() if state.wait and state.wait.is_stalled}
        self._router.open_fallbacks(
            stalled, {route for route in survey.may_spill if self._spills(route, survey)}
        )
        for name, state in self.groups.items():
            self._explain(name, state, now)
        self.recently_busy.clear()

    def request(self) -> Message:
        """The counts for the controller, and the instances that it should end."""
        workers, retire = {}, set(self._departures.retired)
        for name, state in self.groups.items():
            joined, live = self._fleet.instances[name], self._fleet.units[name].live
            drains = self._departures.draining(name)
            draining = drains.values()
            # One that got SIGTERM by hand holds its place until the platform is told too.
            retire |= {instance for instance, drain in drains.items() if drain.forced}
            staying = len(joined) - sum(drain.forced or drain.is_complete for drain in draining)
            # The results of a worker that is being stopped need somewhere to go.
            successors = int(
                not staying and any(drain.forced and not drain.is_complete for drain in draining)
            )
            workers[name] = max(state.wanted, staying, successors)
            absent = [one for one in live if one.name not in joined and one.name not in retire]
            # A fresh instance has no back-off, which one that crashed under a task would sit out.
            crashed = {one.name for one in absent if one.name in self._fleet.proven and one.trouble}
            starting = sorted((one for one in absent if one.name not in crashed), key=lambda one: one.phase)
            retire |= crashed | {
                one.name for one in starting[: max(staying + len(starting) - workers[name], 0)]
            }
        return {"workers": workers, "retire": sorted(retire)}

    def report(self) -> dict[str, Message]:
        report = {}
        for name, state in self.groups.items():
            running = len(self._departures.serving(name))
            report[name] = {
                "demand": state.need,
                "wanted": state.wanted,
                "starting": max(state.wanted - running, 0),
                "running": running,
                "draining": len(self._departures.draining(name)),
                "waiting_tasks": state.wait.tasks if state.wait else 0,
                "reason": (state.wait.reason if state.wait else "") or state.retirement.reason,
                "start_seconds": round(state.timer.seconds, 2) if state.timer.starts else 0,
                "drains": self._departures.completed[name],
            }
        return report

    def _follow_shapes(self, now: float) -> None:
        for name in self.groups.keys() - self._fleet.shapes.keys():
            del self.groups[name]
        for name in self._fleet.shapes.keys() - self.groups.keys():
            self.groups[name] = GroupState()
            # The workers of an earlier scheduler get a full idle window to rejoin and find work.
            self.groups[name].target.note(self._fleet.units[name].replicas, now)

    def _needs(self, survey: Survey, now: float) -> dict[str, int]:
        horizons = {name: state.timer.seconds for name, state in self.groups.items()}
        upcoming = self.surveyor.upcoming({name: self._capacity(name, now) for name in self.groups}, horizons)
        needs = {}
        for name, shape in self._fleet.shapes.items():
            serving = self._departures.serving(name)
            for_work = workers_needed(
                shape,
                survey.ready.get(name, Load()),
                upcoming.get(name, Load()),
                serving=len(serving),
                stored_bytes=self._stored_bytes(name),
                start_seconds=horizons[name],
            )
            for_callers = [
                count for (group, count), callers in self.awaited.items() if group == name and callers
            ]
            needs[name] = max(for_work, int(name in self.recently_busy and bool(serving)), *for_callers)
        return needs

    def _capacity(self, name: str, now: float) -> Capacity:
        state = self.groups[name]
        if self._departures.serving(name):
            return Capacity(max(state.wanted, 1), 0)
        has_stand_in = bool(self._fleet.shapes[name].fallback)
        is_stuck = not state.bounds.ceiling or (self._router.is_stalled(name) and not has_stand_in)
        return Capacity(max(state.wanted, 1), math.inf if is_stuck else state.timer.next_arrival(now))

    def _stored_bytes(self, name: str) -> int:
        return sum(worker.nbytes for worker in self._fleet.workers[name])

    def _resize(self, shape: Shape, need: int, survey: Survey, now: float, controller_is_away: bool) -> None:
        state, ready = self.groups[shape.name], survey.ready.get(shape.name, Load())
        state.need = need
        wanted = state.target.update(need, state.bounds, shape.idle_timeout, now)
        wanted = max(wanted, min(self._homes_needed(shape), state.bounds.ceiling))
        if wanted != state.wanted:
            allowed = f"{state.bounds.floor} to {state.bounds.ceiling} allowed"
            why = f"{need} needed for {ready.tasks} ready tasks, {allowed}"
            logger.info("%s: %d -> %d workers (%s)", shape.name, state.wanted, wanted, why)
        state.wanted = wanted
        # With nobody to end a drained worker, it would only stand idle.
        target = max(wanted, len(self._fleet.instances[shape.name])) if controller_is_away else wanted
        state.retirement = self._departures.resize(shape, target, survey.pinned)
        serving = self._departures.serving(shape.name)
        state.timer.update(wanted, len(serving), now)
        executing = sum(len(worker.executing) for workers in serving.values() for worker in workers)
        state.wait = Wait(
            shape=shape,
            serving=len(serving),
            target=wanted,
            ceiling=state.bounds.ceiling,
            tasks=max(ready.tasks - executing, survey.unplaced[shape.name]),
            seconds=state.timer.waited(now),
            trouble=self._fleet.trouble(shape.name),
            controller_is_away=controller_is_away,
        )

    def _spills(self, route: Route, survey: Survey) -> bool:
        """Whether each preferred group is at its maximum and busy, or is not delivering."""

        def is_no_use(name: str) -> bool:
            wait = self.groups[name].wait
            assert wait is not None
            if wait.serving >= wait.ceiling:
                return survey.ready[name].shares >= wait.serving - 1e-6
            is_late = route.wait is not None and wait.serving < wait.target and wait.seconds >= route.wait
            return is_late or bool(wait.failure)

        return all(map(is_no_use, route.groups))

    def _homes_needed(self, shape: Shape) -> int:
        """Workers of this group for the results that keep dearer workers from going."""
        incoming = 0
        for name, state in self.groups.items():
            homeless = state.retirement.homeless_bytes
            if homeless and cheaper_home(self._fleet.shapes[name], homeless, self._fleet.shapes) == shape:
                incoming += homeless
            if self._fleet.shapes[name].size > shape.size:
                drains = self._departures.draining(name).values()
                incoming += sum(
                    task.nbytes for drain in drains if not drain.forced for task in drain.stranded()
                )
        return (incoming + self._stored_bytes(shape.name)) // room(shape, 0) + 1 if incoming else 0

    def _explain(self, name: str, state: GroupState, now: float) -> None:
        wait = state.wait
        assert wait is not None
        if wait.failure and self._fail_waiting_work(name, state, wait.failure):
            return
        is_awaited = bool(wait.tasks or state.bounds.floor or state.need)
        if is_awaited and wait.reason:
            if state.narrator.should_tell(f"{wait.serving} {wait.reason}", now):
                self._tell(str(wait))
        elif state.retirement.reason and state.bounds.ceiling < wait.serving:
            # Said once: the caller asked for fewer, and nothing will change by itself.
            if state.narrator.should_tell(state.retirement.reason, now, reminder=math.inf):
                self._tell(f"{name}: asked for {state.wanted} workers, {state.retirement.reason}")
        else:
            state.narrator.should_tell("", now)

    def _fail_waiting_work(self, name: str, state: GroupState, failure: str) -> bool:
        def is_hopeless(group: str) -> bool:
            other = self.groups.get(group)
            return other is None or bool(other.wait and other.wait.failure)

        hopeless = [
            task
            for task in (*self._scheduler.unrunnable, *self._scheduler.queued)
            if name in (route := self._router.route(task)).groups
            and all(map(is_hopeless, (*self._router.groups(route), *route.fallback)))
        ]
        scheduler_ops.fail(self._scheduler, hopeless, WorkerStartError(failure))
        if hopeless or not state.need:
            # The broken instances go now, so that the next attempt starts afresh.
            state.target.forget()
        return bool(hopeless)
