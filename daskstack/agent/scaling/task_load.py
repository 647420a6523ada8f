"""Reads the scheduler's tasks into each group's load."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from operator import attrgetter

from distributed import Scheduler
from distributed.scheduler import TaskPrefix, TaskState

from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.instances.registry import Registry, group_of
from daskstack.agent.routing import routes
from daskstack.agent.routing.router import Router
from daskstack.agent.routing.routes import Route
from daskstack.agent.scaling.demand import TaskLoad
from daskstack.agent.scaling.estimates import Timing, Timings
from daskstack.agent.scaling.forecast import Capacity, Step, ready_times

# The forecast looks this far into the waiting tasks, by priority.
_FORECAST_TASKS = 2000


@dataclass
class ReadyWork:
    loads: dict[str, TaskLoad] = field(default_factory=lambda: defaultdict(TaskLoad))
    # The number of ready tasks that no worker has.
    unplaced: Counter[str] = field(default_factory=Counter)
    # Workers that some task insists on.
    pinned: set[str] = field(default_factory=set)
    with_fallback: set[Route] = field(default_factory=set)


class LoadReader:
    def __init__(self, scheduler: Scheduler, registry: Registry, router: Router) -> None:
        self._scheduler, self._registry, self._router = scheduler, registry, router
        # Dask keeps no list of the tasks that wait for their inputs.
        self._waiting: set[TaskState] = set()
        self._timings = Timings()
        # As of the latest call of `ready`.
        self._running: dict[TaskPrefix, list[float]] = {}
        self._estimates: dict[TaskPrefix, Timing] = {}

    def task_waits(self, task: TaskState) -> None:
        self._waiting.add(task)

    def task_stops_waiting(self, task: TaskState) -> None:
        self._waiting.discard(task)

    def task_finished(self, task: TaskState, seconds: float) -> None:
        self._timings.finished(task.prefix.name, seconds)

    def ready(self, ceilings: Mapping[str, int]) -> ReadyWork:
        work, route_of = ReadyWork(), self._router.route
        self._running, self._estimates = self._running_times(), {}
        kinds: Counter[tuple[Route, TaskPrefix]] = Counter()
        # Only plain tasks queue, and there may be a great many.
        for prefix, count in Counter(map(attrgetter("group.prefix"), self._scheduler.queued)).items():
            kinds[self._router.default, prefix] = count
        for task in self._scheduler.unrunnable:
            is_pinned = task.worker_restrictions or task.host_restrictions
            if not is_pinned and not self._router.backpressure.waits_for_consumers(task):
                kinds[route_of(task), task.prefix] += 1
        for (route, _), count in kinds.items():
            work.unplaced.update(dict.fromkeys(route.groups, count))
        for worker in self._scheduler.workers.values():
            here = group_of(worker)
            for task in worker.processing:
                route = route_of(task)
                if task.worker_restrictions or task.host_restrictions:
                    work.pinned.add(worker.address)
                    route = Route((here,) if here else ())
                # A task that has seceded takes no thread, but its worker must stay.
                if task in worker.long_running:
                    work.pinned.add(worker.address)
                else:
                    kinds[route, task.prefix] += 1
        for task in self._waiting:
            if task.worker_restrictions:
                work.pinned |= task.worker_restrictions
        for (route, prefix), count in kinds.items():
            if route.fallback:
                work.with_fallback.add(route)
            self._spread(work.loads, route, count, self._timing(prefix), ceilings)
        return work

    def upcoming(
        self, capacities: Mapping[str, Capacity], horizons: Mapping[str, float]
    ) -> dict[str, TaskLoad]:
        """Per group, the work that will be ready by the time a worker started now could take it."""
        loads: dict[str, TaskLoad] = defaultdict(TaskLoad)
        for task, step, ready in ready_times(self._next_tasks(), self._step, capacities):
            if task.state == "waiting" and step.group in horizons and ready <= horizons[step.group]:
                loads[step.group].add(1, step.share, self._timing(task.prefix))
        return loads

    def _timing(self, prefix: TaskPrefix) -> Timing:
        if prefix not in self._estimates:
            self._estimates[prefix] = self._timings.estimate(prefix.name, self._running.get(prefix, ()))
        return self._estimates[prefix]

    def _next_tasks(self) -> Collection[TaskState]:
        """Empty where one group has all the work, since its ready tasks then tell enough."""
        if not self._waiting or not self._router.has_routed_tasks:
            return ()
        running = [task for worker in self._scheduler.workers.values() for task in worker.processing]
        ready = [*running, *self._scheduler.unrunnable, *self._scheduler.queued]
        soonest = heapq.nsmallest(_FORECAST_TASKS, [*ready, *self._waiting], key=scheduler_ops.priority)
        # One task of each route is added, so that a late stage is seen however low its priority.
        return [*soonest, *{self._router.route(task): task for task in self._waiting}.values()]

    def _step(self, task: TaskState) -> Step[TaskState]:
        route = self._router.route(task)
        shape = self._registry.shapes.get(route.groups[0]) if route.groups else None
        seconds = self._timing(task.prefix).seconds
        if seconds and task.processing_on:
            seconds = max(seconds - task.processing_on.executing.get(task, 0), 0)
        share = routes.share(route.resources, shape) if shape else 0
        return Step(shape.name if shape else "", share, seconds, task.waiting_on or ())

    def _spread(
        self,
        loads: dict[str, TaskLoad],
        route: Route,
        count: float,
        timing: Timing,
        ceilings: Mapping[str, int],
    ) -> None:
        """Work that several groups may take fills them in order, each up to its limit."""
        shapes = [
            self._registry.shapes[name]
            for name in self._router.groups(route)
            if name in self._registry.shapes
        ]
        for shape in shapes:
            share = routes.share(route.resources, shape)
            room = max(ceilings[shape.name] - loads[shape.name].shares, 0) / share
            taken = count if shape is shapes[-1] else min(count, room)
            if taken > 0:
                loads[shape.name].add(taken, share, timing)
            # A group that cannot get nodes goes on asking for them, but takes nothing off the next.
            is_late = route.wait is not None and len(self._registry.joined(shape.name)) < ceilings[shape.name]
            if not self._router.is_stalled(shape.name) and not is_late:
                count -= taken

    def _running_times(self) -> dict[TaskPrefix, list[float]]:
        running = defaultdict(list)
        for worker in self._scheduler.workers.values():
            for task, seconds in worker.executing.items():
                if task in worker.processing:
                    running[task.prefix].append(seconds)
        return running
