"""Counts where one client's tasks ran, while that client asks for a report."""

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from typing import Any

from distributed.scheduler import TaskState

from daskstack.agent.instances.registry import group_of
from daskstack.protocol.channel import Message


@dataclass
class GroupUsage:
    tasks: int = 0
    busy_seconds: float = 0
    bytes_moved: int = 0


class Usage:
    def __init__(self, client: str) -> None:
        self.client = client
        self._tasks: set[TaskState] = set()
        self._groups: dict[str, GroupUsage] = defaultdict(GroupUsage)
        self._fetched: set[tuple[Any, str]] = set()

    def submitted(self, tasks: Iterable[TaskState]) -> None:
        self._tasks.update(tasks)

    def forget(self, task: TaskState) -> None:
        self._tasks.discard(task)

    def assigned(self, task: TaskState) -> None:
        if task in self._tasks and (worker := task.processing_on):
            for source in task.dependencies:
                if worker not in (source.who_has or ()) and (source.key, worker.address) not in self._fetched:
                    self._fetched.add((source.key, worker.address))
                    self._groups[group_of(worker) or "other"].bytes_moved += max(source.nbytes, 0)

    def finished(self, task: TaskState, group: str | None, seconds: float) -> None:
        if task in self._tasks:
            usage = self._groups[group or "other"]
            usage.tasks += 1
            usage.busy_seconds += seconds

    def totals(self) -> dict[str, Message]:
        return {group: asdict(usage) for group, usage in sorted(self._groups.items()) if usage.tasks}
