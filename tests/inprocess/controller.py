"""Stands in for the controller and Kubernetes. Each pod is a real Dask worker on the scheduler's loop."""

import asyncio
import itertools
from dataclasses import dataclass, field, replace

from distributed import Worker

from daskstack.agent.worker import WorkerAgent
from daskstack.protocol.messages import VERSION, decode, encode
from daskstack.protocol.scheduler_controller import Demand, Supply
from daskstack.protocol.scheduler_worker import Introduction
from daskstack.protocol.units import Declaration, Instance, Unit


@dataclass
class Pod:
    group: str
    view: Instance
    worker: Worker | None = None
    agent: WorkerAgent | None = None
    starting: asyncio.Task | None = field(default=None, repr=False)


class FakeController:
    """The agent's link. It acts on each demand at once."""

    def __init__(self, scheduler, shapes):
        self.shapes, self.pods, self.is_up = shapes, {}, True
        self.demand, self.scale_requests = None, []
        # Groups whose pods stay pending, each with its trouble or None.
        self.unavailable = {}
        # Pods that Kubernetes would have chosen to delete, because the agent named too few.
        self.deleted_blindly = []
        self._scheduler, self._on_supply = scheduler, None
        self._numbers, self._tasks = itertools.count(), []

    async def run(self, on_supply):
        self._on_supply = on_supply
        self.publish()
        await asyncio.Event().wait()

    async def tell(self, demand):
        if self.is_up:
            self.demand = decode(encode(demand), Demand)
            self.reconcile()

    def reconcile(self):
        before = [pod.view for pod in self.pods.values()]
        for name in self.demand.retire & self.pods.keys():
            self.delete(name)
        for group, replicas in self.demand.workers.items():
            live = [
                name for name, pod in self.pods.items() if pod.group == group and pod.view.phase != "stopping"
            ]
            self.deleted_blindly += live[replicas:]
            for _ in range(min(replicas, self.shapes[group].max) - len(live)):
                name = f"{group}-{next(self._numbers):05}"
                self.pods[name] = Pod(group, Instance(name))
        for pod in self.pods.values():
            if pod.view.phase == "pending" and pod.group in self.unavailable:
                pod.view = replace(pod.view, trouble=self.unavailable[pod.group])
            elif pod.view.phase == "pending":
                pod.view = replace(pod.view, phase="running", ready=True, trouble=None)
                self._start(pod)
        if before != [pod.view for pod in self.pods.values()]:
            self.publish()

    def publish(self):
        units = [Unit("scheduler", Declaration.of_scheduler("model", idle_timeout=60), 1)]
        for group, shape in self.shapes.items():
            instances = [pod.view for pod in self.pods.values() if pod.group == group]
            units.append(Unit(group, Declaration.of_group("model", shape), len(instances), instances))
        self._on_supply(decode(encode(Supply(units, self.scale_requests)), Supply))

    def delete(self, name):
        """As `kubectl delete pod`: SIGTERM, and the pod is gone when its worker has exited."""
        pod = self.pods[name]
        if pod.view.phase != "stopping":
            pod.view = replace(pod.view, phase="stopping")
            self._spawn(self._terminate(pod))
            self.publish()

    async def kill(self, name, cause=None):
        """The container dies, and restarts if there is a `cause`. Without one, the pod has vanished."""
        pod = self.pods[name]
        pod.worker.batched_stream.abort()
        await self._close(pod)
        if cause is None:
            del self.pods[name]
        else:
            pod.view = replace(pod.view, restarts=pod.view.restarts + 1, last_exit=cause)
            self._start(pod)
        self.publish()

    async def close(self):
        self.is_up = False
        await asyncio.gather(*map(self._close, list(self.pods.values())))
        await asyncio.gather(*self._tasks)

    def _start(self, pod):
        shape, name = self.shapes[pod.group], pod.view.name
        pod.worker = Worker(
            self._scheduler.address,
            security=self._scheduler.security,
            host="127.0.0.1",
            dashboard_address="127.0.0.1:0",
            dashboard=False,
            nthreads=shape.threads,
            resources=dict(shape.resources),
            # Dask would measure the whole test process against the limit.
            memory_limit=0,
        )
        pod.worker.variables = {"DASKSTACK_GROUP": pod.group, "DASKSTACK_INSTANCE": name}
        introduction = Introduction(pod.group, name, version=VERSION)
        pod.agent = WorkerAgent(pod.worker, introduction, 300, lambda: self._spawn(self._exit(pod)))
        pod.starting = self._spawn(pod.worker.start())

    async def _terminate(self, pod):
        if pod.worker is None:
            await self._exit(pod)
        else:
            await pod.starting
            pod.agent.stop()

    async def _exit(self, pod):
        await self._close(pod)
        self.pods.pop(pod.view.name, None)
        self.publish()

    async def _close(self, pod):
        if pod.worker:
            await pod.starting
            await pod.worker.close(executor_wait=False)

    def _spawn(self, coroutine):
        self._tasks.append(asyncio.create_task(coroutine))
        return self._tasks[-1]
