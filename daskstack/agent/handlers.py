"""What clients and workers can ask of the agent, over Dask's own connections."""

import contextlib
import math
import os
import time
from collections.abc import Iterator
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

import distributed
from distributed import Scheduler
from distributed.comm.core import Comm

from daskstack.agent.calls import Caller
from daskstack.agent.dask_internals import scheduler_ops
from daskstack.agent.routing import routes
from daskstack.agent.scaling.scale_requests import Hold
from daskstack.agent.scaling.target import Bounds
from daskstack.agent.task_usage import Usage
from daskstack.errors import RoutingError, WorkerStartError
from daskstack.protocol.channel import Message
from daskstack.protocol.package_versions import this_environment

if TYPE_CHECKING:
    from daskstack.agent.scheduler import Agent


_UNHOOKED = (
    "daskstack's hooks are off in this scheduler's Dask {version}. Routed tasks still run on their group, "
    "but plain tasks may use any worker, and there is no fallback or backpressure. Upgrade daskstack."
)


class Handlers:
    def __init__(self, scheduler: Scheduler, agent: "Agent") -> None:
        self._scheduler, self._agent = scheduler, agent
        self._dask_scatter = scheduler.handlers["scatter"]

    def register(self) -> None:
        self._scheduler.handlers.update(
            daskstack_groups=self.groups,
            daskstack_hold=self.hold,
            daskstack_wait=self.wait,
            daskstack_leave=self.leave,
            daskstack_usage=self.usage,
            daskstack_hello=self.hello,
            daskstack_calls=self.calls,
            scatter=self.scatter,
        )

    def groups(self) -> Message:
        report = self._agent.scaler.report()
        shapes = self._agent.fleet.shapes.items()
        return {name: report.get(name, {}) | {"shape": asdict(shape)} for name, shape in shapes}

    async def hold(
        self, owner: str, group: str, floor: int, ceiling: int, seconds: float | None = None
    ) -> Message:
        """Without `seconds`, the hold lasts as long as the client `owner` stays connected."""
        if seconds is not None or owner in self._scheduler.clients:
            expires = math.inf if seconds is None else time.monotonic() + seconds
            self._agent.scaler.holds.set(owner, group, Hold(Bounds(floor, ceiling), expires))
        await self._agent.next_step()
        return self.groups()

    async def wait(self, comm: Comm, counts: dict[str, int], seconds: float | None = None) -> Message:
        """Ask for workers, and return when they are there, cannot come, or `seconds` have passed."""
        deadline = math.inf if seconds is None else time.monotonic() + seconds
        agent, failure = self._agent, ""
        with self._awaiting(counts):
            await agent.next_step()
            while short := [name for name, count in counts.items() if self._whole_workers(name) < count]:
                failure = next(filter(None, (self._hopeless(name, counts[name]) for name in short)), "")
                if failure or time.monotonic() >= deadline or comm.closed():
                    break
                await agent.any_step()
        return {"groups": self.groups(), "failure": failure}

    def usage(self, name: str, client: str | None = None) -> Message:
        """Begins a report for `client`, or without one, ends it."""
        if client:
            self._agent.usages[name] = Usage(client)
            return {}
        usage = self._agent.usages.pop(name, None)
        return usage.totals() if usage else {}

    def hello(self) -> Message:
        """All that a client needs to know before it sends its first pickle."""
        host = os.environ["DASK_SCHEDULER_ADDRESS"].rpartition(":")[0]
        return {
            "groups": self.groups(),
            "http": f"{host}:{self._scheduler.services['dashboard'].port}",
            "environments": {"scheduler": this_environment(), "groups": self._agent.fleet.environments},
            "warnings": []
            if scheduler_ops.available()
            else [_UNHOOKED.format(version=distributed.__version__)],
        }

    async def calls(self, comm: Comm) -> Any:
        return await Caller(self._scheduler, comm, self.scatter).serve()

    async def leave(self, address: str, seconds: float) -> None:
        if worker := self._scheduler.workers.get(address):
            await self._agent.departures.leave(worker, seconds)

    async def scatter(self, comm: Comm, workers: list[str] | None = None, **arguments: Any) -> Any:
        """Data goes to the default group, or to the groups in `workers`, which are started if need be."""
        fleet = self._agent.fleet
        asked = [fleet.default] if workers is None and fleet.default else workers or []
        matches = {name: routes.groups_matching(str(name), fleet.shapes) for name in asked}
        for name, matched in matches.items():
            if not matched and name not in self._scheduler.aliases and ":" not in str(name):
                raise RoutingError(routes.choose(routes.Ask((name,)), fleet.shapes).refusal)
        if groups := [group for matched in matches.values() for group in matched]:
            if not any(map(self._running, groups)) and (
                failure := (await self.wait(comm, {groups[0]: 1}))["failure"]
            ):
                raise WorkerStartError(failure)
            self._agent.scaler.recently_busy.update(groups)
            real = [name for name, matched in matches.items() if not matched]
            workers = [*real, *(address for group in groups for address in self._running(group))] or None
        if "comm" in self._dask_scatter.__code__.co_varnames:
            arguments["comm"] = comm
        return await self._dask_scatter(workers=workers, **arguments)

    def _whole_workers(self, group: str) -> int:
        """Those of which every process has joined."""
        shape = self._agent.fleet.shapes.get(group)
        joined = self._agent.departures.serving(group).values()
        return sum(len(workers) >= shape.processes for workers in joined) if shape else 0

    def _running(self, group: str) -> list[str]:
        return [worker.address for worker in self._agent.fleet.workers[group] & self._scheduler.running]

    def _hopeless(self, group: str, count: int) -> str:
        state = self._agent.scaler.groups.get(group)
        if state is None:
            return f"The group {group!r} has been removed."
        if state.bounds.ceiling < count:
            return (
                f"The group {group!r} is held at {state.bounds.ceiling} workers at most. Scale it up first."
            )
        return state.wait.shortfall if state.wait else ""

    @contextlib.contextmanager
    def _awaiting(self, counts: dict[str, int]) -> Iterator[None]:
        awaited = self._agent.scaler.awaited
        awaited.update(list(counts.items()))
        try:
            yield
        finally:
            awaited.subtract(list(counts.items()))
