"""Copies the results of instances that are being emptied to workers that stay."""

import time
from collections import defaultdict
from collections.abc import Collection, Iterator

from distributed import Scheduler
from distributed.core import Status
from distributed.scheduler import TaskState, WorkerState

from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.instances.ledger import Ledger
from daskstack.agent.instances.record import InstanceRecord, State
from daskstack.agent.instances.registry import Registry
from daskstack.agent.instances.scale_down import cheaper_groups, room
from daskstack.agent.reservations.members import reservation_of

_ASK_AGAIN_SECONDS = 2
_RESULTS_AT_A_TIME = 500
_KEPT = (State.SERVING, State.BLOCKED)


class Handover:
    """Its generators yield between small pieces of work, so that the caller can let the event loop run."""

    def __init__(self, scheduler: Scheduler, registry: Registry) -> None:
        self._scheduler, self._registry = scheduler, registry
        self._ledger: Ledger[WorkerState] = Ledger()
        # The results on their way: by recipient, each with when it was last asked for; and the reverse.
        self._incoming: dict[WorkerState, dict[TaskState, float]] = defaultdict(dict)
        self._recipients: dict[TaskState, WorkerState] = {}

    def is_receiving(self, worker: WorkerState) -> bool:
        return worker in self._incoming

    def stranded(self, record: InstanceRecord) -> Iterator[TaskState]:
        """The instance's results that no staying worker has."""
        return (task for worker in record.workers for task in worker.has_what if self._is_stranded(task))

    def settle(self) -> Iterator[None]:
        """Drop the promises that are kept or void, repeat the overdue ones, and reckon each worker's room."""
        self._ledger = Ledger()
        serving = {
            worker: record.group
            for record in self._registry.records(None, *_KEPT)
            for worker in record.workers
            if worker.status is Status.running and record.group in self._registry.shapes
        }
        for worker in self._incoming.keys() - serving.keys():
            self._withdraw(worker, list(self._incoming[worker]))
        for worker, group in serving.items():
            if shape := self._registry.shapes.get(group):
                promised = self._settle_with(worker)
                free = room(shape, 0) // shape.processes - worker.nbytes - promised
                self._ledger.add(_reserved(group) if reservation_of(worker) else group, worker, free)
            yield

    def hand_over(self, record: InstanceRecord) -> Iterator[None]:
        """Find a recipient for each stranded result, and note in the record what is left."""
        # Reserved workers get only what no others have room for.
        groups, overflow = ([*names, *map(_reserved, names)] for names in self._groups_for(record))
        held = [task for worker in record.workers for task in worker.has_what]
        # Time may be short, so no other result may compete with those that cannot be recomputed.
        is_urgent = record.state is State.TERMINATING and any(
            task.run_spec is None and self._is_stranded(task) for task in held
        )
        stranded = homeless = 0
        for start in range(0, len(held), _RESULTS_AT_A_TIME):
            batches: dict[WorkerState, list[TaskState]] = defaultdict(list)
            for task in filter(self._is_stranded, held[start : start + _RESULTS_AT_A_TIME]):
                stranded += (size := max(task.nbytes, 1))
                if task in self._recipients or (is_urgent and task.run_spec is not None):
                    continue
                if recipient := self._ledger.promise(size, groups, overflow):
                    batches[recipient].append(task)
                else:
                    homeless += size
            for recipient, tasks in batches.items():
                self._ask(recipient, tasks)
            yield
        record.stranded_bytes, record.homeless_bytes = stranded, homeless

    def start_afresh(self, record: InstanceRecord) -> None:
        """Forget where the instance's results were to go."""
        for worker in record.workers:
            for task in worker.has_what:
                if recipient := self._recipients.get(task):
                    self._withdraw(recipient, [task])

    def _groups_for(self, record: InstanceRecord) -> tuple[list[str], list[str]]:
        """Those that take the instance's results while they have room, and those that may spill the rest."""
        shapes, own = self._registry.shapes, record.group
        groups = [own, *cheaper_groups(shapes[own], shapes)] if own in shapes else []
        if record.state is State.DRAINING:
            return groups, []
        # More expensive groups only save results from loss, or a group from standing still.
        groups += [name for name in sorted(shapes, key=lambda one: shapes[one].size) if name not in groups]
        if record.state is State.TERMINATING:
            return groups, groups
        # A peer can hold what this instance held, but must not get the results of many.
        overflow = [own] if (self._ledger.most_room(own) or 0) > 0 else []
        return [own] if record.needs_successor else groups, overflow

    def _is_stranded(self, task: TaskState) -> bool:
        return bool(task.who_has) and not task.actor and not any(map(self._stays, task.who_has or ()))

    def _stays(self, worker: WorkerState) -> bool:
        record = self._registry.record_at(worker.address)
        is_kept = record is None or (record.state in _KEPT and not record.is_doomed)
        return is_kept and (worker.status is Status.running or worker.status is Status.paused)

    def _settle_with(self, worker: WorkerState) -> int:
        """Returns the bytes that are still on their way."""
        if worker not in self._incoming:
            return 0
        incoming, now = self._incoming[worker], time.monotonic()
        self._withdraw(worker, [task for task in incoming if not self._is_stranded(task)])
        if overdue := [task for task, asked_at in incoming.items() if now - asked_at > _ASK_AGAIN_SECONDS]:
            self._ask(worker, overdue)
        return sum(task.nbytes for task in incoming)

    def _ask(self, recipient: WorkerState, tasks: Collection[TaskState]) -> None:
        self._incoming[recipient].update(dict.fromkeys(tasks, time.monotonic()))
        self._recipients.update(dict.fromkeys(tasks, recipient))
        scheduler_ops.copy_results(self._scheduler, tasks, recipient)

    def _withdraw(self, recipient: WorkerState, tasks: Collection[TaskState]) -> None:
        for task in tasks:
            del self._incoming[recipient][task], self._recipients[task]
        if not self._incoming[recipient]:
            del self._incoming[recipient]


def _reserved(group: str) -> str:
    """The ledger's name for the group's reserved workers."""
    return f"{group}/reserved"
