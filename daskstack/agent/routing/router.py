"""Keeps each task on the groups that it may run on."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.instances.registry import Registry, group_of
from daskstack.agent.routing import routes
from daskstack.agent.routing.backpressure import Backpressure
from daskstack.agent.routing.requirements import NOTHING, read_requirements
from daskstack.agent.routing.routes import Requirements, Route
from daskstack.errors import RoutingError

_MOST_ROUTES_CACHED = 4096


class Router:
    def __init__(self, scheduler: Scheduler, registry: Registry) -> None:
        self._scheduler, self._registry = scheduler, registry
        # Most tasks require nothing, and are in neither of these.
        self._requirements: dict[TaskState, Requirements] = {}
        self._routes: dict[TaskState, Route] = {}
        self._chosen: dict[Requirements, Route] = {}
        self._stalled: set[str] = set()
        # For each stalled group that declares a fallback, that group.
        self._fallback_groups: dict[str, str] = {}
        # Routes whose own fallback is open.
        self._overflowing: set[Route] = set()
        self.default = self._choose(NOTHING)
        self.backpressure = Backpressure(scheduler, registry, self.route, self.groups)

    @property
    def has_routed_tasks(self) -> bool:
        return bool(self._routes)

    def route(self, task: TaskState) -> Route:
        return self._routes.get(task) or self.default

    def admit(self, tasks: Iterable[TaskState]) -> None:
        """Route new tasks, before Dask gives any of them a worker."""
        registry, refused = self._registry, []
        new = [task for task in tasks if task.state == "released"]
        for task in new:
            required = self._requirements.get(task) or read_requirements(
                self._scheduler, task, registry.shapes, registry.default
            )
            if self._assign(task, required).refusal:
                refused.append(task)
        if self._routes:
            self.backpressure.watch(new)
        if refused:
            # Dask has yet to make them wait, and only waiting tasks can be failed.
            asyncio.get_running_loop().call_soon(self._refuse, refused)

    def forget(self, task: TaskState) -> None:
        """Weak references would not do: tasks compare by key, so a later task would inherit the route."""
        self._requirements.pop(task, None)
        self._routes.pop(task, None)

    def shapes_changed(self) -> None:
        self._chosen.clear()
        self.default = self._choose(NOTHING)
        for task, required in list(self._requirements.items()):
            self._assign(task, required)
        scheduler_ops.reconsider(self._scheduler)

    def refuse_impossible(self) -> None:
        """Fail the tasks whose group has been removed or closed since they were submitted."""
        self._refuse([*self._scheduler.unrunnable, *(self._scheduler.queued if self.default.refusal else ())])

    def is_stalled(self, group: str) -> bool:
        return group in self._stalled

    def open_fallbacks(self, stalled: set[str], overflowing: set[Route]) -> None:
        """Let other groups take the work of groups that get no workers, and of routes that overflow."""
        self._stalled, shapes = stalled, self._registry.shapes
        fallback_groups = {
            group: other for group in stalled if (other := shapes[group].fallback) and other in shapes
        }
        if (fallback_groups, overflowing) != (self._fallback_groups, self._overflowing):
            self._fallback_groups, self._overflowing = fallback_groups, overflowing
            scheduler_ops.reconsider(self._scheduler)

    def groups(self, route: Route) -> tuple[str, ...]:
        """The groups that may run a route's tasks just now."""
        if not self._fallback_groups and not self._overflowing:
            return route.groups
        others = (self._fallback_groups[group] for group in route.groups if group in self._fallback_groups)
        shapes = self._registry.shapes
        fitting = (name for name in others if name in shapes and routes.fits(route.resources, shapes[name]))
        return tuple(
            dict.fromkeys((*route.groups, *fitting, *(route.fallback if route in self._overflowing else ())))
        )

    def allowed_workers(self, task: TaskState, by_dask: set[WorkerState] | None) -> set[WorkerState] | None:
        if task.worker_restrictions or task.host_restrictions:
            # Pinned to real workers, by the user or by a shuffle.
            return by_dask
        if self.backpressure.is_throttled(task):
            return set()
        route, workers = self.route(task), self._registry.workers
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

    def _assign(self, task: TaskState, required: Requirements) -> Route:
        if required is NOTHING:
            return self.default
        route = self._choose(required)
        self._requirements[task] = required
        if route == self.default and not route.refusal:
            self._routes.pop(task, None)
        else:
            self._routes[task] = route
        return route

    def _choose(self, required: Requirements) -> Route:
        if required not in self._chosen:
            if len(self._chosen) > _MOST_ROUTES_CACHED:
                self._chosen.clear()
            self._chosen[required] = routes.choose(required, self._registry.shapes)
        return self._chosen[required]

    def _refuse(self, tasks: list[TaskState]) -> None:
        by_reason = defaultdict(list)
        for task in tasks:
            if not task.worker_restrictions and (reason := self.route(task).refusal):
                by_reason[reason].append(task)
        for reason, refused in by_reason.items():
            scheduler_ops.fail(self._scheduler, refused, RoutingError(reason))
