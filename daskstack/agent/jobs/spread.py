"""Moves a job's waiting tasks to workers that have only other jobs'.

Dask steals only for idle workers. Beside another job's backlog none is, so a job would have its turns on
just the workers that its tasks first went to.
"""

import itertools
import math
from collections import Counter, defaultdict
from collections.abc import Collection

from distributed import Scheduler
from distributed.scheduler import TaskState, WorkerState

from daskstack.agent.dask_internals import job_queues, scheduler_ops
from daskstack.agent.dask_internals.by_job import job_of
from daskstack.agent.dask_internals.job_queues import JobQueues
from daskstack.agent.instances.registry import Registry
from daskstack.agent.reservations.members import reservation_of
from daskstack.agent.routing.slices import Work

# Dask's own guess for a task that was never timed.
_UNTIMED_SECONDS = 0.5
# One pass weighs this many of a job's tasks in each group. The next passes take the rest.
_MOST_WEIGHED = 1000

Loads = dict[WorkerState, int]


def spread(scheduler: Scheduler, registry: Registry, queues: JobQueues) -> Work:
    # A job's tasks are counted once they have arrived.
    moving = set(map(job_of, scheduler_ops.moves_under_way(scheduler)))
    for group, members in list(registry.workers.items()):
        workers = [one for one in members if one in scheduler.running and not reservation_of(one)]
        # While a job has tasks in Dask's queue, that has more for every worker of the default group.
        skipped = moving.union(queues.queued.counts) if group == registry.default else moving
        loads: dict[int, Loads] = defaultdict(Counter)
        for worker in workers if len(workers) > 1 else ():
            for job in queues.tasks_on(worker).keys() - skipped:
                loads[job][worker] = queues.load(worker, job)
            yield
        for job, load in loads.items():
            if max(load.values()) > 1:
                yield from _even_out(scheduler, queues, job, workers, load)


def _even_out(
    scheduler: Scheduler, queues: JobQueues, job: int, workers: Collection[WorkerState], load: Loads
) -> Work:
    even = math.ceil(sum(load.values()) / len(workers))
    thieves = [worker for worker in workers if load[worker] < min(even, worker.nthreads)]
    thieves.sort(key=_free_in, reverse=True)
    to_weigh = _MOST_WEIGHED
    for victim in sorted(load, key=load.__getitem__, reverse=True):
        if not thieves or not to_weigh or load[victim] <= even:
            return
        latest_first = reversed(queues.tasks_on(victim).get(job, {}).values())
        for task in list(itertools.islice(latest_first, to_weigh)):
            if not thieves or load[victim] <= even:
                break
            to_weigh -= 1
            thief = thieves[-1]
            if _gains(scheduler, task, victim, load[victim], thief) and scheduler_ops.offer(
                scheduler, task, thief
            ):
                load[victim] -= 1
                load[thief] += 1
                if load[thief] >= even:
                    thieves.pop()
            yield


def _gains(
    scheduler: Scheduler, task: TaskState, victim: WorkerState, ahead: int, thief: WorkerState
) -> bool:
    """Whether a task that is the last of its job's `ahead` on the victim may move, and would start sooner."""
    if (
        task.processing_on is not victim
        or task.actor
        or task in victim.executing
        or task in victim.long_running
    ):
        return False
    valid, seconds = scheduler.valid_workers(task), _seconds(task)
    if thief not in (scheduler.running if valid is None else valid):
        return False
    transfer = job_queues.transfer_seconds(scheduler, task, thief)
    # The job has half of the victim's time at most, if another has tasks there.
    return transfer < seconds and _free_in(thief) < 2 * ahead * seconds / max(len(victim.executing), 1)


def _free_in(worker: WorkerState) -> float:
    """A guess at the seconds until one of a worker's tasks ends."""
    return min((max(_seconds(task), so_far) for task, so_far in worker.executing.items()), default=0)


def _seconds(task: TaskState) -> float:
    average = task.prefix.duration_average
    return average if average >= 0 else max(task.prefix.max_exec_time, _UNTIMED_SECONDS)
