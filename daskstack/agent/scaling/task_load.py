"""Reads the scheduler's tasks into each group's load."""

import itertools
import math
import statistics
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from operator import attrgetter

import dask.config
from dask.utils import parse_timedelta
from distributed import Scheduler
from distributed.scheduler import TaskPrefix, TaskState

from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.instances.registry import Registry
from daskstack.agent.reservations.members import is_set_aside
from daskstack.agent.routing import routes
from daskstack.agent.routing.router import Router
from daskstack.agent.routing.routes import Route
from daskstack.agent.scaling.demand import Batch, TaskLoad, Upcoming
from daskstack.agent.scaling.estimates import Timings
from daskstack.agent.scaling.forecast import UNTIMED_SECONDS, Capacity, Step, forecast
from daskstack.agent.scaling.task_index import Kind, TaskIndex
from daskstack.protocol.memory import Timing

# The forecast plays this many tasks, and follows this many of their dependencies.
_FORECAST_TASKS = 1000
_FORECAST_INPUTS = 2000
# Running tasks are timed from a sample of about this size.
_TIMED_TASKS = 4000


@dataclass
class ReadyWork:
    loads: dict[str, TaskLoad] = field(default_factory=lambda: defaultdict(TaskLoad))
    # The number of ready tasks that no worker has.
    unplaced: Counter[str] = field(default_factory=Counter)
    # Workers that some task insists on.
    pinned: set[str] = field(default_factory=set)
    with_fallback: set[Route] = field(default_factory=set)
    # The serving instances that are set aside. Each is a whole share of its group's load, busy or not.
    set_aside: Counter[str] = field(default_factory=Counter)
    # The reservations' own tasks among those of the load. No new worker could take one.
    reserved_tasks: Counter[str] = field(default_factory=Counter)


class LoadReader:
    def __init__(self, scheduler: Scheduler, registry: Registry, router: Router) -> None:
        self._scheduler, self._registry, self._router = scheduler, registry, router
        self.tasks = TaskIndex(router)
        declared = dask.config.get("distributed.scheduler.default-task-durations")
        self.timings = Timings({kind: parse_timedelta(time) for kind, time in declared.items()})
        # By kind, the calls that wait behind their callers' windows, and so are no tasks yet.
        self.held_back: Counter[str] = Counter()
        # As of the latest call of `ready`.
        self._running: dict[TaskPrefix, list[float]] = {}
        self._estimates: dict[TaskPrefix, Timing] = {}

    def task_finished(self, task: TaskState, seconds: float) -> None:
        self.timings.finished(task.prefix.name, seconds)

    def ready(self, ceilings: Mapping[str, int]) -> ReadyWork:
        work = ReadyWork()
        if not self.tasks:
            self.timings.end_run()
        self._running, self._estimates = self._running_times(), {}
        for group in ceilings if self._router.expects_reservations else ():
            work.set_aside[group] = sum(map(is_set_aside, self._registry.serving(group)))
            work.loads[group].shares += work.set_aside[group]
        seceded: Counter[Kind | None] = Counter()
        for worker in self._scheduler.workers.values():
            # A task that has seceded takes no thread, but its worker must stay.
            if worker.long_running:
                work.pinned.add(worker.address)
                seceded.update(map(self.tasks.kind_of, worker.long_running))
        kinds: Counter[tuple[Route, TaskPrefix]] = Counter()
        for kind, tasks in self.tasks.by_kind():
            route, count = kind.shared.route, len(tasks) - seceded[kind]
            is_elsewhere = kind.state == "processing" and kind.pinned_to not in (None, set(route.groups))
            if route.reservation and not is_elsewhere:
                if kind.state != "waiting":
                    work.loads[route.groups[0]].tasks += count
                    work.reserved_tasks[route.groups[0]] += count
                continue
            if kind.state == "waiting":
                work.pinned |= kind.pinned_to or frozenset()
                for group in route.groups[:1]:
                    work.loads[group].waiting += count
                continue
            if kind.state != "processing":
                is_throttled = kind.queue and self._router.backpressure.waits_for_consumers(kind.queue)
                if kind.pinned_to is not None or is_throttled:
                    continue
                work.unplaced.update(dict.fromkeys(route.groups, count))
            elif kind.pinned_to is not None:
                work.pinned.update(map(attrgetter("processing_on.address"), tasks))
                route = Route(tuple(kind.pinned_to))
            if count:
                kinds[route, kind.prefix] += count
        for (route, prefix), count in kinds.items():
            if route.fallback:
                work.with_fallback.add(route)
            self._spread(work.loads, route, count, prefix, ceilings)
        return work

    def upcoming(self, capacities: Mapping[str, Capacity]) -> dict[str, list[Upcoming]]:
        """By group, the next of the tasks that wait for others."""
        found: dict[str, list[Upcoming]] = defaultdict(list)
        if not (tasks := self._next_tasks()):
            return found
        all_done_in = self._all_done_in(capacities)
        steps = forecast(tasks, self._step, capacities, most_inputs=_FORECAST_INPUTS, all_done_in=all_done_in)
        for task, step in steps.items():
            if task.state == "waiting":
                found[step.group].append(
                    Upcoming(step.share, self._timing(task.prefix), step.ready_in, step.done_in, step.depth)
                )
        return found

    def _timing(self, prefix: TaskPrefix) -> Timing:
        if prefix not in self._estimates:
            self._estimates[prefix] = self.timings.estimate(prefix.name, self._running.get(prefix, ()))
        return self._estimates[prefix]

    def _next_tasks(self) -> list[TaskState]:
        waiting = [(kind, tasks) for kind, tasks in self.tasks.by_kind() if kind.state == "waiting"]
        if not waiting:
            return []
        if len(self.tasks) <= _FORECAST_TASKS:
            soonest = [task for _, tasks in self.tasks.by_kind() for task in tasks]
        else:
            soonest = self._oldest_ready_and_what_follows()
        # One task of each route is added, so that a late stage is seen however low its priority.
        late = {kind.shared.route: next(iter(tasks)) for kind, tasks in waiting}
        soonest.sort(key=lambda task: (not _is_running(task), scheduler_ops.priority(task)))
        return [*soonest, *late.values()][: 2 * _FORECAST_TASKS]

    def _oldest_ready_and_what_follows(self) -> list[TaskState]:
        ready = [tasks for kind, tasks in self.tasks.by_kind() if kind.state != "waiting"]
        each = max(_FORECAST_TASKS // 2 // max(len(ready), 1), 1)
        found = [task for tasks in ready[:_FORECAST_TASKS] for task in itertools.islice(tasks, each)]
        seen = set(map(id, found))
        for task in found:  # which grows meanwhile
            for waiter in itertools.islice(task.waiters or (), _FORECAST_TASKS - len(found)):
                if id(waiter) not in seen:
                    seen.add(id(waiter))
                    found.append(waiter)
        return found

    def _all_done_in(self, capacities: Mapping[str, Capacity]) -> float:
        """Seconds until the groups that have ready tasks are through all their work."""
        seconds: dict[str, float] = defaultdict(float)
        busy = set()
        for kind, tasks in self.tasks.by_kind():
            route, each = kind.shared.route, self._timing(kind.prefix).seconds
            if route.groups and (shape := self._registry.shapes.get(route.groups[0])):
                share = routes.share(route.resources, shape)
                name = route.reservation or shape.name
                seconds[name] += len(tasks) * share * (UNTIMED_SECONDS if each is None else each)
                if kind.state != "waiting":
                    busy.add(name)
        return max(
            (
                capacity.available_in + seconds[name] / max(capacity.workers, 1)
                for name, capacity in capacities.items()
                if name in busy
            ),
            default=math.inf,
        )

    def _step(self, task: TaskState) -> Step[TaskState]:
        route = self._router.route(task)
        shape = self._registry.shapes.get(route.groups[0]) if route.groups else None
        seconds = self._timing(task.prefix).seconds
        if seconds and task.processing_on:
            seconds = max(seconds - task.processing_on.executing.get(task, 0), 0)
        share = routes.share(route.resources, shape) if shape else 0
        return Step(route.reservation or (shape.name if shape else ""), share, seconds, task.waiting_on or ())

    def _spread(
        self,
        loads: dict[str, TaskLoad],
        route: Route,
        count: float,
        prefix: TaskPrefix,
        ceilings: Mapping[str, int],
    ) -> None:
        """Work that several groups may take fills them in order, each up to its limit."""
        shapes = [
            self._registry.shapes[name]
            for name in self._router.groups(route)
            if name in self._registry.shapes
        ]
        elapsed = statistics.fmean(self._running.get(prefix) or [0])
        timing = self._timing(prefix)
        if timing.seconds and (behind := self.held_back[prefix.name]):
            # No more can run at once, but each is followed by its share of those behind the window.
            timing = replace(timing, seconds=timing.seconds * (1 + behind / count))
        for shape in shapes:
            share = routes.share(route.resources, shape)
            room = max(ceilings[shape.name] - loads[shape.name].shares, 0) / share
            taken = count if shape is shapes[-1] else min(count, room)
            if taken > 0:
                loads[shape.name].add(Batch(taken, share, timing, elapsed))
            # A group that cannot get nodes goes on asking for them, but takes nothing off the next.
            is_late = route.wait is not None and len(self._registry.joined(shape.name)) < ceilings[shape.name]
            if not self._router.is_stalled(shape.name) and not is_late:
                count -= taken

    def _running_times(self) -> dict[TaskPrefix, list[float]]:
        running = defaultdict(list)
        each = max(_TIMED_TASKS // max(len(self._scheduler.workers), 1), 1)
        for worker in self._scheduler.workers.values():
            for task, seconds in itertools.islice(worker.executing.items(), each):
                if task in worker.processing:
                    running[task.prefix].append(seconds)
        return running


def _is_running(task: TaskState) -> bool:
    return task.processing_on is not None and task in task.processing_on.executing
