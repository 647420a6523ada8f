"""`client.cluster`: a model's groups, handled as Dask's cluster objects are."""

import asyncio
import html
import math
from collections.abc import Callable, Coroutine, Generator
from dataclasses import fields, replace
from typing import Any

from dask.utils import format_bytes, parse_timedelta
from distributed.core import Status

from daskstack.errors import ScaleError, WorkerStartError, WorkerTimeoutError, count
from daskstack.protocol.channel import split_address
from daskstack.protocol.client_scheduler import GetGroups, Groups, Scale, WaitForWorkers, Welcome
from daskstack.protocol.reports import GroupReport
from daskstack.protocol.units import Shape
from daskstack.runtime import on_blocks, worker_counts
from daskstack.runtime.news import say
from daskstack.runtime.reservation import Reservation
from daskstack.runtime.tables import html_table
from daskstack.runtime.transport.controller_client import ControllerClient
from daskstack.runtime.transport.scheduler_client import SchedulerClient

_COLUMNS = ("wanted", "starting", "running", "blocked", "draining", "waiting_tasks")


class ModelHandle:
    """The scale requests made through it end when its client closes.

    With an asynchronous client, the methods that talk to the scheduler return awaitables.
    """

    def __init__(self, client: Any, controller: ControllerClient, model: str, groups: Groups) -> None:
        self._client, self._groups = client, groups
        self._controller, self._scheduler = controller, SchedulerClient(client.scheduler)
        self.name = f"{controller.outputs.env}/{model}"
        self.scheduler_address: str = client.scheduler.address
        self.security = client.security
        self._requests: dict[str, Scale] = {}
        self._in_order = asyncio.Lock()
        self._pending: set[asyncio.Task[Any]] = set()
        self.dashboard_link = ""

    @classmethod
    async def attach(
        cls, client: Any, controller: ControllerClient, model: str, welcome: Welcome
    ) -> "ModelHandle":
        handle = cls(client, controller, model, welcome.groups)
        handle._scheduler.version = welcome.version
        await handle._link_dashboard(welcome)
        return handle

    @property
    def status(self) -> Status:
        return Status.closed if self._client.status == "closed" else Status.running

    @property
    def asynchronous(self) -> bool:
        return bool(self._client.asynchronous)

    @property
    def loop(self) -> Any:
        return self._client.loop

    @property
    def scheduler_info(self) -> Any:
        return self._client.scheduler_info()

    @property
    def worker_info(self) -> dict[str, dict[str, Any]]:
        """Per group, what one worker offers, and the group's limits."""
        keys = ("cores", "threads", "memory", "gpus", "resources", "min", "max", "default")
        return {
            name: {key: getattr(group.shape, key) for key in keys} for name, group in self._groups.items()
        }

    def groups(self) -> Any:
        """Per group, the wanted, starting, running and draining workers, and the reason for any wait."""
        return self._run(self._refresh)

    def scale(
        self,
        n: int | None = None,
        group: str | None = None,
        *,
        worker_type: str | None = None,
        cores: float | None = None,
        memory: str | float | None = None,
        gpus: int | None = None,
    ) -> Any:
        """Keep a group at `n` workers, or at enough for the cores, memory or GPUs given."""
        shape = worker_counts.pick_group(self._shapes, group or worker_type, needs_gpus=gpus is not None)
        number = worker_counts.workers_for(shape, n, cores, memory, gpus)
        if number is None:
            raise ScaleError("Say how much: a number of workers, or cores, memory or gpus.")
        return self._request(shape, number, number)

    def adapt(
        self,
        group: str | None = None,
        *,
        worker_type: str | None = None,
        minimum: int | None = None,
        maximum: float | None = None,
        minimum_cores: float | None = None,
        maximum_cores: float | None = None,
        minimum_memory: str | float | None = None,
        maximum_memory: str | float | None = None,
    ) -> Any:
        """Let a group follow its demand between two bounds, which default to the declared ones."""
        shape = worker_counts.pick_group(self._shapes, group or worker_type)
        floor = worker_counts.workers_for(shape, minimum, minimum_cores, minimum_memory)
        maximum = None if maximum == math.inf else maximum
        ceiling = worker_counts.workers_within(shape, maximum, maximum_cores, maximum_memory)
        return self._request(shape, floor or 0, shape.max if ceiling is None else ceiling)

    def wait_for_workers(
        self, n_workers: int, timeout: float | str | None = None, *, group: str | None = None
    ) -> Any:
        """Wait until a group has this many workers, or else the whole model. Starts any missing."""
        if group is not None:
            shape = worker_counts.pick_group(self._shapes, group)
            n_workers = worker_counts.workers_for(shape, n_workers) or 0
            worker_counts.check_range(shape, n_workers, shape.max)
        return self._run(self._wait, n_workers, group, parse_timedelta(timeout))

    def reserve(self, n: int, group: str | None = None, *, timeout: float | str | None = None) -> Reservation:
        """Have `n` workers of a group to this job alone, for a `with` block that gets their addresses.

        The group defaults to that of an enclosing `on`, or else to the default one.
        """
        block = on_blocks.current()
        if group is None and block:
            group = worker_counts.group_for(self._shapes, block.mark)
        shape = worker_counts.pick_group(self._shapes, group)
        number, seconds = worker_counts.whole_number(n), worker_counts.seconds_in(timeout)
        return Reservation(self._client, lambda: self._scheduler, shape.name, number, seconds)

    def get_client(self) -> Any:
        return self._client

    def close(self, timeout: float | None = None) -> Any:
        """Withdraw this client's scale requests. The stack stays."""
        withdrawals = [replace(request, seconds=0) for request in self._requests.values()]
        self._requests.clear()
        return self._run(self._send, *withdrawals)

    async def renew_holds(self) -> None:
        """Send this client's scale requests again. A new scheduler knows none of them."""
        # It may be of another generation, with another address.
        self._scheduler = SchedulerClient(self._client.scheduler)
        welcome = await self._scheduler.hello()
        self._groups, self.scheduler_address = welcome.groups, self._client.scheduler.address
        await self._link_dashboard(welcome)
        await self._send(*self._requests.values())

    async def _link_dashboard(self, welcome: Welcome) -> None:
        host, port = split_address(await self._controller.reach(welcome.http))
        self.dashboard_link = f"http://{host}:{port}/status"

    @property
    def _shapes(self) -> dict[str, Shape]:
        return {name: group.shape for name, group in self._groups.items()}

    def _run(self, function: Callable[..., Coroutine[Any, Any, Any]], *arguments: Any) -> Any:
        if self.status == Status.closed:
            raise ScaleError("This client is closed. Connect again.")
        if not self.asynchronous:
            return self._client.sync(function, *arguments)
        # A task, because Dask's own `scale` takes effect whether or not it is awaited.
        task = asyncio.ensure_future(function(*arguments))
        self._pending.add(task)
        task.add_done_callback(self._pending.discard)
        return task

    def _request(self, shape: Shape, floor: int, ceiling: int) -> Any:
        worker_counts.check_range(shape, floor, ceiling)
        if ceiling < shape.min:
            say(f"{shape.name}: asked for {ceiling} workers, keeping its declared min of {shape.min}")
        self._requests[shape.name] = Scale(self._client.id, shape.name, floor, ceiling)
        return self._run(self._send, self._requests[shape.name])

    async def _send(self, *requests: Scale) -> None:
        async with self._in_order:
            for request in requests:
                self._groups = await self._scheduler.ask(request)

    async def _refresh(self) -> dict[str, dict[str, Any]]:
        self._groups = await self._scheduler.ask(GetGroups())
        return {
            name: {field.name: getattr(group, field.name) for field in fields(GroupReport)}
            for name, group in self._groups.items()
        }

    async def _wait(self, number: int, group: str | None, seconds: float | None) -> None:
        async with self._in_order:
            await self._refresh()
        expected = {name: max(one.wanted, one.running) for name, one in self._groups.items()}
        counts = {group: number} if group else worker_counts.spread(self._shapes, expected, number)
        outcome = await self._scheduler.ask(WaitForWorkers(counts, seconds))
        self._groups = outcome.groups
        if outcome.failure:
            raise WorkerStartError(outcome.failure)
        for name, wanted in counts.items():
            if (state := self._groups[name]).running < wanted:
                raise WorkerTimeoutError(
                    f"After {seconds:g} s, the group {name!r} has {state.running} of {wanted} workers: "
                    f"{state.reason}"
                )

    def __await__(self) -> Generator[Any, None, "ModelHandle"]:
        yield from ()
        return self

    def __repr__(self) -> str:
        return f"<ModelHandle {self.name}: {', '.join(self._groups)}>"

    def _repr_html_(self) -> str:
        if not self.asynchronous and self.status == Status.running:
            self.groups()
        rows = [["group", "each worker", "range", *_COLUMNS[:-1], "tasks waiting", "why"]]
        for name, shape in self._shapes.items():
            state = self._groups[name]
            title = f"{name} (default)" if shape.default else name
            figures = (str(getattr(state, column)) for column in _COLUMNS)
            rows.append([title, _size(shape), f"{shape.min} to {shape.max}", *figures, state.reason])
        if not any(row[-1] for row in rows[1:]):
            rows = [row[:-1] for row in rows]
        return f"<h4>{html.escape(self.name)}</h4>{html_table(rows)}"


def _size(shape: Shape) -> str:
    parts = [count(shape.cores, "core"), format_bytes(shape.memory).replace(".00", "")]
    if shape.gpus:
        parts.append(count(shape.gpus, "GPU"))
    return ", ".join(parts)
