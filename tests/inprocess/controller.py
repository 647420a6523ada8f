"""Stands in for the controller and Kubernetes. Each pod is a real Dask worker on the scheduler's loop."""

import asyncio
import itertools
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

from distributed import Worker

from daskstack.agent.worker import WorkerAgent
from daskstack.protocol.memory import Memory
from daskstack.protocol.messages import VERSION, decode, encode
from daskstack.protocol.scheduler_controller import Demand, Supply
from daskstack.protocol.scheduler_worker import Introduction
from daskstack.protocol.units import EVICTED, Declaration, Ending, Instance, Unit


@dataclass
class Pod:
    group: str
    view: Instance
    worker: Worker | None = None
    agent: WorkerAgent | None = None
    # Whether its process is dead or frozen, and so cannot start over.
    is_over: bool = False
    starting: asyncio.Task | None = field(default=None, repr=False)


class FakeController:
    """The agent's link. It acts on each demand at once."""

    def __init__(self, scheduler, shapes, clock):
        self.shapes, self.pods, self.is_up = shapes, {}, True
        self.demand, self.scale_requests = None, []
        # What it tells of earlier schedulers and of pools, and the node that every pod gets.
        self.memory, self.pools, self.allowances, self.node = Memory(), {}, {}, ""
        # Groups whose pods stay pending, each with its trouble or None.
        self.unavailable = {}
        # Pods that Kubernetes would have chosen to delete, because the agent named too few.
        self.deleted_blindly = []
        self.started_over = []
        self._scheduler, self._clock, self._on_supply, self._endings = scheduler, clock, None, []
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
        for name in self.demand.kill & self.pods.keys():
            self._spawn(self._exit(self.pods[name]))
        for group, replicas in self.demand.workers.items():
            live = [
                name for name, pod in self.pods.items() if pod.group == group and pod.view.phase != "stopping"
            ]
            self.deleted_blindly += live[replicas:]
            for _ in range(min(replicas, self.shapes[group].max + (group in self.demand.surge)) - len(live)):
                name = f"{group}-{next(self._numbers):05}"
                self.pods[name] = Pod(group, Instance(name))
        for pod in self.pods.values():
            if pod.view.phase == "pending" and pod.group in self.unavailable:
                pod.view = replace(pod.view, trouble=self.unavailable[pod.group])
            elif pod.view.phase == "pending":
                pod.view = replace(pod.view, phase="running", ready=True, trouble=None, node=self.node)
                self.start_container(pod)
        if before != [pod.view for pod in self.pods.values()]:
            self.publish()

    def publish(self):
        units = [Unit("scheduler", Declaration.of_scheduler("model", idle_timeout=60), 1)]
        for group, shape in self.shapes.items():
            instances = [pod.view for pod in self.pods.values() if pod.group == group]
            declaration = Declaration.of_group("model", shape)
            units.append(Unit(group, declaration, len(instances), instances, endings=self._endings))
        supply = Supply(units, self.scale_requests, None, self.memory, self.pools, self.allowances)
        self._on_supply(decode(encode(supply), Supply))

    def delete(self, name):
        """As `kubectl delete pod`: SIGTERM, and the pod is gone when its worker has exited."""
        pod = self.pods[name]
        if pod.view.phase != "stopping":
            pod.view = replace(pod.view, phase="stopping")
            self._spawn(self._terminate(pod))
            self.publish()

    async def kill(self, name, cause=None, detail=""):
        """The container dies, and restarts if there is a `cause`. Without one, the pod has vanished."""
        pod = self.pods[name]
        pod.is_over = True
        pod.worker.batched_stream.abort()
        await self.close_container(pod)
        if cause in (None, EVICTED) or pod.view.phase == "stopping":
            self.pods.pop(name, None)
            self._endings += [Ending(name, cause, detail)] if cause else []
        else:
            pod.view = replace(pod.view, restarts=pod.view.restarts + 1, last_exit=cause, exit_status=detail)
            self.start_container(pod)
        self.publish()

    def fall_silent(self, name):
        worker = self.pods[name].worker
        worker.periodic_callbacks["heartbeat"].stop()
        self._scheduler.workers[worker.address].last_seen -= 100

    def freeze(self, name):
        """As SIGSTOP, to the scheduler: no heartbeat, no answer to the agent, no new task, no restart."""
        pod = self.pods[name]
        pod.is_over, worker = True, pod.worker

        async def never(*_, **__):
            await asyncio.Event().wait()

        self.fall_silent(name)
        worker.handlers |= {op: never for op in worker.handlers if op.startswith("daskstack")}
        worker.stream_handlers["compute-task"] = lambda **_: None

    async def close(self):
        self.is_up = False
        await asyncio.gather(*map(self.close_container, list(self.pods.values())))
        await asyncio.gather(*self._tasks)

    def start_container(self, pod):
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
        pod.agent = WorkerAgent(
            pod.worker, introduction, 300, lambda: self._spawn(self._exit(pod)), self._clock
        )
        pod.is_over, pod.starting = False, self._spawn(pod.worker.start())
        pod.worker.extensions["start-over"] = SimpleNamespace(close=lambda: self._start_over(pod))

    def _start_over(self, pod):
        """As a worker's process does when its scheduler closes it. An exec would end its threads too."""
        pod.worker.executor.shutdown(wait=False)
        pod.worker.executors.clear()
        if not pod.is_over and not pod.agent.is_stopping and pod.view.name in self.pods:
            self.started_over.append(pod.view.name)
            self.start_container(pod)

    async def _terminate(self, pod):
        if pod.worker is None:
            await self._exit(pod)
        else:
            await pod.starting
            pod.agent.stop()

    async def _exit(self, pod):
        await self.close_container(pod)
        self.pods.pop(pod.view.name, None)
        self.publish()

    async def close_container(self, pod):
        pod.is_over = True
        if pod.worker:
            await pod.starting
            await pod.worker.close(executor_wait=False)

    def _spawn(self, coroutine):
        self._tasks.append(asyncio.create_task(coroutine))
        return self._tasks[-1]
