"""The agent in a scheduler: follows Dask's events, and steps the scaler."""

import asyncio
import contextlib
import logging
import math
import os
import time
from pathlib import Path
from typing import Any, NoReturn

from distributed import Scheduler, SchedulerPlugin
from tornado.web import RequestHandler

from daskstack.agent.controller_link import Link
from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.dask_internals.leak_cleanup import History
from daskstack.agent.handlers import Handlers
from daskstack.agent.instances.drain_manager import Departures
from daskstack.agent.instances.oom import Crashes
from daskstack.agent.instances.registry import Fleet, gpu_fault_of, group_of
from daskstack.agent.routing.rebalance import rebalance
from daskstack.agent.routing.router import Router
from daskstack.agent.scaling.autoscaler import Scaler
from daskstack.agent.task_usage import Usage
from daskstack.protocol import constants
from daskstack.protocol.channel import Credentials
from daskstack.protocol.tls import follow_certificate
from daskstack.protocol.units import Unit

logger = logging.getLogger("distributed.daskstack")

_BUSY_STEP_SECONDS = 0.25
_IDLE_STEP_SECONDS = 1
# A step that took t is followed by a rest of this many t, so a huge graph is not slowed by its survey.
_REST_FACTOR = 50
_LONGEST_REST_SECONDS = 5
# An `up` that renames a group removes the old one and adds the new one within this time.
_REDEPLOY_SECONDS = 10
# A scheduler that nobody has used since it started, as after a check, need not wait for its timeout.
_UNUSED_SECONDS = 15
_NOT_JOBS = ("fire-and-forget", "published-", "Client-worker-", "queue-", "variable-")


class Agent(SchedulerPlugin):
    name = "daskstack"

    def __init__(self, scheduler: Scheduler, model: str, controller: str, tls_folder: Path) -> None:
        self._scheduler = scheduler
        self._due, self._declared = asyncio.Event(), asyncio.Event()
        self._stepped = asyncio.Condition()
        self.fleet = Fleet()
        self.router = Router(scheduler, self.fleet, is_hooked=scheduler_ops.available())
        self.departures = Departures(scheduler, self.fleet, self._due.set)
        self.scaler = Scaler(scheduler, self.fleet, self.router, self.departures, self._tell_clients)
        self._crashes = Crashes(self.fleet, self._tell_clients)
        self._tls_folder, self._context = tls_folder, Credentials.read(tls_folder).context()
        self._link = Link(controller, self._context, model, self._take_units)
        self._waiting, self._timings = self.scaler.surveyor.waiting, self.scaler.surveyor.timings
        self._backpressure = self.router.backpressure
        self.usages: dict[str, Usage] = {}
        self._idle_timeout = math.inf
        self._started, self._last_used = time.monotonic(), -math.inf
        self._shapes_changed_at: float | None = None
        self._tasks: list[asyncio.Task[NoReturn]] = []

    async def begin(self) -> None:
        """Returns once the groups are known. Dask serves nobody until then, so no task goes unrouted."""
        if scheduler_ops.available():
            scheduler_ops.install(self._scheduler, self.router)
        scheduler_ops.explain_killed_tasks(self._scheduler, self._crashes.explain)
        self._scheduler.add_plugin(self)
        self._tasks.append(asyncio.create_task(self._link.run()))
        contexts = [self._context, *scheduler_ops.tls_contexts(self._scheduler)]
        self._tasks.append(asyncio.create_task(follow_certificate(self._tls_folder, contexts)))
        self._tasks.append(asyncio.create_task(History(self._scheduler).run()))
        await self._declared.wait()
        self._tasks.append(asyncio.create_task(self._run()))

    async def next_step(self) -> None:
        """Have what was just changed take effect, and wait for that."""
        self._due.set()
        await self.any_step()

    async def any_step(self) -> None:
        async with self._stepped:
            await self._stepped.wait()

    async def before_close(self) -> None:
        for task in self._tasks:
            task.cancel()

    def update_graph(self, scheduler: Scheduler, *, client: str, tasks: list[Any], **kwargs: Any) -> None:
        submitted = [scheduler.tasks[key] for key in tasks]
        self.router.admit(submitted)
        for usage in self.usages.values():
            if usage.client == client:
                usage.submitted(submitted)
        self._due.set()

    def transition(self, key: Any, start: str, finish: str, *args: Any, **kwargs: Any) -> None:
        # Called five times for every task, so it does next to nothing.
        task = self._scheduler.tasks[key]
        if finish == "waiting":
            self._waiting.add(task)
        elif start == "waiting":
            self._waiting.discard(task)
            if finish == "no-worker":
                self._due.set()
        elif start == "processing" and (worker := self._scheduler.workers.get(kwargs.get("worker", ""))):
            self.scaler.recently_busy.add(group_of(worker))
            spans = kwargs.get("startstops") or ()
            seconds = sum(span["stop"] - span["start"] for span in spans if span["action"] == "compute")
            if finish == "memory":
                self._timings.finished(task.prefix.name, seconds)
            for usage in self.usages.values():
                usage.finished(task, group_of(worker), seconds)
        if self.usages and finish == "processing":
            for usage in self.usages.values():
                usage.assigned(task)
        if self._backpressure.is_active:
            self._backpressure.transition(task, finish)
        if finish == "forgotten":
            self.router.forget(task)
            for usage in self.usages.values():
                usage.forget(task)

    def add_worker(self, scheduler: Scheduler, worker: str) -> None:
        state = scheduler.workers[worker]
        self.fleet.add(state)
        peers = self.fleet.workers[group_of(state)] - {state}
        if (fault := gpu_fault_of(state)) and not any(map(gpu_fault_of, peers)):
            self._tell_clients(f"{group_of(state)}: its workers cannot see their GPUs. {fault}")
        if self.fleet.learn_environment(state):
            scheduler.log_event(constants.ENVIRONMENT_TOPIC, {"groups": dict(self.fleet.environments)})
        self._due.set()

    def remove_worker(self, scheduler: Scheduler, worker: str, **kwargs: Any) -> None:
        if state := self.fleet.remove(worker):
            self.departures.worker_left(state)
        self._due.set()

    def add_client(self, scheduler: Scheduler, client: str) -> None:
        self._last_used = time.monotonic()
        self._due.set()

    def remove_client(self, scheduler: Scheduler, client: str) -> None:
        self.scaler.holds.release(client)
        self.usages = {name: usage for name, usage in self.usages.items() if usage.client != client}
        self.add_client(scheduler, client)

    def _take_units(self, units: list[Unit]) -> None:
        self._idle_timeout = min(unit.declaration.idle_timeout for unit in units)
        if self.fleet.declare(units):
            self.router.shapes_changed()
            self._shapes_changed_at = time.monotonic()
        self._crashes.follow_platform()
        self._declared.set()
        self._due.set()

    def _tell_clients(self, news: str) -> None:
        logger.info("%s", news)
        self._scheduler.log_event(constants.NEWS_TOPIC, news)

    async def _run(self) -> NoReturn:
        while True:
            self._due.clear()
            began = time.thread_time()
            try:
                await self._step(time.monotonic())
            except Exception:
                logger.exception("A scaling step failed; the next one starts afresh")
            async with self._stepped:
                self._stepped.notify_all()
            await asyncio.sleep(min(_REST_FACTOR * (time.thread_time() - began), _LONGEST_REST_SECONDS))
            is_busy = self._scheduler.tasks or self._scheduler.workers
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(
                    self._due.wait(), _BUSY_STEP_SECONDS if is_busy else _IDLE_STEP_SECONDS
                )

    async def _step(self, now: float) -> None:
        scheduler = self._scheduler
        if self._shapes_changed_at is not None and now - self._shapes_changed_at > _REDEPLOY_SECONDS:
            self._shapes_changed_at = None
            self.router.refuse_impossible()
        for worker in self.departures.lost_workers() if self._link.is_up else ():
            await scheduler.remove_worker(worker.address, stimulus_id=scheduler_ops.stimulus())
        jobs = {name: client for name, client in scheduler.clients.items() if not name.startswith(_NOT_JOBS)}
        at_work = [name for name, client in jobs.items() if client.wants_what]
        self.scaler.step(now, at_work, controller_is_away=not self._link.is_up)
        self._backpressure.release()
        rebalance(scheduler, self.fleet, self.router)
        # A published dataset is among the tasks.
        if is_used := bool(jobs or scheduler.tasks or self.scaler.holds):
            self._last_used = now
        report = {
            "instance": os.environ[constants.INSTANCE_VARIABLE],
            "clients": len(jobs),
            "groups": self.scaler.report(),
        }
        quiet = now - self._last_used >= self._idle_timeout
        is_idle = not is_used and quiet and now - self._started >= min(self._idle_timeout, _UNUSED_SECONDS)
        await self._link.tell(self.scaler.request() | {"idle": is_idle, "report": report})


class Ready(RequestHandler):
    def get(self) -> None:
        self.write("ready")


async def setup(scheduler: Scheduler) -> None:
    model, controller = os.environ[constants.MODEL_VARIABLE], os.environ[constants.CONTROLLER_VARIABLE]
    agent = Agent(scheduler, model, controller, Path(os.environ[constants.TLS_VARIABLE]))
    await agent.begin()
    Handlers(scheduler, agent).register()
    scheduler.http_application.add_handlers(".*", [(constants.READY_PATH, Ready)])
