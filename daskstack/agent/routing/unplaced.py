"""Finds workers for the tasks that have none, after a worker has come or the rules have changed."""

from collections.abc import Callable

from distributed import Scheduler
from distributed.scheduler import TaskState

from daskstack.agent.dask_internals import placement
from daskstack.agent.dask_internals.by_job import ByJob
from daskstack.agent.routing.slices import Slices, Work

# Gets a task, and a set in which it may note what it learns during one search.
HasWorker = Callable[[TaskState, set[object]], bool]


class Unplaced:
    """Searching and placing are separate work, so a new worker's search need not wait for a long backlog."""

    def __init__(self, scheduler: Scheduler, slices: Slices, has_worker: HasWorker) -> None:
        self._scheduler, self._slices, self._has_worker = scheduler, slices, has_worker
        self._found = ByJob()

    def retry(self) -> None:
        if self._scheduler.unrunnable:
            self._slices.start("search", self._search)

    def retry_queued(self) -> None:
        self._slices.start("queue", self._place_queued)

    def _search(self) -> Work:
        notes: set[object] = set()
        for task in list(self._scheduler.unrunnable):
            if task not in self._found and self._has_worker(task, notes):
                self._found.add(task)
            yield
        self._slices.start("place", self._place)

    def _place(self) -> Work:
        while self._found:
            placement.place(self._scheduler, self._found.pop())
            yield
        if self._scheduler.queued:
            self.retry_queued()

    def _place_queued(self) -> Work:
        while placement.place_first_queued(self._scheduler):
            yield
