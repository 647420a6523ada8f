"""One waking of a model: a real scheduler with the real agent, and its fake workers and clients."""

import asyncio
import pickle
import time
from collections.abc import Callable
from typing import Any, NamedTuple

from dask._expr import LLGExpr
from dask._task_spec import Task, TaskRef
from distributed import Scheduler
from distributed.comm.core import CommClosedError
from distributed.protocol.serialize import Serialized, serialize, to_serialize

import daskstack
from benchmarks.cold.virtual_time import elapsed
from benchmarks.cold.workloads import DEFAULT_GROUP, Job
from benchmarks.scale.fakes import Cost, FakeRpc, FakeWorker
from daskstack.agent.controller_link import Link
from daskstack.agent.plugin import Agent
from daskstack.agent.task_guard import INTERRUPT_SECONDS
from daskstack.protocol.units import Shape

# Of Dask's periodic callbacks, those that move tasks or results. The others would take most of a run.
_KEPT_CALLBACKS = ("stealing", "amm")


class Run(NamedTuple):
    """One execution of a task."""

    key: Any
    began: float
    seconds: float


class Session:
    def __init__(self, runs: list[Run]) -> None:
        self._runs = runs
        self._scheduler: Any = Scheduler(
            host="127.0.0.1", port=0, dashboard=False, dashboard_address="127.0.0.1:0"
        )
        self._workers: dict[str, FakeWorker] = {}
        self._costs: dict[Any, Cost] = {}
        self._on_task: Callable[[Any], None] = lambda key: None

    async def start(self, link: Link) -> None:
        scheduler = await self._scheduler
        for name, callback in scheduler.periodic_callbacks.items():
            if not name.startswith(_KEPT_CALLBACKS):
                callback.stop()
        scheduler.rpc = FakeRpc(scheduler.rpc, self._workers)
        self._agent = Agent(scheduler, link, time.time, "scheduler")
        await self._agent.begin("tcp://127.0.0.1")

    async def close(self) -> None:
        for worker in self._workers.values():
            worker.abort()
        await self._scheduler.close()
        # `asyncio.wait_for` can swallow a cancellation, and here no exit of the process ends the agent.
        await self._agent.before_close()

    def new_worker(self, number: int, shape: Shape) -> FakeWorker:
        worker = _Worker(self._scheduler, number, shape, self._costs)
        worker.on_task = lambda key: self._on_task(key)
        worker.runs = self._runs
        self._workers[worker.address] = worker
        return worker

    async def play(self, job: Job, number: int) -> None:
        """As a script does: connect, compute, and leave with the results or at Ctrl-C."""
        graph, costs, outputs = _graph(job, number)
        client, name = _Client(outputs), f"Client-{number}"
        self._costs.update(costs)

        def await_interrupt(key: Any) -> None:
            if key in costs and job.interrupted_after is not None:
                asyncio.get_running_loop().call_later(job.interrupted_after, client.abort)

        self._on_task = await_interrupt
        client.outbox.append(
            {
                "op": "update-graph",
                "expr_ser": Serialized(*serialize(to_serialize(LLGExpr(graph)))),
                "keys": set(outputs),
                "span_metadata": {"collections": []},
                "internal_priority": None,
                "submitting_task": None,
            }
        )
        await self._scheduler.add_client(client, name, {"packages": {}})
        if client.failure:
            raise RuntimeError(f"Job {number} of {job.model} failed: {pickle.loads(client.failure)}")


class _Worker(FakeWorker):
    """Its cancelled tasks are interrupted, as the agent in a worker does."""

    on_task: Callable[[Any], None]
    runs: list[Run]

    def _take(self, message: dict[str, Any]) -> None:
        super()._take(message)
        if message["op"] == "compute-task":
            self.on_task(message["key"])
        elif message["op"] == "free-keys":
            for key in self._executing.keys() & message["keys"]:
                self._loop.call_later(INTERRUPT_SECONDS, self._interrupt, key)

    def _start_next(self) -> None:
        was_busy = bool(self._executing)
        super()._start_next()
        if not was_busy:
            self.runs += [Run(key, elapsed(), self._cost(key).seconds) for key in self._executing]

    def _interrupt(self, key: Any) -> None:
        self._executing.pop(key, None)
        self._start_next()

    def _finish(self, key: Any, run_id: int) -> None:
        if key in self._executing:
            super()._finish(key, run_id)

    def _cost(self, key: Any) -> Cost:
        return self._costs[key]


class _Client:
    """To the scheduler it is the comm of a client, which closes when its results are there."""

    local_address = peer_address = "fake"

    def __init__(self, keys: list[Any]) -> None:
        self.outbox: list[dict[str, Any]] = []
        self.failure = b""
        self._missing, self._has_left = set(keys), asyncio.Event()

    async def read(self) -> dict[str, Any]:
        if self.outbox:
            return self.outbox.pop()
        await self._has_left.wait()
        raise CommClosedError

    async def write(self, messages: list[dict[str, Any]], **options: Any) -> int:
        for message in messages:
            if message["op"] == "key-in-memory":
                self._missing.discard(message["key"])
            elif message["op"] == "task-erred":
                self.failure = message["exception"]
        if self.failure or not self._missing:
            self.abort()
        return 0

    def closed(self) -> bool:
        return self._has_left.is_set()

    def abort(self) -> None:
        self._has_left.set()

    async def close(self) -> None:
        self.abort()


def _graph(job: Job, number: int) -> tuple[dict[Any, Task], dict[Any, Cost], list[Any]]:
    graph, costs = {}, {}
    keys: list[Any] = []
    for stage, before in job.with_inputs():
        function = print if stage.group == DEFAULT_GROUP else daskstack.on(stage.group)(print)
        inputs, keys = keys, [(f"{stage.kind}-{number}", task) for task in range(len(stage.seconds))]
        for task, key in enumerate(keys):
            graph[key] = Task(key, function, *(TaskRef(inputs[one]) for one in stage.inputs(task, before)))
            costs[key] = Cost(stage.seconds[task])
    return graph, costs, keys
