"""Makes a worker keep its waiting tasks by job, and lets another choose which of them starts."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any, Protocol

from distributed import Worker
from distributed.worker_state_machine import UnpauseEvent

from daskstack.agent.dask_internals import execution
from daskstack.agent.dask_internals.by_job import ByJob, Task
from daskstack.agent.dask_internals.scheduler_ops import stimulus


class Chooser(Protocol):
    def takes_charge(self) -> bool:
        """Asked when a task has come or ended. If not, Dask chooses by itself."""

    def choose(self) -> Task | None:
        """Asked while a thread is free."""

    def has_chosen(self) -> None: ...


class WorkerQueues:
    def __init__(self, worker: Worker, chooser: Chooser) -> None:
        self._worker = worker
        self._state = state = worker.state
        # Tasks that need no resources, and those that do.
        self.plain, self.needy = plain, constrained = ByJob(), ByJob()
        is_in_charge = False

        class State(type(state)):  # type: ignore[misc]
            __slots__ = ()

            def _ensure_computing(self) -> Any:
                nonlocal is_in_charge
                is_in_charge = chooser.takes_charge()
                result = super()._ensure_computing()
                if is_in_charge:
                    chooser.has_chosen()
                return result

            def _next_ready_task(self) -> Any:
                if not is_in_charge:
                    return super()._next_ready_task()
                if (task := chooser.choose()) is not None:
                    plain.discard(task)
                    constrained.discard(task)
                return task

        patched: Any = state
        # Its class has slots, so no method can be set on it.
        patched.__class__ = State
        patched.ready, patched.constrained = plain, constrained
        # So that one job's inputs are not fetched after all of another's.
        patched.data_needed = defaultdict(ByJob)

    def running(self) -> Collection[Task]:
        """The tasks that have a thread."""
        return self._state.executing

    def free(self) -> tuple[int, Mapping[str, float]]:
        """Threads and resources."""
        return self._state.nthreads - len(self._state.executing), self._state.available_resources

    def part(self, resources: Mapping[str, float]) -> float:
        return execution.part(self._worker, resources)

    def choose_again(self) -> None:
        if self._state.running:
            self._worker.handle_stimulus(UnpauseEvent(stimulus_id=stimulus()))
