"""Answers requests for reservations, and takes each from its wait to its end."""

import math
from collections import deque

from distributed import Scheduler
from distributed.comm.core import Comm

from daskstack.agent.clock import Clock
from daskstack.agent.instances.registry import Registry
from daskstack.agent.news import News
from daskstack.agent.reservations.book import Reservation, Reservations
from daskstack.agent.reservations.fence import Fence
from daskstack.agent.reservations.losses import Losses
from daskstack.agent.reservations.rules import Standing, most_in_pool
from daskstack.agent.reservations.standoffs import Standoffs
from daskstack.agent.routing.router import Router
from daskstack.agent.scaling.autoscaler import Autoscaler
from daskstack.agent.scaling.task_index import TaskIndex
from daskstack.agent.scaling.wait_reasons import Narrator
from daskstack.agent.steps import Steps
from daskstack.errors import count
from daskstack.protocol import rpc
from daskstack.protocol.reservations import Failure, Grant, Release, Released, Reserve

_MOST_ENDED = 1000


class Desk:
    def __init__(
        self,
        scheduler: Scheduler,
        registry: Registry,
        router: Router,
        autoscaler: Autoscaler,
        tasks: TaskIndex,
        book: Reservations,
        fence: Fence,
        news: News,
        steps: Steps,
        clock: Clock,
    ) -> None:
        self._scheduler, self._registry, self._router = scheduler, registry, router
        self._autoscaler, self._tasks, self._book, self._fence = autoscaler, tasks, book, fence
        self._news, self._steps, self._clock = news, steps, clock
        self.losses = Losses(scheduler, router, tasks, book, news)
        self._standoffs = Standoffs(router, tasks, book, fence.is_for)
        # After Ctrl-C, a `Release` can overtake its `Reserve`.
        self._ended: deque[str] = deque(maxlen=_MOST_ENDED)
        # By group, for the jobs whose tasks wait beside its reservations.
        self._narrators: dict[str, Narrator] = {}

    def register(self) -> None:
        rpc.register(self._scheduler, Reserve, self._reserve)
        rpc.register(self._scheduler, Release, self._release)
        self._fence.install()

    def client_left(self, client: str) -> None:
        for one in self._book:
            if one.request.client == client:
                self._end(one)

    def step(self, now: float) -> None:
        """Comes after the autoscaler's step, whose ceilings and reasons it reads."""
        for one in self._book:
            if one.has_begun:
                self.losses.look(one)
            else:
                self._advance(one, now)
        self.losses.fail_tasks()
        groups = {one.group for one in self._book if one.members}
        self._narrators = {group: self._narrators.get(group) or Narrator() for group in groups}
        for group in groups:
            self._help_other_work(group, now)
        self._standoffs.step(set(filter(self._is_all_reserved, groups)), now)

    async def _reserve(self, request: Reserve, comm: Comm) -> Grant:
        over = Grant(
            failure="impossible", reason="The client was closed while it waited for its reservation."
        )
        if request.client not in self._scheduler.clients or request.name in self._ended:
            return over
        self._fence.prepare()
        deadline = math.inf if request.seconds is None else self._clock() + request.seconds
        one = self._book.by_name[request.name] = Reservation(request, deadline)
        self._steps.request()
        while one.answer is None and request.name in self._book.by_name:
            await self._steps.wait()
            if comm.closed():
                self._end(one)
        return one.answer or over

    async def _release(self, request: Release, comm: Comm) -> Released:
        self._ended.append(request.name)
        if (one := self._book.by_name.get(request.name)) is None:
            return Released()
        if one.has_begun:
            self.losses.look(one)
        self._end(one)
        return Released(True, list(one.losses.values()))

    def _end(self, one: Reservation) -> None:
        if self._book.by_name.pop(one.name, None):
            self._fence.take_down(one)
            self._steps.request()

    def _fail(self, one: Reservation, failure: Failure, reason: str) -> None:
        one.answer = Grant(failure=failure, reason=reason)
        self._end(one)

    def _advance(self, one: Reservation, now: float) -> None:
        group, asked = one.group, one.request.count
        if group not in self._registry.shapes:
            return self._fail(one, "impossible", f"The group {group!r} has been removed.")
        standing = self._standing(one)
        if standing.refusal or standing.ceiling < asked:
            why = standing.refusal or self._autoscaler.why_hopeless(group, asked)
            return self._fail(one, "impossible", why or "")
        was_next, one.is_next = one.is_next, standing.is_next
        if one.is_next and not was_next:
            self._steps.request()
        self._fence.set_aside(
            one, self._fence.choose(one, self._autoscaler.pinned) if standing.is_admitted else ()
        )
        if one.members and not (left := self._fence.clear(one)):
            self._router.reservations.add(one.name)
            one.answer = Grant([worker.address for worker in one.members])
            return self._steps.request()
        report = self._autoscaler.report(group)
        if one.members:
            one.reason = f"another job's {left[0].key!r:.80} is still running on them"
        elif standing.is_admitted and one.unfit and report.running >= report.wanted:
            one.reason = f"other jobs' actors or tasks cannot leave {count(one.unfit, 'worker')} of the group"
        else:
            one.reason = standing.reason
        if was_next and not one.members and (why := self._autoscaler.why_hopeless(group, asked)):
            return self._fail(one, "no-workers", why)
        # The group's own reason covers a reservation only from the step after it became the next.
        if now >= one.deadline and (was_next or not one.is_next):
            why = one.reason or report.reason or "its workers have not started"
            waited = f"Could not reserve {count(asked, 'worker')} of {group!r} in {one.request.seconds:g} s"
            return self._fail(one, "timeout", f"{waited}: {why}. Nothing is held.")
        if one.narrator.should_tell(one.reason, now):
            news = f"{group}: waiting to reserve {count(asked, 'worker')}: {one.reason}"
            self._news.repeat(news, [one.request.client])
        return None

    def _standing(self, one: Reservation) -> Standing:
        group, waiting = one.group, self._book.waiting(one.group)
        return Standing(
            shape=self._registry.shapes[group],
            asked=one.request.count,
            ceiling=self._autoscaler.ceiling(group),
            held=self._book.held(group),
            ahead=sum(other.request.count for other in waiting[: waiting.index(one)]),
            allowance=self._registry.allowances.get(group),
            holds_another=one.request.holds_another,
        )

    def _help_other_work(self, group: str, now: float) -> None:
        """For the group's tasks that belong to no reservation, while reservations have all its workers."""
        waiting = 0
        has_others = bool(self._router.pools.size([group])[0])
        if not has_others and not self._is_growing(group):
            for kind, tasks in self._tasks.unplaced():
                route = kind.shared.route
                is_stuck = kind.pinned_to is None and not route.reservation and group in route.groups
                waiting += len(tasks) if is_stuck and not self._router.workers_for(route) else 0
        for one in self._book.begun(group):
            if waiting:
                self._fence.adopt(one)
            elif has_others:
                self._fence.stop_adopting(one)
        if self._narrators[group].should_tell("reserved" if waiting else None, now):
            news = f"{group}: {count(waiting, 'task')} waiting: its workers are reserved by another job"
            holders = {one.request.client for one in self._book if one.group == group and one.members}
            self._news.repeat(
                f"{news}, and it can get no more", self._scheduler.client_comms.keys() - holders
            )

    def _is_all_reserved(self, group: str) -> bool:
        if (shape := self._registry.shapes.get(group)) is None:
            return False
        most = min(self._autoscaler.ceiling(group), most_in_pool(shape, self._registry.allowances.get(group)))
        return 0 < most <= self._book.held(group)

    def _is_growing(self, group: str) -> bool:
        """Whether a worker is on its way that will not be a reservation's."""
        reserved, allowance = self._book.needed(group), self._registry.allowances.get(group)
        has_room = reserved < min(
            self._autoscaler.ceiling(group), allowance.ceiling if allowance else math.inf
        )
        return has_room and not self._router.is_stalled(group) and not self._autoscaler.why_hopeless(group, 0)
