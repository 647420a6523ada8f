"""Finds jobs that each wait for a group that another has reserved whole, and fails the latest one's tasks."""

import math
from collections import defaultdict
from collections.abc import Callable

from distributed.scheduler import TaskState, WorkerState

from daskstack.agent.reservations.book import Reservation, Reservations
from daskstack.agent.reservations.rules import deadlocked
from daskstack.agent.routing.router import Router
from daskstack.agent.scaling.task_index import TaskIndex
from daskstack.errors import ScaleError

# A job need not be waiting for its tasks, and may be about to end its block.
_PATIENCE_SECONDS = 30

# By job, and then by the groups that could run them.
_Waits = dict[str, dict[tuple[str, ...], list[TaskState]]]


class Standoffs:
    def __init__(
        self,
        router: Router,
        tasks: TaskIndex,
        book: Reservations,
        is_for: Callable[[Reservation, TaskState], bool],
    ) -> None:
        self._router, self._tasks, self._book, self._is_for = router, tasks, book, is_for
        self._since = math.inf

    def step(self, full: set[str], now: float) -> None:
        """`full` has the groups whose every possible worker is reserved."""
        idle = self._idle_holders(full)
        is_possible = len(full) > 1 and len(idle) > 1
        self._since = min(self._since, now) if is_possible else math.inf
        if now - self._since < _PATIENCE_SECONDS:
            return
        self._since = now
        waits = self._waits(idle, full)
        jobs = deadlocked({job: list(map(self._holders, some)) for job, some in waits.items()})
        if latest := next((one for one in reversed(idle) if one.request.client in jobs), None):
            for groups, tasks in waits[latest.request.client].items():
                if self._holders(groups) <= jobs:
                    self._router.fail(("standoff", groups), tasks, _error(groups, latest.group))

    def _idle_holders(self, full: set[str]) -> list[Reservation]:
        """One reservation in a full group for each job that runs nothing on its reserved workers."""
        begun = self._book.begun()
        busy = {one.request.client for one in begun if any(map(_is_working, one.members))}
        by_job = {one.request.client: one for one in begun if one.group in full}
        return [one for job, one in by_job.items() if job not in busy]

    def _waits(self, holders: list[Reservation], full: set[str]) -> _Waits:
        waits: _Waits = defaultdict(lambda: defaultdict(list))
        for kind, tasks in self._tasks.unplaced():
            route = kind.shared.route
            groups = (*self._router.groups(route), *route.fallback)
            if kind.pinned_to is not None or route.reservation or not groups or not full.issuperset(groups):
                continue
            owners = self._holders(groups)
            for one in holders:
                # A job's own reservation takes such tasks.
                if one.request.client not in owners and (own := [t for t in tasks if self._is_for(one, t)]):
                    waits[one.request.client][groups] += own
        return waits

    def _holders(self, groups: tuple[str, ...]) -> frozenset[str]:
        return frozenset(one.request.client for one in self._book.begun() if one.group in groups)


def _is_working(worker: WorkerState) -> bool:
    """A task that has seceded waits for others."""
    return len(worker.processing) > len(worker.long_running)


def _error(groups: tuple[str, ...], own: str) -> ScaleError:
    return ScaleError(
        f"This task could wait for ever: other jobs have reserved every worker of {groups[0]!r}, and one of "
        f"them waits for {own!r}, which this job has reserved. Compute it before the `reserve` block, or "
        "reserve fewer workers than a group may have."
    )
