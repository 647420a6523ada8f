"""Every use of Dask's private scheduler parts, so that a new release of Dask breaks one file."""

import pickle
import ssl
from collections.abc import Callable, Collection, Iterable
from typing import Any, Protocol

import dask.config
import distributed.scheduler
from distributed import Scheduler
from distributed.core import Status
from distributed.metrics import time
from distributed.scheduler import TaskState, WorkerState

from daskstack.agent.unfuse import unfuse
from daskstack.marks import Mark

_NEEDED = ("valid_workers", "is_rootish", "check_idle_saturated", "stimulus_queue_slots_maybe_opened")


class Placement(Protocol):
    def allowed_workers(
        self, task: TaskState, by_dask: set[WorkerState] | None
    ) -> set[WorkerState] | None: ...

    def is_routed(self, task: TaskState) -> bool: ...

    def serves_default(self, worker: WorkerState) -> bool: ...


def available() -> bool:
    """Whether this Dask has the parts that `install` changes, and the user has not turned that off."""
    has_parts = all(hasattr(Scheduler, name) for name in _NEEDED) and hasattr(TaskState, "_queueable")
    has_parts = has_parts and hasattr(distributed.scheduler, "_materialize_graph")
    return has_parts and bool(dask.config.get("daskstack.private-hooks", True))


def install(scheduler: Scheduler, placement: Placement) -> None:
    """Make each of Dask's ways to pick a worker respect groups."""
    patched: Any = scheduler
    valid_workers, is_rootish = scheduler.valid_workers, scheduler.is_rootish
    is_queuing = float("inf") > scheduler.WORKER_SATURATION

    class DefaultWorkers(set[WorkerState]):
        def add(self, worker: WorkerState) -> None:
            if worker not in self and placement.serves_default(worker):
                super().add(worker)

    # Ordinary tasks, and work stealing.
    patched.valid_workers = lambda task: placement.allowed_workers(task, valid_workers(task))
    # Root tasks never consult `valid_workers`. Those that queue go to a worker in this set;
    patched.idle_task_count = DefaultWorkers()
    # the others would go anywhere, so they count as ordinary.
    patched.is_rootish = lambda task: (
        is_queuing and task._queueable and not placement.is_routed(task) and is_rootish(task)
    )
    _keep_shuffles_on_their_group(scheduler)
    _unfuse_new_graphs()


def _keep_shuffles_on_their_group(scheduler: Scheduler) -> None:
    """A shuffle pins its outputs across all workers, unless its barrier names some."""
    plugin: Any = scheduler.plugins.get("shuffle")
    spread_outputs = getattr(plugin, "_calculate_worker_for", None)
    if spread_outputs is None:
        return

    def spread_within_group(spec: Any) -> Any:
        barrier = scheduler.tasks[f"shuffle-barrier-{spec.id}"]
        outputs_and_inputs = (
            next(iter(tasks), barrier) for tasks in (barrier.dependents, barrier.dependencies)
        )
        workers = next(filter(None, map(scheduler.valid_workers, outputs_and_inputs)), scheduler.running)
        named, barrier.worker_restrictions = barrier.worker_restrictions, {one.address for one in workers}
        try:
            return spread_outputs(spec)
        finally:
            barrier.worker_restrictions = named

    plugin._calculate_worker_for = spread_within_group


def _unfuse_new_graphs() -> None:
    materialize = distributed.scheduler._materialize_graph

    def materialize_unfused(*args: Any, **kwargs: Any) -> Any:
        result: Any = materialize(*args, **kwargs)
        # Older Dasks return each task's dependencies between these two.
        graph, *dependencies, annotations = result
        for key, task in list(graph.items()) if Mark.in_use else ():
            for new_key, piece in unfuse(key, task).items():
                graph[new_key] = piece
                for by_key in dependencies:
                    by_key[new_key] = set(piece.dependencies)
                for by_key in annotations.values():
                    if key in by_key:
                        by_key[new_key] = by_key[key]
        return result

    distributed.scheduler._materialize_graph = materialize_unfused


def tls_contexts(server: Any) -> list[ssl.SSLContext]:
    """Those with which a scheduler or a worker listens and connects."""
    listening = [listener.server_args.get("ssl_options") for listener in server.listeners]
    return [context for context in (*listening, server.connection_args.get("ssl_context")) if context]


def event_topics(scheduler: Scheduler) -> dict[str, Any]:
    return getattr(getattr(scheduler, "_broker", None), "_topics", {})


def stealing_records(scheduler: Scheduler, name: str) -> dict[Any, Any]:
    """Older Dasks keep some of these on the scheduler."""
    return getattr(scheduler.extensions.get("stealing"), name, getattr(scheduler, name, {}))


def stimulus() -> str:
    return f"daskstack-{time()}"


def reconsider(scheduler: Scheduler) -> None:
    """Look again at every task that lacks a worker, after the rules have changed."""
    scheduler.idle_task_count.clear()
    for worker in scheduler.workers.values():
        scheduler.check_idle_saturated(worker)
    place(scheduler, list(scheduler.unrunnable))
    scheduler.stimulus_queue_slots_maybe_opened(stimulus_id=stimulus())


def place(scheduler: Scheduler, tasks: Iterable[TaskState]) -> None:
    """Give each task that lacks a worker one, if it can have one now."""
    waiting = sorted((task for task in tasks if task.state == "no-worker"), key=priority, reverse=True)
    scheduler.transitions({task.key: "processing" for task in waiting}, stimulus())


def priority(task: TaskState) -> tuple[float, ...]:
    return task.priority or ()


def fail(scheduler: Scheduler, tasks: Iterable[TaskState], error: Exception) -> None:
    """Fail tasks that have not started, and all that depend on them."""
    exception: Any = pickle.dumps(error)
    for task in tasks:
        if scheduler.tasks.get(task.key) is not task or task.state not in ("waiting", "queued", "no-worker"):
            continue
        task.exception, task.exception_text, task.exception_blame = exception, repr(error), task
        details = {} if task.state == "waiting" else {"exception": exception, "cause": task.key}
        if details:
            details["exception_text"] = repr(error)
        scheduler.transitions(scheduler.transition(task.key, "erred", stimulus(), **details), stimulus())


def explain_killed_tasks(scheduler: Scheduler, explain: Callable[[Any], Exception]) -> None:
    """Let `explain` replace the error of a task that has killed too many workers."""
    transition = scheduler.transition

    def explained(key: Any, finish: Any, stimulus_id: str, **details: Any) -> Any:
        if finish == "erred" and details.get("worker") and isinstance(details.get("exception"), bytes):
            details["exception"] = pickle.dumps(explain(pickle.loads(details["exception"])))
        return transition(key, finish, stimulus_id, **details)

    scheduler.transition = explained  # type: ignore[method-assign]


def set_accepting_work(scheduler: Scheduler, worker: WorkerState, accepting: bool) -> None:
    status = Status.running if accepting else Status.closing_gracefully
    if scheduler.workers.get(worker.address) is worker:
        scheduler.handle_worker_status_change(status, worker, stimulus())


def take_back(scheduler: Scheduler, worker: WorkerState, tasks: Collection[TaskState]) -> None:
    """Reassign tasks that a worker is known not to have started. No task is blamed."""
    for task in sorted(tasks, key=priority):
        scheduler._reschedule(task.key, worker.address, stimulus_id=stimulus())


def offer(scheduler: Scheduler, task: TaskState, thief: WorkerState) -> bool:
    """Move a task to another worker, unless it has started by the time its worker is asked."""
    stealing = scheduler.extensions.get("stealing")
    if stealing is None or task.processing_on is None or task in stealing.in_flight:
        return False
    stealing.move_task_request(task, task.processing_on, thief)
    return True


def moves_under_way(scheduler: Scheduler) -> dict[TaskState, WorkerState]:
    stealing = scheduler.extensions.get("stealing")
    return {task: move["thief"] for task, move in stealing.in_flight.items()} if stealing else {}


def copy_results(scheduler: Scheduler, tasks: Iterable[TaskState], recipient: WorkerState) -> None:
    scheduler.request_acquire_replicas(
        recipient.address, [task.key for task in tasks], stimulus_id=stimulus()
    )


def shuffling_workers(scheduler: Scheduler) -> set[str]:
    """Workers that hold parts of a running shuffle, which would start over without them."""
    shuffles = getattr(scheduler.plugins.get("shuffle"), "active_shuffles", {}).values()
    return {
        address
        for shuffle in shuffles
        for address in (*shuffle.participating_workers, *shuffle.run_spec.worker_for.values())
    }
