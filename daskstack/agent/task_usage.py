"""Counts where a client's tasks ran, while that client is inside `daskstack.report()`."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from distributed.scheduler import TaskState

from daskstack.agent.instances.registry import group_of
from daskstack.protocol.client_scheduler import TaskTotals

# The name under which workers that somebody started by hand are counted.
_NO_GROUP = "other"


@dataclass
class _Counter:
    client: str
    tasks: set[TaskState] = field(default_factory=set)
    totals: dict[str, TaskTotals] = field(default_factory=lambda: defaultdict(TaskTotals))
    # Each key with a worker that fetched it, so that an input of many tasks counts once.
    fetched: set[tuple[Any, str]] = field(default_factory=set)


class TaskCounters:
    def __init__(self) -> None:
        self._counters: dict[str, _Counter] = {}

    def start(self, name: str, client: str) -> None:
        self._counters[name] = _Counter(client)

    def stop(self, name: str) -> dict[str, TaskTotals]:
        totals = self._counters.pop(name).totals if name in self._counters else {}
        return {group: one for group, one in sorted(totals.items()) if one.tasks}

    def release(self, client: str) -> None:
        self._counters = {name: one for name, one in self._counters.items() if one.client != client}

    def submitted(self, client: str, tasks: Collection[TaskState]) -> None:
        for counter in self._counters.values():
            if counter.client == client:
                counter.tasks.update(tasks)

    def assigned(self, task: TaskState) -> None:
        for counter in self._counters.values():
            if task in counter.tasks and (worker := task.processing_on):
                for source in task.dependencies:
                    fetch = source.key, worker.address
                    if worker not in (source.who_has or ()) and fetch not in counter.fetched:
                        counter.fetched.add(fetch)
                        counter.totals[group_of(worker) or _NO_GROUP].bytes_moved += max(source.nbytes, 0)

    def finished(self, task: TaskState, group: str | None, seconds: float) -> None:
        for counter in self._counters.values():
            if task in counter.tasks:
                totals = counter.totals[group or _NO_GROUP]
                totals.tasks += 1
                totals.busy_seconds += seconds

    def forget(self, task: TaskState) -> None:
        for counter in self._counters.values():
            counter.tasks.discard(task)
