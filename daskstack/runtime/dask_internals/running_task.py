"""The task that this thread is running."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from distributed import get_worker, worker


class RunningTask(NamedTuple):
    annotations: Mapping[str, Any]
    worker_resources: Mapping[str, float]


def running_task() -> RunningTask | None:
    if not hasattr(worker.thread_state, "key"):
        return None
    state = get_worker().state
    task = state.tasks.get(worker.thread_state.key)
    return RunningTask(task.annotations or {}, state.total_resources) if task else None
