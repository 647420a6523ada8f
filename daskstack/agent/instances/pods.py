"""How many replicas a group should have, and which of its pods to delete. Pure."""

from collections.abc import Collection
from typing import NamedTuple

from daskstack.agent.instances.record import InstanceRecord, State
from daskstack.protocol.units import STEPS

_STAYING = (State.SERVING, State.BLOCKED, State.REPLACING, State.DRAINING, State.RESUMING)
_ENDING = (State.TERMINATING, State.DRAINED, State.DROPPED)
# Dask tells every worker of each one that leaves, so thousands that left at once would stall the scheduler.
MOST_LEAVING = 50


class PodChoice(NamedTuple):
    replicas: int
    delete: frozenset[str]
    # Those of `delete` that would not answer a SIGTERM.
    kill: frozenset[str] = frozenset()


def choose_pods(wanted: int, records: Collection[InstanceRecord]) -> PodChoice:
    """Names every pod that is to go. Left to choose, Kubernetes might delete one that holds results."""
    drained = [record for record in records if record.state is State.DRAINED and record.workers]
    drained.sort(key=lambda record: not record.is_deleted)
    next_to_leave = {record.name for record in drained[MOST_LEAVING:] if not record.is_deleted}
    staying = sum(record.state in _STAYING for record in records) + len(next_to_leave)
    # The results of a terminating instance need a worker to go to.
    needs_successor = any(record.state is State.TERMINATING for record in records)
    replicas = max(wanted, staying, 1 if needs_successor else 0)

    delete = {record.name for record in records if record.state in _ENDING} - next_to_leave
    pending, running = [], []
    for record in records:
        if record.state in (*_STAYING, *_ENDING) or record.pod is None or record.is_deleted:
            continue
        if record.state is State.RESTARTING and record.pod.trouble:
            # A pod that crashed under a task would sit out a back-off. Its replacement has none.
            delete.add(record.name)
        elif record.pod.phase == "pending":
            pending.append(record.pod)
        else:
            running.append(record.pod)
    # Those that have come the least far go first.
    pending.sort(key=lambda pod: STEPS.index(pod.step))
    surplus = max(staying + len(pending) + len(running) - replicas, 0)
    kill = frozenset(record.name for record in records if record.state is State.DROPPED)
    return PodChoice(
        replicas, frozenset(delete.union(pod.name for pod in [*pending, *running][:surplus])), kill
    )
