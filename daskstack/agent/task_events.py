"""Passes Dask's events about tasks to the agent's parts. This runs for every task, so it does little."""

from collections.abc import Callable
from typing import Any

from distributed import Scheduler, SchedulerPlugin

from daskstack.agent.instances.registry import group_of
from daskstack.agent.routing.router import Router
from daskstack.agent.scaling.task_load import LoadReader
from daskstack.agent.steps import Steps
from daskstack.agent.task_usage import TaskCounters


class TaskEvents(SchedulerPlugin):
    name = "daskstack-tasks"

    def __init__(
        self,
        scheduler: Scheduler,
        router: Router,
        load: LoadReader,
        counters: TaskCounters,
        steps: Steps,
        note_busy: Callable[[str | None], None],
        on_ended: Callable[[Any], None],
        on_forgotten: Callable[[Any], None],
    ) -> None:
        self._scheduler, self._router, self._backpressure = scheduler, router, router.backpressure
        self._load, self._counters, self._steps = load, counters, steps
        self._note_busy, self._on_ended, self._on_forgotten = note_busy, on_ended, on_forgotten

    def update_graph(self, scheduler: Scheduler, *, client: str, tasks: list[Any], **kwargs: Any) -> None:
        submitted = list(map(scheduler.tasks.__getitem__, tasks))
        self._router.admit(submitted)
        self._counters.submitted(client, submitted)
        self._steps.request()

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        # Dask calls this five times for every task, so any work here slows every graph.
        task = self._scheduler.tasks[key]
        if start == "waiting" and finish == "no-worker":
            self._steps.request()
        elif start == "processing" and (worker := self._scheduler.workers.get(kwargs.get("worker", ""))):
            group, spans = group_of(worker), kwargs.get("startstops") or ()
            seconds = sum(span["stop"] - span["start"] for span in spans if span["action"] == "compute")
            self._note_busy(group)
            self._on_ended(key)
            self._counters.finished(task, group, seconds)
            if finish == "memory":
                self._load.task_finished(task, seconds)
        if self._backpressure.is_active:
            self._backpressure.transition(task, finish)
        self._load.tasks.update(task, finish)
        if finish == "processing":
            self._counters.assigned(task)
        elif finish == "forgotten":
            self._router.forget(task)
            self._counters.forget(task)
            self._on_forgotten(key)
