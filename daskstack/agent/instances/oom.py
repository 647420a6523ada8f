"""Tells users when a worker was killed for memory, which Dask sees only as a lost connection."""

import time
from collections.abc import Callable

from dask.utils import format_bytes
from distributed import KilledWorker

from daskstack.agent.instances.registry import Fleet, group_of
from daskstack.errors import OutOfMemoryError
from daskstack.protocol.units import OUT_OF_MEMORY

# The platform names the cause of a death later than Dask gives up on the task, so go by recent ones.
_RECENT_SECONDS = 600


class Crashes:
    def __init__(self, fleet: Fleet, tell: Callable[[str], None]) -> None:
        self._fleet, self._tell = fleet, tell
        self._restarts: dict[str, int] = {}
        self._last_out_of_memory: dict[str, float] = {}

    def follow_platform(self) -> None:
        before, self._restarts = self._restarts, {}
        for group, unit in self._fleet.units.items():
            for instance in unit.instances:
                self._restarts[instance.name] = instance.restarts
                if instance.restarts <= before.get(instance.name, instance.restarts):
                    continue
                if instance.last_exit == OUT_OF_MEMORY:
                    self._last_out_of_memory[group] = time.monotonic()
                    self._tell(f"{group}: {instance.name} ran out of memory. {self._advice(group)}")
                else:
                    self._last_out_of_memory.pop(group, None)

    def explain(self, error: Exception) -> Exception:
        group = group_of(error.last_worker) if isinstance(error, KilledWorker) else None
        if (
            not isinstance(error, KilledWorker)
            or group not in self._last_out_of_memory.keys() & self._fleet.shapes
        ):
            return error
        assert group is not None
        if time.monotonic() - self._last_out_of_memory[group] > _RECENT_SECONDS:
            return error
        return OutOfMemoryError(
            f"The task {error.task!r} was on {error.allowed_failures + 1} workers of the group {group!r} "
            f"when they died, out of memory. {self._advice(group)}"
        )

    def _advice(self, group: str) -> str:
        limit = format_bytes(self._fleet.shapes[group].memory)
        return f"The group's limit is {limit}: raise its memory, or send the task to a larger group."
