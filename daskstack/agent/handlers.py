"""Answers the requests of clients and workers, which come over Dask's own connections."""

from dataclasses import dataclass

from distributed import Scheduler
from distributed.comm.core import Comm
from distributed.core import Status

from daskstack.agent.calls import Caller
from daskstack.agent.clock import Clock
from daskstack.agent.instances.drain_manager import DrainManager
from daskstack.agent.instances.health import HealthMonitor
from daskstack.agent.instances.registry import Registry
from daskstack.agent.jobs.plugins import JobPlugins
from daskstack.agent.scaling.autoscaler import Autoscaler
from daskstack.agent.scaling.scale_requests import ScaleRequests
from daskstack.agent.steps import Steps
from daskstack.agent.task_usage import TaskCounters
from daskstack.agent.worker_waits import WorkerWaits
from daskstack.protocol import rpc
from daskstack.protocol.client_scheduler import (
    CountTasks,
    GetGroups,
    GroupInfo,
    Groups,
    Hello,
    InstalledPackages,
    OpenCalls,
    Scale,
    TaskTotals,
    WaitForWorkers,
    WaitOutcome,
    Welcome,
)
from daskstack.protocol.messages import VERSION
from daskstack.protocol.package_versions import installed_versions
from daskstack.protocol.scheduler_controller import ScaleRequest
from daskstack.protocol.scheduler_worker import DrainMe, ReportCondition


@dataclass
class Handlers:
    scheduler: Scheduler
    registry: Registry
    autoscaler: Autoscaler
    requests: ScaleRequests
    drains: DrainManager
    health: HealthMonitor
    waits: WorkerWaits
    counters: TaskCounters
    plugins: JobPlugins
    steps: Steps
    clock: Clock
    dashboard_host: str

    def register(self) -> None:
        rpc.register(self.scheduler, Hello, self._hello)
        rpc.register(self.scheduler, GetGroups, self._get_groups)
        rpc.register(self.scheduler, Scale, self._scale)
        rpc.register(self.scheduler, WaitForWorkers, self._wait_for_workers)
        rpc.register(self.scheduler, CountTasks, self._count_tasks)
        rpc.register(self.scheduler, DrainMe, self._drain)
        rpc.register(self.scheduler, ReportCondition, self._hear_condition)
        self.scheduler.handlers[OpenCalls.OP] = self._open_calls

    async def _hello(self, request: Hello, comm: Comm) -> Welcome:
        await self.plugins.settle()
        return Welcome(
            groups=self._groups(),
            http=f"{self.dashboard_host}:{self.scheduler.services['dashboard'].port}",
            environments=InstalledPackages(self.registry.packages, installed_versions()),
            version=VERSION,
        )

    async def _get_groups(self, request: GetGroups, comm: Comm) -> Groups:
        return self._groups()

    async def _scale(self, request: Scale, comm: Comm) -> Groups:
        until = None if request.seconds is None else self.clock() + request.seconds
        # A request from a client that has left would never be released.
        if until is not None or request.owner in self.scheduler.clients:
            self.requests.add(
                ScaleRequest(request.owner, request.group, request.floor, request.ceiling, until)
            )
        await self.steps.take()
        return self._groups()

    async def _wait_for_workers(self, request: WaitForWorkers, comm: Comm) -> WaitOutcome:
        failure = await self.waits.wait(comm, request.counts, request.seconds)
        return WaitOutcome(self._groups(), failure or "")

    async def _count_tasks(self, request: CountTasks, comm: Comm) -> dict[str, TaskTotals]:
        if request.client is None:
            return self.counters.stop(request.name)
        self.counters.start(request.name, request.client)
        return {}

    async def _drain(self, request: DrainMe, comm: Comm) -> None:
        await self.drains.drain_before_exit(request.address, request.seconds)

    async def _hear_condition(self, request: ReportCondition, comm: Comm) -> None:
        self.health.hear(request.address, request.condition)
        self.steps.request()

    async def _open_calls(self, comm: Comm, **fields: object) -> Status:
        await Caller(self.scheduler, comm).serve()
        return Status.dont_reply

    def _groups(self) -> Groups:
        return {
            name: GroupInfo(**vars(self.autoscaler.report(name)), shape=shape)
            for name, shape in self.registry.shapes.items()
        }
