"""Keeps each task on the groups that it may run on."""

import asyncio
import ipaddress
from collections import defaultdict
from collections.abc import Iterable
from weakref import WeakKeyDictionary

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from daskstack.agent import hooks, routes
from daskstack.agent.fleet import Fleet, group_of
from daskstack.agent.routes import Ask, Route
from daskstack.errors import RoutingError

_NOTHING = Ask()
_MOST_ROUTES_CACHED = 4096


class Router:
    def __init__(self, scheduler: Scheduler, fleet: Fleet) -> None:
        self._scheduler, self._fleet = scheduler, fleet
        # Most tasks ask for nothing, and are in neither of these.
        self._asks: WeakKeyDictionary[TaskState, Ask] = WeakKeyDictionary()
        self._routes: WeakKeyDictionary[TaskState, Route] = WeakKeyDictionary()
        self._chosen: dict[Ask, Route] = {}
        self._stalled: set[str] = set()
        self._stand_ins: dict[str, str] = {}
        self._default = self._choose(_NOTHING)

    def route(self, task: TaskState) -> Route:
        return self._routes.get(task) or self._default

    def admit(self, tasks: Iterable[TaskState]) -> None:
        """Route new tasks, before Dask gives any of them a worker."""
        refused = []
        for task in tasks:
            if (
                task.state == "released"
                and self._assign(task, self._asks.get(task) or self._read(task)).refusal
            ):
                refused.append(task)
        if refused:
            # Dask has yet to make them wait, and only waiting tasks can be failed.
            asyncio.get_running_loop().call_soon(self._refuse, refused)

    def shapes_changed(self) -> None:
        self._chosen.clear()
        self._default = self._choose(_NOTHING)
        for task, ask in list(self._asks.items()):
            self._assign(task, ask)
        hooks.reconsider(self._scheduler)

    def refuse_impossible(self) -> None:
        """Fail the tasks whose group has been removed or closed since they were submitted."""
        self._refuse(
            [*self._scheduler.unrunnable, *(self._scheduler.queued if self._default.refusal else ())]
        )

    @property
    def has_routed_tasks(self) -> bool:
        return bool(self._routes)

    def is_stalled(self, group: str) -> bool:
        return group in self._stalled

    def set_stalled(self, groups: set[str]) -> None:
        """Note the groups that cannot get workers, and let their fallbacks take their work."""
        self._stalled, shapes = groups, self._fleet.shapes
        stand_ins = {
            group: other for group in groups if (other := shapes[group].fallback) and other in shapes
        }
        if stand_ins != self._stand_ins:
            self._stand_ins = stand_ins
            hooks.reconsider(self._scheduler)

    def groups(self, route: Route) -> tuple[str, ...]:
        if not self._stand_ins:
            return route.groups
        others = (self._stand_ins[group] for group in route.groups if group in self._stand_ins)
        shapes = self._fleet.shapes
        fitting = (name for name in others if name in shapes and routes.fits(route.resources, shapes[name]))
        return tuple(dict.fromkeys((*route.groups, *fitting)))

    def allowed_workers(self, task: TaskState, by_dask: set[WorkerState] | None) -> set[WorkerState] | None:
        if task.worker_restrictions or task.host_restrictions:
            # Pinned to real workers, by the user or by a shuffle.
            return by_dask
        route, workers = self.route(task), self._fleet.workers
        groups: tuple[str | None, ...] = self.groups(route)
        if route is self._default:
            groups = (*groups, None)
            if sum(len(workers[group]) for group in groups) == len(self._scheduler.workers):
                return by_dask
        candidates = self._scheduler.running if by_dask is None else by_dask
        return {worker for group in groups for worker in workers[group] & candidates}

    def is_routed(self, task: TaskState) -> bool:
        return task in self._routes

    def serves_default(self, worker: WorkerState) -> bool:
        group = group_of(worker)
        return group is None or group in self.groups(self._default)

    def _assign(self, task: TaskState, ask: Ask) -> Route:
        if ask is _NOTHING:
            return self._default
        route = self._choose(ask)
        self._asks[task] = ask
        if route == self._default and not route.refusal:
            self._routes.pop(task, None)
        else:
            self._routes[task] = route
        return route

    def _choose(self, ask: Ask) -> Route:
        if ask not in self._chosen:
            if len(self._chosen) > _MOST_ROUTES_CACHED:
                self._chosen.clear()
            self._chosen[ask] = routes.choose(ask, self._fleet.shapes)
        return self._chosen[ask]

    def _read(self, task: TaskState) -> Ask:
        if not task.resource_restrictions and not task.host_restrictions:
            return _NOTHING
        resources = tuple(sorted((task.resource_restrictions or {}).items()))
        groups = self._take_group_names(task) if task.host_restrictions else ()
        return Ask(groups, resources)

    def _take_group_names(self, task: TaskState) -> tuple[str, ...]:
        """Dask files whatever `workers=` names and it does not know as a host. Take those that are not."""
        groups: list[str] = []
        hosts = set()
        for name in sorted(task.host_restrictions or ()):
            if matches := routes.groups_matching(name, self._fleet.shapes):
                groups += matches
            elif self._is_host(name):
                hosts.add(name)
            else:
                groups.append(name)  # to be refused, with the nearest real name
        task.host_restrictions = hosts or None
        return tuple(dict.fromkeys(groups))

    def _is_host(self, name: str) -> bool:
        try:
            ipaddress.ip_address(name)
        except ValueError:
            return name in self._scheduler.host_info
        return True

    def _refuse(self, tasks: list[TaskState]) -> None:
        by_reason = defaultdict(list)
        for task in tasks:
            if not task.worker_restrictions and (reason := self.route(task).refusal):
                by_reason[reason].append(task)
        for reason, refused in by_reason.items():
            hooks.fail(self._scheduler, refused, RoutingError(reason))
