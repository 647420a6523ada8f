"""Closes the ways to a reserved worker that pass the router by, and follows tasks that submit tasks."""

from collections.abc import Callable
from typing import Any

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from daskstack.agent.dask_internals.scheduler_ops import stimulus


def restrict_pinned_tasks(scheduler: Scheduler, may_run: Callable[[TaskState, WorkerState], bool]) -> None:
    """Dask sends a pinned task to the workers that it names, and a loosely pinned one to any."""
    patched: Any = scheduler
    valid_workers, decide_worker = scheduler.valid_workers, scheduler.decide_worker_non_rootish

    def valid_and_allowed(task: TaskState) -> set[WorkerState] | None:
        valid = valid_workers(task)
        if valid and (task.worker_restrictions or task.host_restrictions):
            return {worker for worker in valid if may_run(task, worker)}
        return valid

    def decide_allowed_worker(task: TaskState) -> WorkerState | None:
        worker = decide_worker(task)
        return None if worker and task.loose_restrictions and not may_run(task, worker) else worker

    patched.valid_workers, patched.decide_worker_non_rootish = valid_and_allowed, decide_allowed_worker
    stealing: Any = scheduler.extensions.get("stealing")
    if stealing is None:
        return
    move = stealing.move_task_request

    def move_if_allowed(task: TaskState, victim: WorkerState, thief: WorkerState) -> Any:
        return move(task, victim, thief) if may_run(task, thief) else "reserved"

    stealing.move_task_request = move_if_allowed


def pass_on_annotations(scheduler: Scheduler, bequest: Callable[[TaskState], dict[str, str]]) -> None:
    """`bequest` gets each task that submits a graph, and returns the annotations for that graph's tasks."""
    patched: Any = scheduler
    create = patched._create_taskstate_from_graph

    def create_annotated(**graph: Any) -> Any:
        if parent := scheduler.tasks.get(graph["submitting_task"]):
            for name, value in bequest(parent).items():
                graph["annotations_by_type"].setdefault(name, dict.fromkeys(graph["dsk"], value))
        return create(**graph)

    patched._create_taskstate_from_graph = create_annotated


def leave_queue(scheduler: Scheduler, task: TaskState) -> None:
    """Have a queued task placed afresh. Dask's queue feeds only the default group's common workers."""
    if task.state == "queued":
        scheduler.transitions({task.key: "released"}, stimulus())
