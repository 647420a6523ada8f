"""A model's groups, their workers, and a record of each instance."""

from collections import defaultdict, deque
from collections.abc import Iterable

from distributed.scheduler import WorkerState

from daskstack.agent.instances.record import InstanceRecord, State
from daskstack.protocol.constants import MOST_WORKERS
from daskstack.protocol.messages import from_data
from daskstack.protocol.scheduler_controller import PoolState
from daskstack.protocol.scheduler_worker import INTRODUCTION, Introduction
from daskstack.protocol.shares import Allowance
from daskstack.protocol.units import Ending, Shape, Trouble, Unit, worker_units

DELETED = "Deleted"

_ON_JOINING = {
    State.STARTING: State.SERVING,
    State.RESTARTING: State.SERVING,
    # The controller may be deleting the pod already, so the newcomer must not keep any work.
    State.DRAINED: State.TERMINATING,
    State.DROPPED: State.TERMINATING,
}
_ON_LAST_LEAVING = {
    State.SERVING: State.RESTARTING,
    State.BLOCKED: State.RESTARTING,
    State.REPLACING: State.RESTARTING,
    State.DRAINING: State.RESTARTING,
    State.RESUMING: State.RESTARTING,
    State.TERMINATING: State.DRAINED,
}


def group_of(worker: WorkerState) -> str | None:
    """None for a worker that somebody started by hand."""
    return worker.extra.get(INTRODUCTION, {}).get("group")  # type: ignore[no-any-return]


def introduction_of(worker: WorkerState) -> Introduction | None:
    return from_data(Introduction, worker.extra[INTRODUCTION]) if INTRODUCTION in worker.extra else None


class Registry:
    """Scaling counts instances, not Dask workers: a pod with several GPUs holds a worker for each."""

    def __init__(self) -> None:
        self.shapes: dict[str, Shape] = {}
        self.units: dict[str, Unit] = {}
        self.default: str | None = None
        self.pools: dict[str, PoolState] = {}
        self.allowances: dict[str, Allowance] = {}
        # The versions of the packages that each group's latest worker had.
        self.packages: dict[str, dict[str, str]] = {}
        self.workers: dict[str | None, set[WorkerState]] = defaultdict(set)
        self._records: dict[str, InstanceRecord] = {}
        # The latest instances to go. A worker of one can still join, as when its node comes back.
        self._gone: deque[str] = deque(maxlen=MOST_WORKERS)
        self._by_address: dict[str, tuple[WorkerState, InstanceRecord | None]] = {}

    def records(self, group: str | None = None, *states: State) -> list[InstanceRecord]:
        """Those of one group or of all, in any of `states` or in any state."""
        return [
            record
            for record in self._records.values()
            if group in (None, record.group) and (not states or record.state in states)
        ]

    def serving(self, group: str) -> list[InstanceRecord]:
        return self.records(group, State.SERVING)

    def joined(self, group: str | None = None) -> list[InstanceRecord]:
        return [record for record in self.records(group) if record.workers]

    def stored_bytes(self, group: str) -> int:
        return sum(worker.nbytes for worker in self.workers[group])

    def pool(self, shape: Shape) -> PoolState:
        return self.pools.get(shape.pool) or PoolState()

    def room(self, shape: Shape) -> int:
        """How many more of the group's workers are known to need no new node."""
        units = (self.units[name] for name, other in self.shapes.items() if other.pool == shape.pool)
        return max(self.pool(shape).places - sum(len(unit.live) for unit in units), 0)

    def record_at(self, address: str) -> InstanceRecord | None:
        return self._by_address[address][1] if address in self._by_address else None

    def trouble(self, group: str) -> Trouble | None:
        """Why the group's new workers are not here yet. A crash after joining is no failure to start."""
        started = {record.name for record in self.records(group) if record.state is not State.STARTING}
        return self.units[group].trouble(ignoring=started)

    def update(self, units: Iterable[Unit]) -> list[tuple[InstanceRecord, Ending]]:
        """Take the controller's latest view. Returns the instances that have ended since, each with why."""
        groups = worker_units(units)
        self.shapes = {shape.name: shape for _, shape in groups}
        self.units = {shape.name: unit for unit, shape in groups}
        self.default = next((shape.name for _, shape in groups if shape.default), None)
        pods = {pod.name: (pod, shape.name) for unit, shape in groups for pod in unit.instances}
        for name, (_, group) in pods.items():
            self._record(name, group)
        endings = {ending.instance: ending for unit, _ in groups for ending in unit.endings}
        ended = []
        for record in self.records():
            before, record.pod = record.pod, pods[record.name][0] if record.name in pods else None
            record.is_gone = record.pod is None and (record.is_gone or before is not None)
            if before and record.pod is None:
                ended.append((record, endings.get(record.name) or Ending(record.name, DELETED)))
            elif before and record.pod and record.pod.restarts > before.restarts:
                ended.append((record, Ending(record.name, record.pod.last_exit, record.pod.exit_status)))
            self._forget_if_gone(record)
        return ended

    def add(self, worker: WorkerState) -> InstanceRecord | None:
        self.workers[group_of(worker)].add(worker)
        record = None
        if introduction := introduction_of(worker):
            # Taken out, or the packages would be part of every `scheduler_info`.
            worker.extra[INTRODUCTION].pop("environment", None)
            self.packages[introduction.group] = introduction.environment
            record = self._record(introduction.instance, introduction.group)
            record.workers.append(worker)
            record.is_gone |= record.pod is None and record.name in self._gone
            record.state = (
                State.TERMINATING if record.is_doomed else _ON_JOINING.get(record.state, record.state)
            )
            record.version, record.stop = introduction.version, None
        self._by_address[worker.address] = worker, record
        return record

    def remove(self, address: str) -> None:
        if address not in self._by_address:
            return
        worker, record = self._by_address.pop(address)
        self.workers[group_of(worker)].remove(worker)
        if record:
            record.workers.remove(worker)
            if not record.workers:
                record.state = _ON_LAST_LEAVING.get(record.state, record.state)
                record.fault = None
            self._forget_if_gone(record)

    def _record(self, name: str, group: str) -> InstanceRecord:
        if name not in self._records:
            self._records[name] = InstanceRecord(name, group)
        return self._records[name]

    def _forget_if_gone(self, record: InstanceRecord) -> None:
        if record.pod is None and not record.workers:
            del self._records[record.name]
            if record.is_gone:
                self._gone.append(record.name)
