"""Sets workers aside for a reservation, clears them of other jobs' tasks, and keeps those out."""

import functools
from collections.abc import Callable, Collection, Iterable
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from daskstack.agent.dask_internals import exclusion, job_hooks, scheduler_ops
from daskstack.agent.instances.admission import Admission
from daskstack.agent.instances.record import InstanceRecord, State
from daskstack.agent.instances.registry import Registry, group_of
from daskstack.agent.jobs.owners import Owners
from daskstack.agent.reservations.book import Reservation, Reservations
from daskstack.agent.reservations.members import reservation_of
from daskstack.agent.routing.router import Router
from daskstack.agent.routing.slices import Work
from daskstack.protocol.reservations import RESERVATION, group_in
from daskstack.protocol.scheduler_worker import Condition

_UNSTARTED = ("waiting", "queued", "no-worker")


class Fence:
    def __init__(
        self,
        scheduler: Scheduler,
        registry: Registry,
        router: Router,
        owners: Owners,
        book: Reservations,
        condition: Callable[[WorkerState], Condition],
    ) -> None:
        self._scheduler, self._registry, self._router = scheduler, registry, router
        self._owners, self._book, self._condition = owners, book, condition
        self._admission = Admission(scheduler)
        # The tasks that have submitted others, and so may be waiting for them.
        self._parents: WeakSet[TaskState] = WeakSet()
        # For each reservation that has adopted its job's tasks, the keys that the job has submitted since.
        self._unseen: WeakKeyDictionary[Reservation, list[Any]] = WeakKeyDictionary()

    def install(self) -> None:
        exclusion.pass_on_annotations(self._scheduler, self._bequest)

    def prepare(self) -> None:
        """Not before the first reservation, since this adds to the cost of every task."""
        if not self._router.expects_reservations:
            self._router.expects_reservations = True
            exclusion.restrict_pinned_tasks(self._scheduler, self._may_run)
            job_hooks.watch_graphs(self._scheduler, self._graph_came)

    def choose(self, one: Reservation, pinned: Collection[str]) -> list[InstanceRecord]:
        """The instances that will be clear the soonest: all that it asks for, or none."""
        others = [
            record
            for record in self._registry.joined(one.group)
            if record.state in (State.SERVING, State.BLOCKED, State.REPLACING)
            and all(reservation_of(worker) in (None, one.name) for worker in record.workers)
        ]
        needed = scheduler_ops.shuffling_workers(self._scheduler) | {
            task.processing_on.address
            for task in self._parents
            if task.processing_on and not self.is_for(one, task)
        }
        fit = [record for record in others if self._is_fit(one, record, pinned, needed)]
        one.unfit = len(others) - len(fit)
        if len(fit) < one.request.count:
            return []

        def delay(record: InstanceRecord) -> tuple[object, ...]:
            workers = record.workers
            is_busy = any(not self.is_for(one, task) for worker in workers for task in worker.processing)
            is_awaited = any(worker.address in pinned for worker in workers)
            # One that is being cleared gives way only to one that is clear, or none would ever be.
            is_new = workers[0] not in one.members
            return is_busy, is_new, is_awaited, sum(len(worker.processing) for worker in workers), record.name

        return sorted(fit, key=delay)[: one.request.count]

    def set_aside(self, one: Reservation, records: Iterable[InstanceRecord]) -> None:
        members = {worker: record for record in records for worker in record.workers}
        if members.keys() != one.members.keys():
            for worker in members.keys() ^ one.members.keys():
                self._router.pools.set_aside(worker, one.name if worker in members else None)
            self._router.reconsider()
        one.members = members

    def take_down(self, one: Reservation) -> None:
        """The tasks that it leaves may run anywhere in its group."""
        self.set_aside(one, ())
        if one.has_begun:
            self._router.reservations.remove(one.name)
            self._router.shapes_changed()

    def clear(self, one: Reservation) -> list[TaskState]:
        """Moves other jobs' tasks off the members. Returns those that are still there, or on their way."""
        moves = scheduler_ops.moves_under_way(self._scheduler)
        left = [task for task, thief in moves.items() if thief in one.members and not self.is_for(one, task)]
        for worker in one.members:
            foreign = [task for task in worker.processing if not self.is_for(one, task)]
            self._admission.take_back(worker, foreign)
            left += foreign
        return left

    def adopt(self, one: Reservation) -> None:
        """Gives it the tasks that its job submitted outside the block, where they have no other worker."""
        if keys := list(self._unseen.get(one, self._owners.connected[one.request.client].keys)):
            self._router.slices.start(object(), functools.partial(self._adopt, one, keys))
        self._unseen[one] = []

    def stop_adopting(self, one: Reservation) -> None:
        self._unseen.pop(one, None)

    def is_for(self, one: Reservation, task: TaskState) -> bool:
        return any(job.client == one.request.client for job in self._owners.of(task.key))

    def _graph_came(self, client: str, parent: Any, keys: Iterable[Any]) -> None:
        for one, unseen in list(self._unseen.items()):
            if one.request.client in (client, *(job.client for job in self._owners.of(parent))):
                unseen.extend(keys)
                if len(unseen) > len(self._scheduler.tasks):
                    self.stop_adopting(one)

    def _adopt(self, one: Reservation, keys: list[Any]) -> Work:
        for task in filter(None, map(self._scheduler.tasks.get, keys)):
            route = self._router.route(task)
            is_stuck = task.state in _UNSTARTED and one.group in route.groups and not route.reservation
            if is_stuck and not self._router.is_pinned(task):
                self._router.reroute(task, one.name)
                exclusion.leave_queue(self._scheduler, task)
            yield
        self._router.retry_unplaced()

    def _is_fit(
        self, one: Reservation, record: InstanceRecord, pinned: Collection[str], needed: Collection[str]
    ) -> bool:
        """Not while another job's work needs this very instance, or may wait on it for tasks kept off it."""
        is_whole = len(record.workers) >= self._registry.shapes[one.group].processes
        if record.state is not State.SERVING or record.is_doomed or not is_whole:
            return False
        for worker in record.workers:
            if worker.status is not Status.running or worker.address in needed:
                return False
            insisting = filter(self._router.is_pinned, worker.processing if worker.address in pinned else ())
            staying = (*worker.actors, *worker.long_running, *insisting)
            if self._condition(worker).abandoned or not all(self.is_for(one, task) for task in staying):
                return False
        return True

    def _may_run(self, task: TaskState, worker: WorkerState) -> bool:
        own, is_named = self._router.route(task).reservation, self._is_named(task, worker)
        if (one := self._book.by_name.get(reservation_of(worker) or "")) is None:
            return own is None or is_named
        # Until it begins, a task that names the worker gets it, since running tasks may be waiting for it.
        return own == one.name or (is_named and (not one.has_begun or self.is_for(one, task)))

    def _is_named(self, task: TaskState, worker: WorkerState) -> bool:
        hosts = map(self._scheduler.coerce_hostname, task.host_restrictions or ())
        return worker.address in (task.worker_restrictions or ()) or worker.host in hosts

    def _bequest(self, parent: TaskState) -> dict[str, str]:
        """The tasks that a reserved worker's task submits belong to the reservation too."""
        self._parents.add(parent)
        names = (parent.annotations or {}).get(RESERVATION) or self._router.route(parent).reservation
        group = group_of(parent.processing_on) if parent.processing_on else None
        own = [name for name in (names or "").split() if group_in(name) == group]
        return {RESERVATION: " ".join(dict.fromkeys([own[0], *(names or "").split()]))} if own else {}
