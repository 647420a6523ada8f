"""Moves waiting tasks to workers with room.

Dask's work stealing counts threads. To it, a worker with eight threads and four tasks that each need
all its memory is idle, and the workers started for those tasks would get none of them.
"""

from collections import defaultdict

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.instances.registry import Registry, group_of
from daskstack.agent.routing import routes
from daskstack.agent.routing.router import Router

_FULL = 1 + 1e-6


def rebalance(scheduler: Scheduler, registry: Registry, router: Router) -> None:
    if len(scheduler.workers) < 2 or not router.has_routed_tasks:
        return

    def share(task: TaskState, worker: WorkerState) -> float:
        shape = registry.shapes.get(group_of(worker) or "")
        return (
            routes.share(router.route(task).resources, shape) * shape.processes
            if shape
            else 1 / worker.nthreads
        )

    moving = scheduler_ops.moves_under_way(scheduler)
    used: dict[WorkerState, float] = defaultdict(float)
    for task, thief in moving.items():
        used[thief] += share(task, thief)
    stuck: list[TaskState] = []
    for worker in scheduler.workers.values():
        if len(worker.processing) > 2 * worker.nthreads + len(scheduler.workers):
            used[worker] = _FULL  # Dask's own stealing sees a backlog this long
            continue
        tasks = (task for task in worker.processing - worker.long_running if task not in moving)
        for task in sorted(
            tasks, key=lambda task: (task not in worker.executing, scheduler_ops.priority(task))
        ):
            used[worker] += share(task, worker)
            if used[worker] > _FULL and task not in worker.executing and router.is_routed(task):
                stuck.append(task)
    for task in sorted(stuck, key=scheduler_ops.priority):
        allowed = scheduler_ops.valid_workers(scheduler, task)
        free = [worker for worker in allowed if used[worker] + share(task, worker) <= _FULL]
        if (
            free
            and not task.actor
            and scheduler_ops.offer(scheduler, task, thief := min(free, key=used.__getitem__))
        ):
            used[thief] += share(task, thief)
