"""Plays jobs on real schedulers and agents, in virtual time, with a simulated controller and cluster."""

import asyncio
import copy
import itertools
import logging
import math
import multiprocessing
import os
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from logging.handlers import BufferingHandler
from typing import NamedTuple, NoReturn
from unittest import mock

from benchmarks.cold import virtual_time
from benchmarks.cold.cluster import Cluster, Pod, SlowPulls
from benchmarks.cold.floor import Rules
from benchmarks.cold.session import Run, Session
from benchmarks.cold.virtual_time import elapsed
from benchmarks.cold.workloads import DEFAULT_GROUP, GROUPS, Job
from benchmarks.scale.fakes import FakeWorker
from daskstack.agent import steps
from daskstack.controller.memories import Memories
from daskstack.controller.pools import Pools
from daskstack.controller.replicas import Attention, sizes
from daskstack.controller.sharing.shares import Shares
from daskstack.controller.sharing.tenants import Tenant
from daskstack.loops import supervise
from daskstack.protocol.messages import decode, encode
from daskstack.protocol.scheduler_controller import Demand, Supply
from daskstack.protocol.units import Declaration, Instance, Shape, Unit, worker_units
from daskstack.spec.workloads import SchedulerSpec

# From a change to the controller's acting on it, and from a worker's exit to its pod's removal.
_REACTION_SECONDS, _EXIT_SECONDS = 0.05, 1
# What the controller says of a pool also changes with time alone.
_REFRESH_SECONDS = 5
# For everything to end after the last job is due.
_MOST_SECONDS = 6 * 3600
_GIB = 2**30
_SHAPES = {
    "cpu": Shape("cpu", memory=4 * _GIB),
    "highmem": Shape("highmem", memory=64 * _GIB),
    "gpu": Shape("gpu", memory=16 * _GIB, gpus=1, resources={"GPU": 1}),
}


class ScarcePool(NamedTuple):
    """The pool `gpu` has this many GPUs from the start, and never more. The controller must find that out."""

    gpus: int
    # By model. 1 for those that are not named.
    shares: Mapping[str, float] = {}


@dataclass(frozen=True)
class Scenario:
    jobs: tuple[Job, ...]
    rules: Rules
    seed: int = 0
    # Whether the first scheduler is told that its pools add nodes, as on `gke`.
    adds_nodes: bool = False
    sleep_after: float = SchedulerSpec().idle_timeout
    slow_pulls: SlowPulls = SlowPulls()  # noqa: RUF009
    scarce: ScarcePool | None = None
    # Jobs that have not ended by then are left unfinished.
    until: float = math.inf
    # Between the steps of a scheduler that has nothing to do and hears nothing. Those take most of a run.
    idle_step: float = steps.IDLE_SECONDS


class Usage(NamedTuple):
    node_seconds: float
    workers_started: int
    # Deleted before their workers joined.
    pods_cancelled: int


@dataclass(frozen=True)
class Outcome:
    # Of each job, from its submission to its end.
    seconds: tuple[float, ...]
    # When each node was asked for and removed. When each pod was made, and whether its worker joined.
    nodes: tuple[tuple[float, float], ...]
    pods: tuple[tuple[float, bool], ...]
    trace: tuple[tuple[float, str], ...]
    # Of the tasks, by model.
    runs: Mapping[str, Sequence[Run]]

    def usage(self, since: float = 0, until: float = math.inf) -> Usage:
        """Of the nodes and pods that were asked for between these times."""
        pods = [has_started for at, has_started in self.pods if since <= at < until]
        bill = sum(removed - asked for asked, removed in self.nodes if since <= asked < until)
        return Usage(bill, sum(pods), len(pods) - sum(pods))


def simulate(scenarios: Sequence[Scenario], processes: int = 1) -> Iterator[Outcome]:
    """In other processes: they have no thread that needs the real time, and they order sets alike."""
    with mock.patch.dict(os.environ, PYTHONHASHSEED="0"):
        pool = multiprocessing.get_context("spawn").Pool(min(processes, len(scenarios)))
    with pool:
        yield from pool.imap(_simulate, scenarios)


def _simulate(scenario: Scenario) -> Outcome:
    random.seed(scenario.seed)
    # Dask and the agent log their errors and go on, which would leave only a wrong figure to show for them.
    errors = BufferingHandler(capacity=2**62)
    for name in ("distributed", "tornado", "asyncio"):
        logger = logging.getLogger(name)
        logger.handlers, logger.propagate = [errors], False
        logger.setLevel(logging.ERROR)

    async def play() -> Outcome:
        return await _Stack(scenario, lambda: bool(errors.buffer)).play()

    try:
        with mock.patch.object(steps, "IDLE_SECONDS", scenario.idle_step):
            return virtual_time.run(play())
    finally:
        if errors.buffer:
            raise RuntimeError(f"An error in the simulation: {errors.format(errors.buffer[0])}")


class _Stack:
    def __init__(self, scenario: Scenario, has_failed: Callable[[], bool]) -> None:
        self.scenario, self._has_failed, self.pod_numbers = scenario, has_failed, itertools.count()
        self.cluster = Cluster(scenario.rules, scenario.slow_pulls, scenario.seed, self._pod_changed)
        self.memories, self.pools, self.shares = Memories(), Pools(), Shares()
        if scenario.scarce:
            self.cluster.fix("gpu", scenario.scarce.gpus)
        self._models = {job.model: _Model(job.model, self) for job in scenario.jobs}
        self._trace: list[tuple[float, str]] = []
        self._seconds: dict[int, float] = {}
        self._has_changed, self._is_tick_due = asyncio.Event(), asyncio.Event()

    async def play(self) -> Outcome:
        supervise("The cluster autoscaler", self.cluster.autoscale)
        supervise("The controller", self._control)
        supervise("The controller's ticks", self._tick)
        jobs = asyncio.gather(*map(self._play_jobs, self._models.values()))
        deadline = max(job.at for job in self.scenario.jobs) + _MOST_SECONDS
        while (not jobs.done() or self.cluster.has_added_nodes) and elapsed() < self.scenario.until:
            if self._has_failed() or elapsed() > deadline:
                raise self._failure("Jobs or nodes are left")
            await asyncio.sleep(10)
        if jobs.done() and (error := jobs.exception()):
            raise self._failure(str(error)) from error
        jobs.cancel()
        await asyncio.gather(jobs, return_exceptions=True)
        for model in self._models.values():
            await model.sleep()
        return Outcome(
            tuple(seconds for _, seconds in sorted(self._seconds.items())),
            tuple((node.asked_at, node.removed_at) for node in self.cluster.every_node),
            tuple((pod.created_at, pod.has_started) for pod in self.cluster.every_pod),
            tuple(self._trace),
            {name: model.runs for name, model in self._models.items()},
        )

    def note(self, model: str, what: str) -> None:
        self._trace.append((elapsed(), f"{model}: {what}"))

    def changed(self) -> None:
        self._has_changed.set()

    def _failure(self, what: str) -> RuntimeError:
        latest = "".join(f"\n{at:9.1f}  {line}" for at, line in self._trace[-20:])
        return RuntimeError(f"{what} after {elapsed():.0f} s. The latest changes:{latest}")

    def _pod_changed(self, pod: Pod, what: str) -> None:
        self.note(pod.image, f"  {pod.view.name} {what}")
        self.changed()

    async def _play_jobs(self, model: "_Model") -> None:
        for number, job in enumerate(self.scenario.jobs):
            if job.model == model.name:
                await asyncio.sleep(job.at - elapsed())
                began, widths = elapsed(), (f"{len(one.seconds)} {one.kind}" for one in job.stages)
                self.note(model.name, f"job {number} begins: {', '.join(widths)}")
                await model.play(job, number)
                self._seconds[number] = elapsed() - began
                self.note(model.name, f"job {number} ends after {self._seconds[number]:.1f} s")

    async def _control(self) -> NoReturn:
        while True:
            await self._has_changed.wait()
            await asyncio.sleep(_REACTION_SECONDS)
            self._has_changed.clear()
            self.shares.review((one for model in self._models.values() for one in model.tenants), elapsed())
            for model in self._models.values():
                await model.reconcile()
            self._supply()
            self._is_tick_due.set()

    async def _tick(self) -> NoReturn:
        """The controller looks at its pools once a second. Most ticks that follow no change are left out."""
        while True:
            await self._is_tick_due.wait()
            await asyncio.sleep(1 - elapsed() % 1)
            self._is_tick_due.clear()
            self.pools.observe([unit for model in self._models.values() for unit in model.units], elapsed())
            self._supply()

    def _supply(self) -> None:
        for model in self._models.values():
            model.supply()


class _Model:
    """The controller's part for one model, and so the link of its agent. Its image has the model's name."""

    is_up = True

    def __init__(self, name: str, stack: _Stack) -> None:
        self.name, self._stack, scenario = name, stack, stack.scenario
        declared = Declaration.of_scheduler(name, idle_timeout=scenario.sleep_after)
        self._scheduler = Unit(f"{name}-scheduler", declared)
        self._units = [self._scheduler]
        for group, most in GROUPS.items():
            shape = replace(_SHAPES[group], default=group == DEFAULT_GROUP, max=most, pool=group)
            shape = replace(shape, adds_nodes=scenario.adds_nodes)
            if (scarce := scenario.scarce) and shape.gpus:
                shape = replace(shape, share=scarce.shares.get(name, 1))
            self._units.append(Unit(f"{name}-{group}", Declaration.of_group(name, shape)))
        self._pods: dict[str, dict[Pod, FakeWorker]] = {unit.name: {} for unit in self._units}
        self._attention = Attention()
        self._session: Session | None = None
        self._on_supply: Callable[[Supply], None] | None = None
        self._told: Supply | None = None
        self.runs: list[Run] = []

    @property
    def units(self) -> list[Unit]:
        for unit, _ in worker_units(self._units):
            unit.instances = [pod.view for pod in self._pods[unit.name]]
        return [copy.copy(unit) for unit in self._units]

    @property
    def tenants(self) -> list[Tenant]:
        return [Tenant.of(unit, shape, self._attention.demand) for unit, shape in worker_units(self.units)]

    async def play(self, job: Job, number: int) -> None:
        """A scheduler starts at once, since the floor too counts from a job's submission."""
        self._attention.wakes += 1
        if self._session is None:
            self._stack.note(self.name, "wakes")
            self._scheduler.replicas, self._scheduler.instances = 1, [Instance("scheduler", "running", True)]
            self._session = Session(self.runs)
            await self._session.start(self)
        await self._session.play(job, number)
        self._attention.wakes -= 1

    async def sleep(self) -> None:
        session, self._session = self._session, None
        self._on_supply = self._told = self._attention.demand = None
        self._scheduler.replicas, self._scheduler.instances = 0, []
        if session:
            self._stack.note(self.name, "sleeps")
            await session.close()

    async def run(self, on_supply: Callable[[Supply], None]) -> NoReturn:
        self._on_supply, self._attention.absent_since = on_supply, elapsed()
        while True:
            self._stack.changed()
            await asyncio.sleep(_REFRESH_SECONDS - elapsed() % _REFRESH_SECONDS)

    async def tell(self, demand: Demand) -> None:
        before, self._attention.demand = self._attention.demand, demand
        if before is None or replace(before, report=demand.report) != demand:
            self._stack.memories.learn(self.name, decode(encode(demand), Demand).learnt)
            self._stack.changed()

    def supply(self) -> None:
        if self._on_supply is None:
            return
        units, stack = self.units, self._stack
        supply = Supply(
            units,
            memory=stack.memories.recall(self.name),
            pools=stack.pools.states(units),
            allowances=stack.shares.allowances(units),
        )
        if supply != self._told:
            self._told = supply
            self._on_supply(supply)

    async def reconcile(self) -> None:
        units = self.units
        wanted = sizes(units, self._attention, elapsed(), self._stack.shares.most_replicas(units))
        retire = self._attention.demand.retire if self._attention.demand else frozenset()
        for unit, shape in worker_units(self._units):
            if unit.replicas != wanted[unit.name]:
                self._stack.note(self.name, f"{shape.name} {unit.replicas} -> {wanted[unit.name]} replicas")
                unit.replicas = wanted[unit.name]
            live = [pod for pod in self._pods[unit.name] if pod.view.phase != "stopping"]
            # Beyond the pods that were named, a ReplicaSet deletes those that have come least far.
            staying = [pod for pod in live if pod.view.name not in retire]
            staying.sort(key=lambda pod: (not pod.has_started, pod.node is None))
            for pod in live:
                if pod not in staying[: unit.replicas]:
                    self._delete(pod, self._pods[unit.name])
            for _ in range(unit.replicas - len(staying)):
                self._create(shape, self._pods[unit.name])
        if self._session and not wanted[self._scheduler.name]:
            await self.sleep()

    def _create(self, shape: Shape, pods: dict[Pod, FakeWorker]) -> None:
        assert self._session is not None
        worker = self._session.new_worker(next(self._stack.pod_numbers), shape)
        pod = Pod(Instance(worker.instance), shape.pool, self.name, lambda: supervise("A join", worker.join))
        pods[pod] = worker
        self._stack.cluster.create(pod)

    def _delete(self, pod: Pod, pods: dict[Pod, FakeWorker]) -> None:
        async def end() -> None:
            if pod.has_started:
                pods[pod].terminate()
                await asyncio.gather(*filter(None, [pods[pod].leaving]))
            await asyncio.sleep(_EXIT_SECONDS if pod.node else 0)
            del pods[pod]
            self._stack.cluster.remove(pod)

        self._stack.cluster.stop(pod)
        supervise("A pod's end", end)
