"""Acts for tasks whose group lacks workers: opens fallbacks, tells clients why, and fails the hopeless."""

import math
from collections.abc import Callable, Mapping

from distributed import Scheduler

from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.routing.router import Router
from daskstack.agent.routing.routes import Route
from daskstack.agent.scaling.group_state import GroupState
from daskstack.agent.scaling.task_load import ReadyWork
from daskstack.errors import WorkerStartError


class WaitingWork:
    def __init__(
        self,
        scheduler: Scheduler,
        router: Router,
        groups: Mapping[str, GroupState],
        tell: Callable[[str], None],
    ) -> None:
        self._scheduler, self._router, self._groups, self._tell = scheduler, router, groups, tell

    def step(self, work: ReadyWork, now: float) -> None:
        stalled = {name for name, state in self._groups.items() if state.wait.is_stalled}
        overflowing = {route for route in work.with_fallback if self._overflows(route, work)}
        self._router.open_fallbacks(stalled, overflowing)
        for name, state in self._groups.items():
            if not self._fail_hopeless_tasks(name, state):
                self._explain(name, state, now)

    def _overflows(self, route: Route, work: ReadyWork) -> bool:
        """Whether each of the route's own groups is at its maximum and busy, or gets no workers."""

        def cannot_take_more(name: str) -> bool:
            wait = self._groups[name].wait
            if wait.serving >= wait.ceiling:
                return work.loads[name].shares >= wait.serving - 1e-6
            is_late = route.wait is not None and wait.serving < wait.target and wait.seconds >= route.wait
            return is_late or wait.failure is not None

        return all(map(cannot_take_more, route.groups))

    def _explain(self, name: str, state: GroupState, now: float) -> None:
        wait = state.wait
        is_awaited = bool(wait.tasks or state.bounds.floor or state.need)
        if is_awaited and wait.reason:
            if state.narrator.should_tell(f"{wait.serving} {wait.reason}", now):
                self._tell(str(wait))
        elif state.scale_down.reason and state.bounds.ceiling < wait.serving:
            # No reminders: the client asked for fewer workers, and nothing will change by itself.
            if state.narrator.should_tell(state.scale_down.reason, now, reminder=math.inf):
                self._tell(f"{name}: asked for {state.wanted} workers, {state.scale_down.reason}")
        else:
            state.narrator.should_tell(None, now)

    def _fail_hopeless_tasks(self, name: str, state: GroupState) -> bool:
        """Returns whether any task failed."""
        if (failure := state.wait.failure) is None:
            return False

        def is_hopeless(group: str) -> bool:
            return group not in self._groups or self._groups[group].wait.failure is not None

        hopeless = [
            task
            for task in (*self._scheduler.unrunnable, *self._scheduler.queued)
            if name in (route := self._router.route(task)).groups
            and all(map(is_hopeless, (*self._router.groups(route), *route.fallback)))
        ]
        scheduler_ops.fail(self._scheduler, hopeless, WorkerStartError(failure))
        if hopeless or not state.need:
            # Wanting no workers deletes the broken instances, so that the next attempt starts afresh.
            state.target.forget()
        return bool(hopeless)
