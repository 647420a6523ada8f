"""Keeps each task on the groups that it may run on."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.instances.registry import Fleet, group_of, marker_resource
from daskstack.agent.routing import routes
from daskstack.agent.routing.backpressure import Backpressure
from daskstack.agent.routing.requirements import NOTHING, read_ask
from daskstack.agent.routing.routes import Ask, Route
from daskstack.errors import RoutingError

_MOST_ROUTES_CACHED = 4096


class Router:
    def __init__(self, scheduler: Scheduler, fleet: Fleet, *, is_hooked: bool) -> None:
        self._scheduler, self._fleet, self._is_hooked = scheduler, fleet, is_hooked
        # Most tasks ask for nothing, and are in neither of these.
        self._asks: dict[TaskState, Ask] = {}
        self._routes: dict[TaskState, Route] = {}
        self._chosen: dict[Ask, Route] = {}
        self._stalled: set[str] = set()
        self._stand_ins: dict[str, str] = {}
        self._spilling: set[Route] = set()
        self.default = self._choose(NOTHING)
        self.backpressure = Backpressure(
            scheduler, fleet, lambda task: next(iter(self.route(task).groups), None)
        )

    @property
    def has_routed_tasks(self) -> bool:
        return bool(self._routes)

    def route(self, task: TaskState) -> Route:
        return self._routes.get(task) or self.default

    def admit(self, tasks: Iterable[TaskState]) -> None:
        """Route new tasks, before Dask gives any of them a worker."""
        fleet, refused = self._fleet, []
        new = [task for task in tasks if task.state == "released"]
        for task in new:
            ask = self._asks.get(task) or read_ask(self._scheduler, task, fleet.shapes, fleet.default)
            if self._assign(task, ask).refusal:
                refused.append(task)
        if self._is_hooked and self._routes:
            self.backpressure.watch(new)
        if refused:
            # Dask has yet to make them wait, and only waiting tasks can be failed.
            asyncio.get_running_loop().call_soon(self._refuse, refused)

    def forget(self, task: TaskState) -> None:
        """Not left to weak references: tasks compare by key, so a later one would share the entry."""
        self._asks.pop(task, None)
        self._routes.pop(task, None)

    def shapes_changed(self) -> None:
        self._chosen.clear()
        self.default = self._choose(NOTHING)
        for task, ask in list(self._asks.items()):
            self._assign(task, ask)
        scheduler_ops.reconsider(self._scheduler)

    def refuse_impossible(self) -> None:
        """Fail the tasks whose group has been removed or closed since they were submitted."""
        self._refuse([*self._scheduler.unrunnable, *(self._scheduler.queued if self.default.refusal else ())])

    def is_stalled(self, group: str) -> bool:
        return group in self._stalled

    def open_fallbacks(self, stalled: set[str], spilling: set[Route]) -> None:
        """Let other groups take the work of groups that get no workers, and of routes that overflow."""
        self._stalled, shapes = stalled, self._fleet.shapes
        stand_ins = {
            group: other for group in stalled if (other := shapes[group].fallback) and other in shapes
        }
        if (stand_ins, spilling) != (self._stand_ins, self._spilling):
            self._stand_ins, self._spilling = stand_ins, spilling
            scheduler_ops.reconsider(self._scheduler)

    def groups(self, route: Route) -> tuple[str, ...]:
        """The groups that may run a route's tasks just now."""
        if not self._stand_ins and not self._spilling:
            return route.groups
        others = (self._stand_ins[group] for group in route.groups if group in self._stand_ins)
        shapes = self._fleet.shapes
        fitting = (name for name in others if name in shapes and routes.fits(route.resources, shapes[name]))
        return tuple(
            dict.fromkeys((*route.groups, *fitting, *(route.fallback if route in self._spilling else ())))
        )

    def allowed_workers(self, task: TaskState, by_dask: set[WorkerState] | None) -> set[WorkerState] | None:
        if task.worker_restrictions or task.host_restrictions:
            # Pinned to real workers, by the user or by a shuffle.
            return by_dask
        if self.backpressure.holds(task):
            return set()
        route, workers = self.route(task), self._fleet.workers
        groups: tuple[str | None, ...] = self.groups(route)
        if route is self.default:
            groups = (*groups, None)
            if not any(members for group, members in workers.items() if group not in groups):
                return by_dask
        candidates = self._scheduler.running if by_dask is None else by_dask
        allowed = {worker for group in groups for worker in workers[group] & candidates}
        if route.workers:
            allowed.update(worker for worker in candidates if worker.address in route.workers)
        return allowed

    def is_routed(self, task: TaskState) -> bool:
        return task in self._routes or task in self.backpressure.loaders

    def serves_default(self, worker: WorkerState) -> bool:
        group = group_of(worker)
        return group is None or group in self.groups(self.default)

    def _assign(self, task: TaskState, ask: Ask) -> Route:
        if ask is NOTHING:
            return self.default
        route = self._choose(ask)
        self._asks[task] = ask
        if route == self.default and not route.refusal:
            self._routes.pop(task, None)
        else:
            self._routes[task] = route
        if not self._is_hooked:
            # Stock Dask knows only resources, so the first group that would do becomes one.
            marker = marker_resource(route.groups[0] if route.groups else "")
            task.resource_restrictions = dict(ask.resources) | {marker: 1}
        return route

    def _choose(self, ask: Ask) -> Route:
        if ask not in self._chosen:
            if len(self._chosen) > _MOST_ROUTES_CACHED:
                self._chosen.clear()
            self._chosen[ask] = routes.choose(ask, self._fleet.shapes)
        return self._chosen[ask]

    def _refuse(self, tasks: list[TaskState]) -> None:
        by_reason = defaultdict(list)
        for task in tasks:
            if not task.worker_restrictions and (reason := self.route(task).refusal):
                by_reason[reason].append(task)
        for reason, refused in by_reason.items():
            scheduler_ops.fail(self._scheduler, refused, RoutingError(reason))
