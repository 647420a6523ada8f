"""One model in this process, driven from the test's thread."""

import asyncio
import contextlib
import inspect
import socket
import threading
import time
import uuid
import weakref

from distributed import Scheduler, Security
from distributed.core import Status

import daskstack
from daskstack.agent.plugin import Agent
from daskstack.components import pki
from daskstack.plan import StackPlan
from daskstack.spec import StackSpec
from tests.inprocess.controller import FakeController
from tests.support.waiting import until

CPU = {"memory": "2Gi", "max": 4}
HIGHMEM = {"cpu": 4, "memory": "100Gi", "max": 2}
GPU = {"memory": "128Gi", "gpus": 1, "max": 2}

CREDENTIALS = pki.issue("seed", "model", "model", time.time(), 86400)
_PEMS = {
    f"tls_{role}_{part}": getattr(CREDENTIALS, part)
    for role in ("scheduler", "worker", "client")
    for part in ("cert", "key")
}
_gates = weakref.WeakValueDictionary()


class Gate:
    """An event that tasks can be given. Dask's own would make each worker a client in this process."""

    def __init__(self):
        self._name, self._event = uuid.uuid4().hex, threading.Event()
        _gates[self._name] = self
        self.wait, self.set = self._event.wait, self._event.set

    def __reduce__(self):
        return _gate_named, (self._name,)


def _gate_named(name):
    return _gates[name]


class Model:
    """Its clock stands still until `advance` moves it, so no timeout passes unless the test says so."""

    def __init__(self, groups, scale_requests=()):
        spec = StackSpec.model_validate({"groups": groups, "models": {"model": {}}})
        plans = StackPlan("dev", "dev", spec).groups("model", spec.models["model"])
        self._shapes = {plan.shape.name: plan.shape for plan in plans}
        self._scale_requests, self._gates = list(scale_requests), []
        self.now = 1_000_000.0

    def __enter__(self):
        self._closing, self._loop = contextlib.ExitStack(), asyncio.new_event_loop()
        thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        thread.start()
        self._closing.callback(self._loop.close)
        self._closing.callback(thread.join)
        self._closing.callback(self._loop.call_soon_threadsafe, self._loop.stop)
        # Nothing listens here. A client that finds no controller goes straight to a scheduler that answers.
        self._no_controller = self._closing.enter_context(socket.socket())
        self._no_controller.bind(("127.0.0.1", 0))
        self.do(self._start)
        self._closing.callback(self.do, self._stop)
        return self

    def __exit__(self, *exception):
        for gate in self._gates:
            gate.set()
        self._closing.close()
        assert self.controller.deleted_blindly == []

    @property
    def outputs(self):
        return {
            "version": 1,
            "env": "dev",
            "name": "dev",
            "target": "local",
            "controller": f"tls://127.0.0.1:{self._no_controller.getsockname()[1]}",
            "models": {"model": {"address": self.scheduler.address}},
            "tls": vars(CREDENTIALS),
        }

    def connect(self, **options):
        """A client, which is closed with the model if not before."""
        client = daskstack.connect("dev", "model", outputs=self.outputs, code=False, **options)
        if not client.asynchronous:
            self._closing.callback(client.close)
        return client

    def gate(self):
        self._gates.append(Gate())
        return self._gates[-1]

    def do(self, function, *arguments):
        """Call a function, or a coroutine function, on the scheduler's loop."""

        async def call():
            result = function(*arguments)
            return await result if inspect.isawaitable(result) else result

        return asyncio.run_coroutine_threadsafe(call(), self._loop).result(90)

    def advance(self, seconds=0):
        """Move the clock, and let the agent take a whole step at the new time."""
        self.do(self.agent.steps.take)
        self.now += seconds
        self.do(self.agent.steps.take)

    def advance_until(self, condition, what, step=10):
        return until(lambda: self.advance(step) or condition(), what)

    def pods(self, group):
        return self.do(lambda: {name for name, pod in self.controller.pods.items() if pod.group == group})

    def worker(self, pod):
        return self.controller.pods[pod].worker

    def pause(self, pod, tell_scheduler=True):
        """As Dask's memory monitor does."""
        worker = self.worker(pod)
        if not tell_scheduler:
            worker._status, worker.state.running = Status.paused, False
            return
        self.do(setattr, worker, "status", Status.paused)
        until(lambda: self.scheduler.workers[worker.address].status == Status.paused, "the pause")

    def states(self, group):
        return self.do(lambda: sorted(record.state.name for record in self.agent.registry.records(group)))

    def executing(self):
        """The number of running tasks on each pod that has any."""

        def count():
            workers = {name: pod.worker for name, pod in self.controller.pods.items() if pod.worker}
            return {name: len(one.active_keys) for name, one in workers.items() if one.active_keys}

        return self.do(count)

    async def _start(self):
        self.scheduler = await Scheduler(
            protocol="tls",
            host="127.0.0.1",
            port=0,
            dashboard=False,
            dashboard_address="127.0.0.1:0",
            security=Security(require_encryption=True, tls_ca_file=CREDENTIALS.ca, **_PEMS),
        )
        self.controller = FakeController(self.scheduler, self._shapes, lambda: self.now)
        self.controller.scale_requests = self._scale_requests
        self.agent = Agent(self.scheduler, self.controller, lambda: self.now, "scheduler-0")
        await self.agent.begin(dashboard_host="tls://127.0.0.1")

    async def _stop(self):
        await self.controller.close()
        await self.scheduler.close()
        leftovers = asyncio.all_tasks() - {asyncio.current_task()}
        for task in leftovers:
            task.cancel()
        await asyncio.gather(*leftovers, return_exceptions=True)
