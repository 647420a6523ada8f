"""Keeps each task on the groups that it may run on."""

import functools
import logging
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from daskstack.agent.dask_internals import placement, scheduler_ops
from daskstack.agent.instances.registry import Registry, group_of
from daskstack.agent.reservations.members import reservation_of
from daskstack.agent.reservations.rules import within
from daskstack.agent.routing import routes
from daskstack.agent.routing.backpressure import Backpressure
from daskstack.agent.routing.pools import Groups, Pools
from daskstack.agent.routing.requirements import NOTHING, read_requirements
from daskstack.agent.routing.routes import Requirements, Route
from daskstack.agent.routing.slices import Slices, Work, finish
from daskstack.agent.routing.unplaced import Unplaced
from daskstack.errors import RoutingError
from daskstack.marks import Mark
from daskstack.protocol.reservations import RESERVATION, group_in

logger = logging.getLogger("distributed.daskstack")

# A graph with more new tasks than this is routed in slices, and its tasks are held until that is done.
LARGE_GRAPH = 500


@dataclass(eq=False)
class SharedRoute:
    """One for all tasks with the same requirements, so that new groups reroute them all at once."""

    route: Route


_HELD = SharedRoute(Route())


class Router:
    def __init__(self, scheduler: Scheduler, registry: Registry) -> None:
        self._scheduler, self._registry = scheduler, registry
        self._shared: weakref.WeakValueDictionary[Requirements, SharedRoute] = weakref.WeakValueDictionary()
        # Tasks are listed by `id`, since Dask's own hash is slow. Most require nothing, and are not listed.
        self._by_task: dict[int, SharedRoute] = {}
        # Kept alive until they are forgotten, so that no other task can get an `id` that is listed anywhere.
        self._seen: dict[int, TaskState] = {}
        # The tasks of each large graph that is being routed.
        self._held: dict[object, set[int]] = {}
        self._stalled: set[str] = set()
        # For each stalled group that declares a fallback, that group.
        self._fallback_groups: dict[str, str] = {}
        # Routes whose own fallback is open.
        self._overflowing: set[Route] = set()
        # The reservations that have begun. Until a job has asked for one, no task is searched for one.
        self.reservations: set[str] = set()
        self.expects_reservations = False
        self.default = routes.choose(NOTHING, registry.shapes)
        self._plain = SharedRoute(self.default)
        # Called for a task whose route or throttling has changed, while its state has not.
        self.on_change: Callable[[TaskState], None] = lambda task: None
        self.slices, self.pools = Slices(), Pools(scheduler)
        self._unplaced = Unplaced(scheduler, self.slices, self._has_worker)
        self.backpressure = Backpressure(
            scheduler,
            self.pools,
            self.slices,
            lambda task: routes.paced(self._own_route(task)),
            self.groups,
            lambda task: self.on_change(task),
        )

    @property
    def has_routed_tasks(self) -> bool:
        return any(shared.route is not self.default for shared in self._shared.values())

    def routes_in_use(self) -> set[Route]:
        """Those of the tasks for which `is_routed` holds."""
        shared = {one.route for one in self._shared.values() if one.route is not self.default}
        return shared | {self.default} if self.backpressure.loaders else shared

    def shared_route(self, task: TaskState) -> SharedRoute:
        """A held task has a route without groups."""
        if self._held and self._is_held(task):
            return _HELD
        return self._by_task.get(id(task), self._plain)

    def route(self, task: TaskState) -> Route:
        return self.shared_route(task).route

    def admit(self, tasks: Sequence[TaskState]) -> None:
        """Route new tasks, or hold them, before Dask gives any of them a worker."""
        may_be_routed = Mark.in_use or self.expects_reservations or self._by_task or self.default.refusal
        if not (may_be_routed or _any_is_restricted(tasks)):
            return
        new = [task for task in tasks if task.state == "released"]
        if len(new) <= LARGE_GRAPH:
            finish(self._route_all(new))
        else:
            self._held[graph := object()] = set(map(id, new))
            self.slices.start_soon(graph, functools.partial(self._route_held, graph, new))

    def forget(self, task: TaskState) -> None:
        if self._seen.pop(id(task), None):
            self._by_task.pop(id(task), None)

    def shapes_changed(self) -> None:
        self.default = self._plain.route = routes.choose(NOTHING, self._registry.shapes)
        for required, shared in list(self._shared.items()):
            shared.route = self._choose(required)
        self.reconsider()

    def reroute(self, task: TaskState, reservation: str) -> None:
        required = Requirements((group_in(reservation),), self.route(task).resources, reservation=reservation)
        self._seen[id(task)], self._by_task[id(task)] = task, self._share(required)
        self.on_change(task)

    def reconsider(self) -> None:
        """Look again at every task that lacks a worker, after the rules or a worker's resources changed."""
        placement.recheck_queue_workers(self._scheduler)
        self.retry_unplaced()
        self._unplaced.retry_queued()

    def retry_unplaced(self) -> None:
        self._unplaced.retry()

    def refuse_impossible(self) -> None:
        """Fail the tasks whose group has been removed or closed since they were submitted."""
        tasks = [*self._scheduler.unrunnable, *(self._scheduler.queued if self.default.refusal else ())]
        self.slices.start("refuse", functools.partial(self._refuse, tasks))

    def fail(self, name: Hashable, tasks: Sequence[TaskState], error: Exception) -> None:
        """Fail tasks that have not started, in slices. `name` keeps the same work from being queued twice."""

        def work() -> Work:
            for task in tasks:
                scheduler_ops.fail(self._scheduler, [task], error)
                yield

        self.slices.start(name, work)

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
            self.reconsider()

    def groups(self, route: Route) -> tuple[str, ...]:
        """The groups that may run a route's tasks just now."""
        if (not self._fallback_groups and not self._overflowing) or route.reservation:
            return route.groups
        others = (self._fallback_groups[group] for group in route.groups if group in self._fallback_groups)
        shapes = self._registry.shapes
        fitting = (name for name in others if name in shapes and routes.fits(route.resources, shapes[name]))
        return tuple(
            dict.fromkeys((*route.groups, *fitting, *(route.fallback if route in self._overflowing else ())))
        )

    def is_pinned(self, task: TaskState) -> bool:
        """To real workers, by the user or by a shuffle. A held task's names may yet prove to be groups."""
        return bool(task.worker_restrictions or task.host_restrictions) and not self._is_held(task)

    def allowed_workers(self, task: TaskState) -> set[WorkerState]:
        """The running workers that may take a task which is not pinned. Do not change the set."""
        if (shared := self.shared_route(task)) is _HELD or self.backpressure.is_throttled(task):
            return set()
        return self.workers_for(shared.route)

    def workers_for(self, route: Route) -> set[WorkerState]:
        return self.pools.select(self._pools_for(route), route.resources, route.workers)

    def shortlist(self, task: TaskState, allowed: set[WorkerState]) -> list[WorkerState]:
        return self._shortlist(self.route(task), allowed)

    def default_shortlist(self, among: set[WorkerState]) -> list[WorkerState]:
        return self._shortlist(self.default, among)

    def is_routed(self, task: TaskState) -> bool:
        return self.shared_route(task).route is not self.default or self.backpressure.is_loader(task)

    def serves_default(self, worker: WorkerState) -> bool:
        group = group_of(worker)
        return group is None or (group in self.groups(self.default) and not reservation_of(worker))

    def _pools_for(self, route: Route) -> Groups:
        if route.reservation:
            return (route.reservation,)
        return (*self.groups(route), None) if route is self.default else self.groups(route)

    def _shortlist(self, route: Route, among: set[WorkerState]) -> list[WorkerState]:
        return self.pools.shortlist(self._pools_for(route), route.workers, among)

    def _is_held(self, task: TaskState) -> bool:
        for held in self._held.values():  # noqa: SIM110  (`any` takes thrice as long, for every task)
            if id(task) in held:
                return True
        return False

    def _own_route(self, task: TaskState) -> Route:
        return self._by_task.get(id(task), self._plain).route

    def _has_worker(self, task: TaskState, without_workers: set[object]) -> bool:
        if self.is_pinned(task):
            return task.loose_restrictions or bool(scheduler_ops.valid_workers(self._scheduler, task))
        if (shared := self.shared_route(task)) is _HELD or self.backpressure.is_throttled(task):
            return False
        if shared not in without_workers and self.workers_for(shared.route):
            return True
        # A worker that comes during a search starts another. This one would give it the last tasks first.
        without_workers.add(shared)
        # A plain root task must reach Dask's queue even while it has no worker.
        return shared.route is self.default and placement.belongs_in_queue(self._scheduler, task)

    def _route_all(self, new: Sequence[TaskState]) -> Work:
        registry, refused = self._registry, []
        for task in new:
            if id(task) not in self._by_task and task.state != "forgotten":
                self._seen[id(task)] = task
                required = read_requirements(self._scheduler, task, registry.shapes, registry.default)
                if task.annotations and RESERVATION in task.annotations:
                    required = within(required, task.annotations[RESERVATION], registry.shapes)
                if required is not NOTHING:
                    self._by_task[id(task)] = self._share(required)
            if self._own_route(task).refusal:
                refused.append(task)
            yield
        if self.has_routed_tasks:
            yield from self.backpressure.watch(new)
        if refused:
            self._refuse_soon(refused)

    def _route_held(self, graph: object, new: Sequence[TaskState]) -> Work:
        try:
            yield from self._route_all(new)
        except Exception:
            # As Dask does for a plugin's failure. The tasks must not be held for ever.
            logger.exception("Routing a graph failed")
        del self._held[graph]
        for task in new:
            self.on_change(task)
            yield
        self.retry_unplaced()

    def _share(self, required: Requirements) -> SharedRoute:
        if (shared := self._shared.get(required)) is None:
            shared = self._shared[required] = SharedRoute(self._choose(required))
        return shared

    def _choose(self, required: Requirements) -> Route:
        route = routes.choose(required, self._registry.shapes)
        if required.reservation in self.reservations and not route.refusal:
            return route._replace(reservation=required.reservation)
        return self.default if route == self.default and not route.refusal else route

    def _refuse_soon(self, tasks: Sequence[TaskState]) -> None:
        """Dask has yet to make new tasks wait, and only waiting tasks can be failed."""
        self.slices.start_soon(object(), functools.partial(self._refuse, tasks))

    def _refuse(self, tasks: Sequence[TaskState]) -> Work:
        for task in tasks:
            if not task.worker_restrictions and (reason := self.route(task).refusal):
                scheduler_ops.fail(self._scheduler, [task], RoutingError(reason))
            yield


def _any_is_restricted(tasks: Sequence[TaskState]) -> bool:
    return any(task.resource_restrictions or task.host_restrictions for task in tasks)
