"""Reads the scheduler's tasks into each group's load."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from distributed import Scheduler
from distributed.scheduler import TaskPrefix, TaskState

from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.instances.registry import Fleet, group_of
from daskstack.agent.routing import routes
from daskstack.agent.routing.router import Router
from daskstack.agent.routing.routes import Route
from daskstack.agent.scaling.demand import Load
from daskstack.agent.scaling.estimates import Timing, Timings
from daskstack.agent.scaling.forecast import Capacity, Step, ready_times

# The forecast looks this far into the waiting tasks, by priority.
_FORECAST_TASKS = 2000


@dataclass
class Survey:
    ready: dict[str, Load] = field(default_factory=lambda: defaultdict(Load))
    # Of the ready tasks, those that no worker has.
    unplaced: Counter[str] = field(default_factory=Counter)
    # Workers that some task insists on.
    pinned: set[str] = field(default_factory=set)
    may_spill: set[Route] = field(default_factory=set)


class Surveyor:
    def __init__(self, scheduler: Scheduler, fleet: Fleet, router: Router) -> None:
        self._scheduler, self._fleet, self._router = scheduler, fleet, router
        # Dask keeps no list of the tasks that wait for their inputs.
        self.waiting: set[TaskState] = set()
        self.timings = Timings()
        # Of the latest survey.
        self._running: dict[TaskPrefix, list[float]] = {}
        self._estimates: dict[TaskPrefix, Timing] = {}

    def survey(self, ceilings: Mapping[str, int]) -> Survey:
        survey, route_of = Survey(), self._router.route
        self._running, self._estimates = self._running_times(), {}
        kinds: Counter[tuple[Route, TaskPrefix]] = Counter()
        # Only plain tasks queue, and there may be a great many.
        for prefix, count in Counter(map(attrgetter("group.prefix"), self._scheduler.queued)).items():
            kinds[self._router.default, prefix] = count
        for task in self._scheduler.unrunnable:
            is_pinned = task.worker_restrictions or task.host_restrictions
            if not is_pinned and not self._router.backpressure.holds_for_others(task):
                kinds[route_of(task), task.prefix] += 1
        for (route, _), count in kinds.items():
            survey.unplaced.update(dict.fromkeys(route.groups, count))
        for worker in self._scheduler.workers.values():
            here = group_of(worker)
            for task in worker.processing:
                route = route_of(task)
                if task.worker_restrictions or task.host_restrictions:
                    survey.pinned.add(worker.address)
                    route = Route((here,) if here else ())
                # A task that has seceded takes no thread, but its worker must stay.
                if task in worker.long_running:
                    survey.pinned.add(worker.address)
                else:
                    kinds[route, task.prefix] += 1
        for task in self.waiting:
            if task.worker_restrictions:
                survey.pinned |= task.worker_restrictions
        for (route, prefix), count in kinds.items():
            if route.fallback:
                survey.may_spill.add(route)
            self._spread(survey.ready, route, count, self._timing(prefix), ceilings)
        return survey

    def upcoming(self, capacities: Mapping[str, Capacity], horizons: Mapping[str, float]) -> dict[str, Load]:
        """Per group, the work that will be ready by the time a worker started now could take it."""
        loads: dict[str, Load] = defaultdict(Load)
        for task, step, ready in ready_times(self._next_tasks(), self._step, capacities):
            if task.state == "waiting" and step.group in horizons and ready <= horizons[step.group]:
                loads[step.group].add(1, step.share, self._timing(task.prefix))
        return loads

    def _timing(self, prefix: TaskPrefix) -> Timing:
        if prefix not in self._estimates:
            self._estimates[prefix] = self.timings.estimate(prefix.name, self._running.get(prefix, ()))
        return self._estimates[prefix]

    def _next_tasks(self) -> Collection[TaskState]:
        """Empty where one group has all the work, since its ready tasks then tell enough."""
        if not self.waiting or not self._router.has_routed_tasks:
            return ()
        running = [task for worker in self._scheduler.workers.values() for task in worker.processing]
        ready = [*running, *self._scheduler.unrunnable, *self._scheduler.queued]
        soonest = heapq.nsmallest(_FORECAST_TASKS, [*ready, *self.waiting], key=scheduler_ops.priority)
        # And a task of each later stage, however far back it stands.
        return [*soonest, *{self._router.route(task): task for task in self.waiting}.values()]

    def _step(self, task: TaskState) -> Step[TaskState]:
        route = self._router.route(task)
        shape = self._fleet.shapes.get(route.groups[0]) if route.groups else None
        seconds = self._timing(task.prefix).seconds
        if seconds and task.processing_on:
            seconds = max(seconds - task.processing_on.executing.get(task, 0), 0)
        share = routes.share(route.resources, shape) if shape else 0
        return Step(shape.name if shape else "", share, seconds, task.waiting_on or ())

    def _spread(
        self,
        loads: dict[str, Load],
        route: Route,
        count: float,
        timing: Timing,
        ceilings: Mapping[str, int],
    ) -> None:
        """Work that several groups may take fills them in order, each up to its limit."""
        shapes = [
            self._fleet.shapes[name] for name in self._router.groups(route) if name in self._fleet.shapes
        ]
        for shape in shapes:
            share = routes.share(route.resources, shape)
            room = max(ceilings[shape.name] - loads[shape.name].shares, 0) / share
            taken = count if shape is shapes[-1] else min(count, room)
            if taken > 0:
                loads[shape.name].add(taken, share, timing)
            # A group that cannot get nodes goes on asking for them, but takes nothing off the next.
            is_late = route.wait is not None and len(self._fleet.instances[shape.name]) < ceilings[shape.name]
            if not self._router.is_stalled(shape.name) and not is_late:
                count -= taken

    def _running_times(self) -> dict[TaskPrefix, list[float]]:
        running = defaultdict(list)
        for worker in self._scheduler.workers.values():
            for task, seconds in worker.executing.items():
                if task in worker.processing:
                    running[task.prefix].append(seconds)
        return running
