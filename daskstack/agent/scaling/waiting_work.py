"""Acts for tasks whose group lacks workers: opens fallbacks, tells clients why, and fails the hopeless."""

import math
from collections.abc import Collection, Mapping
from dataclasses import replace

from distributed import Scheduler
from distributed.scheduler import TaskState

from daskstack.agent.instances.faults import Kind
from daskstack.agent.instances.record import IMPAIRED
from daskstack.agent.instances.registry import Registry
from daskstack.agent.news import News
from daskstack.agent.routing.router import Router
from daskstack.agent.routing.routes import Route
from daskstack.agent.scaling.group_state import GroupState
from daskstack.agent.scaling.pinned_waits import PinnedWaits
from daskstack.agent.scaling.task_index import TaskIndex
from daskstack.agent.scaling.task_load import ReadyWork
from daskstack.errors import WorkerStartError

# A full group is no fault, so it is mentioned seldom.
BUSY_REMINDER_SECONDS = 300
_WORKER_CLIENT = "Client-worker-"


class WaitingWork:
    def __init__(
        self,
        scheduler: Scheduler,
        registry: Registry,
        router: Router,
        tasks: TaskIndex,
        groups: Mapping[str, GroupState],
        news: News,
    ) -> None:
        self._scheduler, self._registry, self._router = scheduler, registry, router
        self._tasks, self._groups, self._news = tasks, groups, news
        self._pinned = PinnedWaits(scheduler, registry, router, tasks, news)

    def step(self, work: ReadyWork, busy_clients: Collection[str], now: float) -> None:
        stalled = {name for name, state in self._groups.items() if state.wait.is_stalled}
        overflowing = {route for route in work.with_fallback if self._overflows(route, work)}
        self._router.open_fallbacks(stalled, overflowing)
        hopeful = {
            name: one for name, one in self._groups.items() if not self._fail_hopeless_tasks(name, one)
        }
        starts = (state.wait.progress for state in hopeful.values() if _is_needed(state))
        self._news.show(list(filter(None, starts)), now)
        for name, state in hopeful.items():
            self._explain(name, state, busy_clients, now)
        self._pinned.step(now)

    def _overflows(self, route: Route, work: ReadyWork) -> bool:
        """Whether each of the route's own groups is at its maximum and busy, or gets no workers."""

        def cannot_take_more(name: str) -> bool:
            wait = self._groups[name].wait
            if wait.queue.workers and wait.serving >= wait.target and route.wait is not None:
                return wait.queue.seconds >= route.wait
            if wait.is_at_max or (wait.queue.workers and wait.serving >= wait.target):
                return work.loads[name].shares >= wait.serving - 1e-6
            is_late = route.wait is not None and wait.serving < wait.target and wait.seconds >= route.wait
            return is_late or wait.failure is not None

        return all(map(cannot_take_more, route.groups))

    def _explain(self, name: str, state: GroupState, busy_clients: Collection[str], now: float) -> None:
        wait, narrator = state.wait, state.narrator
        is_silent = Kind.SILENT in self._faults(name)
        # A job also waits for a silent worker when it fetches a result.
        is_awaited = _is_needed(state) or bool(is_silent and busy_clients) or bool(wait.queue.kept)
        if is_awaited and wait.reason:
            news = f"{wait.serving} {replace(wait, usual_seconds=0).reason}"
            if wait.is_only_busy:
                is_due = narrator.should_tell(news := "busy", now, BUSY_REMINDER_SECONDS, is_routine=True)
            elif is_silent and wait.serving >= wait.target:
                is_due = narrator.should_tell(news := "silent", now, quiet=0, is_routine=True)
            elif wait.impaired.count and wait.tasks:
                is_due = narrator.should_tell(news, now, quiet=0)  # a fault counts only once it has lasted
            else:
                is_due = narrator.should_tell(news, now)
            if is_due:
                self._news.tell(str(wait))
                state.told = set(self._scheduler.client_comms)
            elif narrator.has_told(news, now):
                self._news.repeat(str(wait), newcomers := set(busy_clients) - state.told)
                state.told |= newcomers
        elif state.scale_down.reason and state.bounds.ceiling < wait.serving:
            # No reminders: the client asked for fewer workers, and nothing will change by itself.
            if state.narrator.should_tell(state.scale_down.reason, now, reminder=math.inf):
                self._news.tell(f"{name}: asked for {state.wanted} workers, {state.scale_down.reason}")
        else:
            state.narrator.should_tell(None, now)

    def _fail_hopeless_tasks(self, name: str, state: GroupState) -> bool:
        """Returns whether any task failed."""
        failure = state.wait.failure
        state.failed_starts += failure is not None and not state.is_failing
        state.is_failing = failure is not None
        if failure is None:
            return False

        def is_hopeless(group: str) -> bool:
            return group not in self._groups or self._groups[group].wait.failure is not None

        hopeless = [
            task
            for kind, tasks in self._tasks.unplaced()
            if kind.pinned_to is None
            and name in (route := kind.shared.route).groups
            and all(map(is_hopeless, (*self._router.groups(route), *route.fallback)))
            for task in tasks
        ]
        if hopeless and self._faults(name) == {Kind.SECEDED}:
            # Other tasks only wait their turn, which comes when the parent has ended.
            awaited = self._awaited_by_tasks()
            hopeless = [task for task in hopeless if task in awaited]
        self._router.fail(("hopeless", name), hopeless, WorkerStartError(failure))
        if hopeless or not state.need:
            # Wanting no workers deletes the broken instances, so that the next attempt starts afresh.
            state.target.forget()
            state.busy.forget()
        return bool(hopeless)

    def _faults(self, group: str) -> set[Kind]:
        return {record.fault.kind for record in self._registry.records(group, *IMPAIRED) if record.fault}

    def _awaited_by_tasks(self) -> set[TaskState]:
        """The unfinished tasks that some task has submitted, and those that they wait for."""
        clients = (one for name, one in self._scheduler.clients.items() if name.startswith(_WORKER_CLIENT))
        pending, awaited = [task for client in clients for task in client.wants_what], set()
        while pending:
            if (task := pending.pop()) not in awaited:
                awaited.add(task)
                pending += task.waiting_on or ()
        return awaited


def _is_needed(state: GroupState) -> bool:
    return bool(state.wait.tasks or state.bounds.floor or state.need)
