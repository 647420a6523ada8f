"""Kubernetes, simulated: a scheduler of pods, a cluster autoscaler, and kubelets that pull images."""

import asyncio
import math
import random
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import NamedTuple, NoReturn

from benchmarks.cold.floor import PULL_SHARE, Rules
from benchmarks.cold.virtual_time import elapsed
from daskstack.protocol.units import NODE_COMING, UNSCHEDULABLE, Instance, Trouble

# The last part of a cold start. What is left of it after the pull is the node's.
PROCESS_SECONDS = 3
_SCAN_SECONDS = 10
# Each part takes up to this much longer, and never less, so that the floor stays one.
_JITTER = 0.05


class SlowPulls(NamedTuple):
    """Pulls that begin between two times take longer, as when no cache has a new image yet."""

    since: float = 0
    until: float = 0
    extra_seconds: float = 0


@dataclass(eq=False)
class Node:
    name: str
    pool: str
    asked_at: float
    removed_at: float = math.inf
    is_ready: bool = False
    pods: int = 0
    # When each image is there, or will be.
    images: dict[str, float] = field(default_factory=dict)
    removal: asyncio.TimerHandle | None = None


@dataclass(eq=False)
class Pod:
    view: Instance
    pool: str
    image: str
    # Called when its worker is due to join.
    on_started: Callable[[], object]
    created_at: float = field(default_factory=elapsed)
    node: Node | None = None
    has_started: bool = False
    next_step: asyncio.TimerHandle | None = None


class Cluster:
    def __init__(
        self, rules: Rules, slow_pulls: SlowPulls, seed: int, on_change: Callable[[Pod, str], None]
    ) -> None:
        self._rules, self._slow_pulls, self._seed, self._on_change = rules, slow_pulls, seed, on_change
        self._later = asyncio.get_running_loop().call_later
        self._unscheduled: list[Pod] = []
        self.nodes: list[Node] = []
        # Those that have gone too.
        self.every_node: list[Node] = []
        self.every_pod: list[Pod] = []
        self._fixed: set[str] = set()

    @property
    def has_added_nodes(self) -> bool:
        return any(node.pool not in self._fixed for node in self.nodes)

    def fix(self, pool: str, workers: int) -> None:
        """The pool has the nodes for so many workers, and no autoscaler."""
        self._fixed.add(pool)
        numbers = range(workers // self._rules.workers_per_node)
        self.nodes += [Node(f"{pool}-node-{number}", pool, 0, is_ready=True) for number in numbers]

    def create(self, pod: Pod) -> None:
        self.every_pod.append(pod)
        self._unscheduled.append(pod)
        self._schedule()
        if pod.node is None:
            detail = "Insufficient nvidia.com/gpu" if pod.pool in self._fixed else ""
            self._show(pod, UNSCHEDULABLE, Trouble("capacity", UNSCHEDULABLE, detail))

    def stop(self, pod: Pod) -> None:
        """The pod keeps its place on its node until `remove`."""
        pod.view = replace(pod.view, phase="stopping", ready=False)
        if pod.next_step:
            pod.next_step.cancel()
        if pod.node is None:
            self._unscheduled.remove(pod)
        self._on_change(pod, "stopping" if pod.has_started else "cancelled")

    def remove(self, pod: Pod) -> None:
        self._on_change(pod, "gone")
        if pod.node:
            pod.node.pods -= 1
            self._offer(pod.node)

    async def autoscale(self) -> NoReturn:
        await asyncio.sleep(random.Random(self._seed).uniform(0, _SCAN_SECONDS))
        while True:
            for pool in dict.fromkeys(pod.pool for pod in self._unscheduled):
                if pool not in self._fixed:
                    self._scale_up(pool)
            await asyncio.sleep(_SCAN_SECONDS)

    def _scale_up(self, pool: str) -> None:
        """As in Kubernetes, a pod that fits on a node that is already coming gets no event."""
        each = self._rules.workers_per_node
        coming = sum(node.pool == pool and not node.is_ready for node in self.nodes)
        without = [pod for pod in self._unscheduled if pod.pool == pool][coming * each :]
        for pod in without[::each]:
            number = sum(node.pool == pool for node in self.every_node)
            # The wait for this scan is part of the node's time, and of its bill.
            node = Node(f"{pool}-node-{number}", pool, max(pod.created_at, elapsed() - _SCAN_SECONDS))
            self.nodes.append(node)
            self.every_node.append(node)
            seconds = self._jittered(self._rules.start * (1 - PULL_SHARE) - PROCESS_SECONDS, node.name)
            self._later(node.asked_at + seconds - elapsed(), self._offer, node)
        for pod in without:
            self._show(pod, NODE_COMING, Trouble("progress", NODE_COMING))

    def _offer(self, node: Node) -> None:
        node.is_ready = True
        self._schedule()
        if not node.pods and node.pool not in self._fixed:
            node.removal = self._later(self._rules.removal_delay, self._remove_node, node)

    def _remove_node(self, node: Node) -> None:
        node.removed_at = elapsed()
        self.nodes.remove(node)

    def _schedule(self) -> None:
        """As Kubernetes does by default: the emptiest node first, and of those one with the image."""
        for pod in list(self._unscheduled):
            ready = (node for node in self.nodes if node.pool == pod.pool and node.is_ready)
            if with_room := [node for node in ready if node.pods < self._rules.workers_per_node]:
                self._bind(pod, min(with_room, key=lambda node: (node.pods, pod.image not in node.images)))

    def _bind(self, pod: Pod, node: Node) -> None:
        self._unscheduled.remove(pod)
        if node.removal:
            node.removal.cancel()
        node.pods += 1
        pod.node, pod.view = node, replace(pod.view, node=node.name)
        if pod.image not in node.images:
            slow, seconds = self._slow_pulls, self._rules.start * PULL_SHARE
            extra = slow.extra_seconds if slow.since <= elapsed() < slow.until else 0
            node.images[pod.image] = elapsed() + self._jittered(seconds, node.name, pod.image) + extra
        if (left := node.images[pod.image] - elapsed()) > 0:
            self._show(pod, f"Pulling on {node.name}", Trouble("progress", "Pulling"))
            pod.next_step = self._later(left, self._run, pod)
        else:
            self._run(pod)

    def _run(self, pod: Pod) -> None:
        pod.view = replace(pod.view, phase="running")
        self._show(pod, f"running on {pod.view.node}", None)
        pod.next_step = self._later(self._jittered(PROCESS_SECONDS, pod.view.name), self._start, pod)

    def _start(self, pod: Pod) -> None:
        pod.has_started, pod.view = True, replace(pod.view, ready=True)
        self._on_change(pod, "joins")
        pod.on_started()

    def _show(self, pod: Pod, what: str, trouble: Trouble | None) -> None:
        pod.view = replace(pod.view, trouble=trouble)
        self._on_change(pod, what)

    def _jittered(self, seconds: float, *subject: str) -> float:
        """By subject, so that two policies meet the same nodes."""
        return seconds * random.Random(f"{self._seed} {subject}").uniform(1, 1 + _JITTER)
