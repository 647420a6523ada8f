"""Tasks kept apart by job. A job's number ends its tasks' priorities, and so reaches the workers too."""

import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, MutableSet
from typing import Any

# Of a scheduler's task or a worker's, which are different classes.
Task = Any
# The number for tasks that no job is known to have submitted.
NO_JOB = 0
# Dask's priorities have the negated `priority=`, the graph's age, and the task's place in its graph.
_DASKS_PARTS = 3


def job_of(task: Task) -> int:
    priority = task.priority or ()
    # A worker appends a number of its own, which is never positive.
    return max(priority[_DASKS_PARTS], NO_JOB) if len(priority) > _DASKS_PARTS else NO_JOB


def set_job(task: Task, job: int) -> None:
    task.priority = (*task.priority[:_DASKS_PARTS], job)


def number_new(tasks: Iterable[Task], job: int) -> list[Task]:
    """Give a job the tasks that have none yet. Returns those that are another's."""
    others, ending = [], (job,)
    for task in tasks:
        if priority := task.priority:  # scattered data has none
            if len(priority) == _DASKS_PARTS:
                task.priority = priority + ending
            elif priority[_DASKS_PARTS] != job:
                others.append(task)
    return others


def rank(task: Task) -> float:
    """The user's `priority=`, negated: the lowest rank goes first."""
    return float(task.priority[0])


def is_subtask(task: Task) -> bool:
    """Dask gives a graph that a task submitted an age that is no whole number."""
    return bool(task.priority[1] % 1)


class ByJob(MutableSet[Task]):
    """Stands in for Dask's `HeapSet`. Each job's tasks are in Dask's order. Jobs of one rank alternate."""

    def __init__(self, on_new_first: Callable[[], None] = lambda: None) -> None:
        self._on_new_first = on_new_first
        # An entry has a priority, a serial number, a job and a task. None in place of the task marks an
        # entry that was discarded, and is never first.
        self._heaps: dict[int, list[list[Any]]] = {}
        self._entries: dict[int, list[Any]] = {}
        self._serials = itertools.count()
        # How many tasks each job has here. Do not change it.
        self.counts: dict[int, int] = {}

    def __contains__(self, task: object) -> bool:
        return id(task) in self._entries

    def __len__(self) -> int:
        return len(self._entries)

    def __iter__(self) -> Iterator[Task]:
        return (entry[-1] for entry in self._entries.values())

    def add(self, task: Task) -> None:
        if id(task) not in self._entries:
            job = job_of(task)
            entry = self._entries[id(task)] = [task.priority or (0,), next(self._serials), job, task]
            heapq.heappush(heap := self._heaps.setdefault(job, []), entry)
            self.counts[job] = self.counts.get(job, 0) + 1
            if heap[0] is entry:
                self._on_new_first()

    def discard(self, task: Task) -> None:
        if (entry := self._entries.pop(id(task), None)) is None:
            return
        entry[-1], job = None, entry[-2]
        heap = self._heaps.pop(job)
        self.counts[job] -= 1
        if not self.counts[job]:
            del self.counts[job]
            return
        while heap[0][-1] is None:
            heapq.heappop(heap)
        self._heaps[job] = heap  # at the back of the line

    def peek(self) -> Task:
        if not self._heaps:
            raise KeyError("peek into an empty set")
        return min(self._heaps.values(), key=_first_rank)[0][-1]

    def pop(self) -> Task:
        self.discard(task := self.peek())
        return task

    def first_of(self, job: int) -> Task | None:
        return self._heaps[job][0][-1] if job in self._heaps else None

    def firsts(self) -> list[Task]:
        """Each job's next task."""
        return [heap[0][-1] for heap in self._heaps.values()]

    def sorted(self) -> Iterator[Task]:
        return (entry[-1] for entry in sorted(self._entries.values()))


def _first_rank(heap: list[list[Any]]) -> Any:
    return heap[0][0][0]
