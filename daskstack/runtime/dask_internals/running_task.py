"""The task that this thread is running."""

from collections.abc import Mapping
from typing import Any, NamedTuple


class RunningTask(NamedTuple):
    annotations: Mapping[str, Any]
    worker_resources: Mapping[str, float]


def running_task() -> RunningTask | None:
    # Imported here, so that `@on(...)` can decorate a function without loading distributed.
    from distributed.worker import get_worker, thread_state

    if not hasattr(thread_state, "key"):
        return None
    state = get_worker().state
    task = state.tasks.get(thread_state.key)
    return RunningTask(task.annotations or {}, state.total_resources) if task else None
