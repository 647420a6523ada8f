"""Reads a group's instances and tasks into its `Wait`."""

import math
from collections.abc import Sequence
from dataclasses import replace

from distributed import Scheduler

from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.instances.record import IMPAIRED, InstanceRecord, State
from daskstack.agent.instances.registry import Registry
from daskstack.agent.instances.scale_down import cheaper_group_for_results
from daskstack.agent.scaling.group_state import GroupState
from daskstack.agent.scaling.pool_queue import Queue
from daskstack.agent.scaling.task_load import ReadyWork
from daskstack.agent.scaling.wait_reasons import Impaired, Wait
from daskstack.protocol.units import Shape


class WaitReader:
    def __init__(self, scheduler: Scheduler, registry: Registry) -> None:
        self._scheduler, self._registry = scheduler, registry

    def read(
        self,
        shape: Shape,
        state: GroupState,
        work: ReadyWork,
        now: float,
        *,
        has_progressed: bool,
        controller_is_away: bool,
    ) -> Wait:
        """Also advances the group's timers. `has_progressed` is whether a task has ended since last time."""
        registry, ready, unplaced = self._registry, work.loads[shape.name], work.unplaced[shape.name]
        serving, impaired = len(registry.serving(shape.name)), registry.records(shape.name, *IMPAIRED)
        asked = self._size(shape, state, serving, len(impaired))
        allowance = registry.allowances.get(shape.name)
        size = min(asked, allowance.ceiling) if allowance else asked
        queue = self._queue(shape, state, (asked if asked > state.wanted else state.claimed) - size, now)
        waited = state.shortage.update(size, serving + len(impaired), now)

        workers = registry.workers[shape.name]
        tasks = max(ready.tasks - sum(len(worker.executing) for worker in workers), unplaced)
        has_unstarted = any(len(worker.processing) > len(worker.executing) for worker in workers)
        state.progressed_at = min(state.progressed_at, now) if has_unstarted and not has_progressed else now

        is_working = any(record.is_running_tasks for record in impaired)
        # A restart does not reset this, or a worker that pauses as soon as it starts would be tried for ever.
        if not tasks or is_working or has_progressed or queue.is_behind_others:
            state.stuck_since = None
        elif state.stuck_since is None and (impaired or not state.bounds.ceiling):
            state.stuck_since = now
        return Wait(
            shape=shape,
            serving=serving,
            target=max(size - len(impaired), 0),
            ceiling=state.bounds.ceiling,
            is_capped=state.bounds.is_capped,
            tasks=tasks,
            seconds=waited,
            queue=queue,
            needs_successor=asked > state.wanted,
            usual_seconds=state.outlook.usual_seconds,
            trouble=registry.trouble(shape.name),
            controller_is_away=controller_is_away,
            impaired=Impaired(len(impaired), _describe(impaired), is_working),
            stuck_seconds=0 if state.stuck_since is None else now - state.stuck_since,
            is_full=ready.shares > serving + 1e-6 or bool(unplaced),
            # Workers say what they run only with their heartbeats.
            is_held_up=now - state.progressed_at >= 2 * scheduler_ops.heartbeat_seconds(self._scheduler),
        )

    def _queue(self, shape: Shape, state: GroupState, lacking: int, now: float) -> Queue:
        registry, kept = self._registry, state.scale_down
        state.queued_since = min(state.queued_since, now) if lacking > 0 else math.inf
        allowance = registry.allowances.get(shape.name)
        is_deadlocked = allowance and allowance.is_deadlocked
        state.deadlocked_since = min(state.deadlocked_since, now) if is_deadlocked else math.inf
        if allowance is None:
            return Queue()
        queued, deadlocked = max(now - state.queued_since, 0), max(now - state.deadlocked_since, 0)
        queue = Queue(shape.pool, allowance, max(lacking, 0), queued, deadlocked)
        if len(registry.joined(shape.name)) <= allowance.ceiling:
            return queue
        if kept.unmovable_bytes:
            heir = cheaper_group_for_results(shape, kept.unmovable_bytes, registry.shapes)
            return replace(queue, delay="results", kept="" if heir else kept.reason or "")
        if kept.reason or registry.records(shape.name, *IMPAIRED):
            return replace(queue, delay="pinned", kept=kept.reason or "")
        is_working = any(record.is_running_tasks for record in registry.records(shape.name, State.DRAINING))
        return replace(queue, delay="task" if is_working else None)

    def _size(self, shape: Shape, state: GroupState, serving: int, impaired: int) -> int:
        """The instances wanted, with one more for results that have nowhere else to go."""
        leaving = self._registry.records(shape.name, State.REPLACING, State.TERMINATING)
        if not any(record.needs_successor and record.homeless_bytes for record in leaving):
            return state.wanted
        return max(state.wanted, min(serving + impaired, max(state.bounds.ceiling, impaired)) + 1)


def _describe(impaired: Sequence[InstanceRecord]) -> str:
    if not impaired or (first := impaired[0]).fault is None:
        return ""
    if first.state is State.BLOCKED:
        return f"{first.name} {first.fault.text}"
    awaited = "its other tasks have ended" if first.is_running_tasks else "its results have moved"
    return f"{first.name} {first.fault.text}. It restarts when {awaited}"
