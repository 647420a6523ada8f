"""How a Dask worker runs its tasks: watching that, interrupting it, and giving tasks back."""

import ctypes
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterable, Mapping
from typing import Any, NamedTuple

from distributed import Worker
from distributed.worker_state_machine import ExecuteFailureEvent, FreeKeysEvent, RescheduleEvent

from daskstack.agent.dask_internals.scheduler_ops import stimulus

Key = Any
# What Dask's state machine is told when a task has ended.
Outcome = Any
Execute = Callable[[], Awaitable[Outcome]]

_NOT_STARTED = ("waiting", "ready", "constrained")


class Running(NamedTuple):
    key: Key
    is_wanted: bool
    has_seceded: bool
    resources: dict[str, float]


def around_tasks(worker: Worker, surround: Callable[[Key, Execute], Awaitable[Outcome]]) -> None:
    execute = worker.execute

    async def surrounded(key: Key, *, stimulus_id: str) -> Outcome:
        return await surround(key, lambda: execute(key, stimulus_id=stimulus_id))

    worker.execute = surrounded  # type: ignore[method-assign]


def running(worker: Worker) -> list[Running]:
    state = worker.state
    return [
        Running(task.key, task.state != "cancelled", task in state.long_running, task.resource_restrictions)
        for task in (*state.executing, *state.long_running)
    ]


def task(worker: Worker, key: Key) -> Any:
    """None if it was released before it could start."""
    return worker.state.tasks.get(key)


def part(worker: Worker, resources: Mapping[str, float]) -> float:
    """How much of the worker a task takes."""
    totals = worker.state.total_resources
    parts = (amount / totals[name] for name, amount in resources.items() if totals.get(name))
    return max((1 / worker.state.nthreads, *parts))


def annotation(worker: Worker, key: Key, name: str) -> Any:
    return (worker.state.tasks[key].annotations or {}).get(name)


def threads(worker: Worker) -> int:
    return worker.state.nthreads


def set_threads(worker: Worker, count: int) -> None:
    """How many tasks may run at once from now on. Those that run already go on."""
    worker.state.nthreads = count


def interrupt(worker: Worker, key: Key, error: type[BaseException]) -> bool:
    """Raise `error` in the task's thread, when that next runs Python. False if that is not safe now."""
    # A thread leaves this table under the lock, so the error cannot reach its next task.
    with worker.active_threads_lock:
        thread = next((one for one, running_key in worker.active_threads.items() if running_key == key), None)
        if thread is None or _is_importing(thread):
            return False
        ctypes.pythonapi.PyThreadState_SetAsyncExc(ctypes.c_ulong(thread), ctypes.py_object(error))
    return True


def _is_importing(thread: int) -> bool:
    """A library that is half imported may never import again in this process."""
    frame = sys._current_frames().get(thread)
    stack = traceback.walk_stack(frame) if frame else ()
    return any(one.f_code.co_filename == "<frozen importlib._bootstrap>" for one, _ in stack)


def forget_thread(worker: Worker, key: Key) -> None:
    """Dask skips this when an error passes through it."""
    with worker.active_threads_lock:
        for thread in [one for one, running_key in worker.active_threads.items() if running_key == key]:
            del worker.active_threads[thread]


def rescheduled(key: Key) -> Outcome:
    return RescheduleEvent(key=key, stimulus_id=stimulus())


def failed(worker: Worker, key: Key, error: Exception) -> Outcome:
    run_id = worker.state.tasks[key].run_id
    return ExecuteFailureEvent.from_exception(error, key=key, run_id=run_id, stimulus_id=stimulus())


def give_back(worker: Worker, keys: Iterable[Key]) -> None:
    tasks = worker.state.tasks
    waiting = [key for key in keys if key in tasks and tasks[key].state in _NOT_STARTED]
    worker.handle_stimulus(FreeKeysEvent(keys=waiting, stimulus_id=stimulus()))
    for key in waiting:
        worker.batched_send({"op": "reschedule", "key": key, "stimulus_id": stimulus()})
