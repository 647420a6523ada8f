"""Workers that only pretend to compute, and a controller for them. They open no socket."""

import asyncio
import heapq
import itertools
import time
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import replace
from typing import Any, NamedTuple, NoReturn

from distributed import Scheduler
from distributed.comm.core import CommClosedError
from distributed.scheduler import heartbeat_interval

from daskstack.protocol.messages import VERSION, decode, encode, fields_to_data, to_data
from daskstack.protocol.scheduler_controller import Demand, Supply
from daskstack.protocol.scheduler_worker import INTRODUCTION, DrainMe, Introduction, Pause, Resume, Stop
from daskstack.protocol.units import Declaration, Instance, Shape, Unit

_COPY_SECONDS = 0.2
_SUPPLY_SECONDS = 0.25
# Between two pods that get SIGTERM.
_DELETION_SECONDS = 0.005
_METRICS = {
    "bandwidth": {"total": 100e6, "workers": {}, "types": {}},
    "digests_total_since_heartbeat": {},
    "managed_bytes": 0,
    "memory": 0,
    "spilled_bytes": {"memory": 0, "disk": 0},
}


class Cost(NamedTuple):
    """Of the tasks with one name."""

    seconds: float = 0.01
    result_bytes: int = 8


class FakeWorker:
    """Has one thread. To the scheduler it is the comm of a worker that joins through `add_worker`."""

    local_address = peer_address = "fake"

    def __init__(self, scheduler: Scheduler, number: int, shape: Shape, costs: Mapping[Any, Cost]) -> None:
        self.shape, self.instance = shape, f"{shape.name}-{number}"
        # Nothing can listen on port 0.
        self.address = f"tcp://127.1.{number // 250}.{number % 250 + 1}:0"
        self._scheduler, self._costs, self._loop = scheduler, costs, asyncio.get_running_loop()
        self._outbox: list[dict[str, Any]] = []
        self._has_mail, self._has_joined = asyncio.Event(), asyncio.Event()
        self._order: list[tuple[Any, int, Any]] = []
        self._count = itertools.count()
        self._ready: dict[Any, dict[str, Any]] = {}
        self._executing: dict[Any, float] = {}
        self._finished: set[Any] = set()
        self._is_paused = self._is_closed = False
        self.leaving: asyncio.Task[None] | None = None

    async def join(self) -> None:
        introduction = Introduction(self.shape.name, self.instance, version=VERSION)
        comm: Any = self
        self._session = asyncio.create_task(
            self._scheduler.add_worker(
                comm,
                address=self.address,
                status="running",
                server_id=self.instance,
                nthreads=1,
                name=self.instance,
                resolve_address=False,
                now=time.time(),
                resources=dict(self.shape.resources),
                memory_limit=self.shape.memory,
                metrics=_METRICS,
                services={},
                local_directory="",
                versions={"packages": {}},
                nanny="",
                extra={INTRODUCTION: to_data(introduction)},
                stimulus_id="join",
            )
        )
        self._session.add_done_callback(lambda _: self._has_joined.set())
        await self._has_joined.wait()
        if self._session.done():
            self._session.result()
        self._heartbeat()

    async def read(self) -> list[dict[str, Any]]:
        await self._has_mail.wait()
        if self._is_closed:
            raise CommClosedError
        self._has_mail.clear()
        messages, self._outbox = self._outbox, []
        return messages

    async def write(self, messages: Any, **options: Any) -> int:
        if isinstance(messages, dict):
            self._has_joined.set()
            return 0
        for message in messages:
            self._take(message)
        self._start_next()
        return 0

    def closed(self) -> bool:
        return self._is_closed

    def abort(self) -> None:
        self._is_closed = True
        self._has_mail.set()

    async def close(self) -> None:
        self.abort()

    def terminate(self, delay: float = 0) -> None:
        """As on SIGTERM, the worker takes its leave, so that the agent sees no death."""

        async def leave() -> None:
            await asyncio.sleep(delay)
            request = DrainMe(self.address, self.shape.drain_timeout)
            await self._scheduler.handlers[DrainMe.OP](self, **fields_to_data(request))
            self.abort()

        self.leaving = self.leaving or asyncio.create_task(leave())

    def answer(self, op: str, fields: dict[str, Any]) -> object:
        """One of the agent's requests. Any other than these three is done at once."""
        if op == Pause.OP:
            self._is_paused = True
            return [key in self._executing or key in self._finished for key in fields["keys"]]
        if op == Resume.OP:
            self._is_paused = False
            self._start_next()
        elif op == Stop.OP:
            self.terminate()
        return None

    def _take(self, message: dict[str, Any]) -> None:
        match message["op"]:
            case "compute-task":
                self._ready[message["key"]] = message
                heapq.heappush(self._order, (message["priority"], next(self._count), message["key"]))
            case "steal-request":
                key = message["key"]
                state = "ready" if self._ready.pop(key, None) else "executing"
                self._send("steal-response", key=key, state=state, stimulus_id=message["stimulus_id"])
            case "free-keys":
                for key in message["keys"]:
                    self._ready.pop(key, None)
                    self._finished.discard(key)
            case "acquire-replicas":
                keys = list(message["who_has"])
                self._loop.call_later(_COPY_SECONDS, lambda: self._send("add-keys", keys=keys))
            case "close":
                self.abort()

    def _start_next(self) -> None:
        while self._order and not self._executing and not self._is_paused:
            if task := self._ready.pop(key := heapq.heappop(self._order)[-1], None):
                if fetched := [
                    name for name, holders in task["who_has"].items() if self.address not in holders
                ]:
                    self._send("add-keys", keys=fetched)
                self._executing[key] = time.time()
                self._loop.call_later(self._cost(key).seconds, self._finish, key, task["run_id"])

    def _finish(self, key: Any, run_id: int) -> None:
        began, cost = self._executing.pop(key), self._cost(key)
        self._finished.add(key)
        self._send(
            "task-finished",
            key=key,
            run_id=run_id,
            nbytes=cost.result_bytes,
            type=b"",
            typename="int",
            metadata={},
            thread=1,
            status="OK",
            startstops=[{"action": "compute", "start": began, "stop": began + cost.seconds}],
        )
        self._start_next()

    def _cost(self, key: Any) -> Cost:
        return self._costs.get(key[0]) or Cost()

    def _send(self, op: str, **fields: Any) -> None:
        self._outbox.append({"op": op, "stimulus_id": op, **fields})
        self._has_mail.set()

    def _heartbeat(self) -> None:
        if not self._is_closed and self.address in self._scheduler.workers:
            # A stall of the loop would otherwise pass for a slow task.
            executing = {
                key: min(time.time() - began, self._cost(key).seconds)
                for key, began in self._executing.items()
            }
            self._scheduler.heartbeat_worker(
                address=self.address, resolve_address=False, metrics=_METRICS, executing=executing
            )
            self._loop.call_later(heartbeat_interval(len(self._scheduler.workers)), self._heartbeat)


class FakeRpc:
    """In place of the scheduler's pool of connections."""

    def __init__(self, real: Any, workers: Mapping[str, FakeWorker]) -> None:
        self._real, self._workers = real, workers

    def __call__(self, addr: str) -> "_Peer":
        return _Peer(self._workers[addr])

    async def connect(self, addr: str, timeout: object = None) -> NoReturn:
        raise OSError(f"{addr} is a fake, which takes only the agent's requests")

    def __getattr__(self, name: str) -> Any:
        return getattr(self._real, name)


class _Peer:
    def __init__(self, worker: FakeWorker) -> None:
        self._worker = worker

    def __getattr__(self, op: str) -> Callable[..., Awaitable[object]]:
        async def call(**fields: Any) -> object:
            await asyncio.sleep(0.001)
            if self._worker.closed():
                raise CommClosedError
            return self._worker.answer(op, fields)

        return call


class FakeController:
    """The agent's link. It deletes the instances that the agent retires; the case starts the workers."""

    is_up = True

    def __init__(self, shapes: list[Shape], workers: Mapping[str, FakeWorker]) -> None:
        self._shapes, self._workers = {shape.name: shape for shape in shapes}, workers
        self._told: Demand | None = None
        self.step_times: list[float] = []

    def resize(self, group: str, count: int) -> None:
        self._shapes[group] = replace(self._shapes[group], min=count, max=count)

    async def run(self, on_supply: Callable[[Supply], None]) -> NoReturn:
        sent = None
        while True:
            live = [worker for worker in self._workers.values() if not worker.closed()]
            if sent != (sent := (len(live), dict(self._shapes))):
                # Only the reading is the scheduler's work.
                on_supply(decode(await asyncio.to_thread(self._supply, live), Supply))
            await asyncio.sleep(_SUPPLY_SECONDS)

    async def tell(self, demand: Demand) -> None:
        self.step_times.append(time.monotonic())
        if demand != self._told:
            self._told = demand
            encode(demand)
            asyncio.get_running_loop().call_soon(self._delete, demand.retire)

    def _delete(self, instances: frozenset[str]) -> None:
        retired = (one for one in self._workers.values() if one.instance in instances and not one.leaving)
        for place, worker in enumerate(retired):
            worker.terminate(place * _DELETION_SECONDS)

    def _supply(self, live: list[FakeWorker]) -> Any:
        units = [Unit("scheduler", Declaration.of_scheduler("model"), 1)]
        for name, shape in self._shapes.items():
            instances = [Instance(one.instance, "running", True) for one in live if one.shape.name == name]
            units.append(Unit(name, Declaration.of_group("model", shape), len(instances), instances))
        return encode(Supply(units))
