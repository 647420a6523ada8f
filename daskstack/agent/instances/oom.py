"""Tells users when a worker was killed for memory, which Dask sees only as a lost connection."""

from collections.abc import Callable, Iterable
from typing import Any

from dask.utils import format_bytes
from distributed import KilledWorker

from daskstack.agent.instances.record import InstanceRecord
from daskstack.agent.instances.registry import Registry, group_of
from daskstack.errors import OutOfMemoryError
from daskstack.protocol.units import OUT_OF_MEMORY


class OomTracker:
    """Blames memory for a task's failure if it caused at least half of the deaths whose cause is known.

    Dask gives up on a task before the last cause is known, and a pod that is being deleted hides its own.
    """

    def __init__(self, registry: Registry, tell: Callable[[str], None]) -> None:
        self._registry, self._tell = registry, tell
        # By task, why the workers that had it died.
        self._causes: dict[Any, list[str]] = {}

    def worker_died(self, record: InstanceRecord, keys: Iterable[Any]) -> None:
        record.tasks_at_death = frozenset(keys)
        for key in record.tasks_at_death:
            self._causes.setdefault(key, [])
        self._attribute(record)

    def instance_ended(self, record: InstanceRecord, cause: str) -> None:
        if cause == OUT_OF_MEMORY:
            self._tell(f"{record.group}: {record.name} ran out of memory. {self._advice(record.group)}")
        record.cause_of_death = cause
        self._attribute(record)

    def forget(self, key: Any) -> None:
        self._causes.pop(key, None)

    def explain(self, error: Exception) -> Exception:
        if not isinstance(error, KilledWorker):
            return error
        causes = self._causes.get(error.task)
        if not causes or causes.count(OUT_OF_MEMORY) < len(causes) / 2:
            return error
        group = group_of(error.last_worker)
        if group is None or group not in self._registry.shapes:
            return error
        return OutOfMemoryError(
            f"The task {error.task!r} was on {error.allowed_failures + 1} workers of the group {group!r} "
            f"when they died, out of memory. {self._advice(group)}"
        )

    def _attribute(self, record: InstanceRecord) -> None:
        if record.tasks_at_death is None or record.cause_of_death is None:
            return
        # Dask may have forgotten a task since, and would not forget it again.
        for key in record.tasks_at_death & self._causes.keys():
            self._causes[key].append(record.cause_of_death)
        record.tasks_at_death = record.cause_of_death = None

    def _advice(self, group: str) -> str:
        limit = format_bytes(self._registry.shapes[group].memory)
        return f"The group's limit is {limit}: raise its memory, or send the task to a larger group."
