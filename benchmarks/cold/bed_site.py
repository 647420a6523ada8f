"""The slow nodes and the slow image that every side of `cold_bed` gets, and what a run takes of them."""

import contextlib
import time
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

from benchmarks.cold.floor import Rules
from benchmarks.cold.workloads import GROUPS
from benchmarks.floor import Floor
from benchmarks.harness import cluster_and_namespace
from benchmarks.pod_log import PodLog
from tests.support.waiting import until
from tests.testbed import Testbed
from tests.testbed.autoscaler import Autoscaler, Pool
from tests.testbed.registry import Registry

# With the process, about 30 s.
NODE_SECONDS, PULL_SECONDS = 18.5, 9
# How long a side keeps its scheduler, and so any worker, after a job.
SLEEP_SECONDS = 2
LIMIT_SECONDS = 600
_GIB = {"cpu": 4, "highmem": 64, "gpu": 16}
SHAPES: dict[str, dict[str, Any]] = {
    name: {
        "pool": f"cold-{name}",
        "cpu": 1,
        "memory": f"{_GIB[name]}Gi",
        "gpus": int(name == "gpu"),
        "max": most,
    }
    for name, most in GROUPS.items()
}
# Of one node, so that no second one boots on this machine's cores while a first result is timed.
WARM_POOL = "cold-warm"


@dataclass(frozen=True)
class Measured:
    seconds: float
    # From each node's request until it is empty.
    busy_node_seconds: float
    nodes: int
    # With those that were cancelled before their workers joined.
    pods: int
    # Such as "8 cpu at 1 s".
    requests: str
    # By how much the latest node missed its time, as happens when the machine is busy.
    lateness: float

    def node_seconds(self, rules: Rules) -> float:
        """No run waits for its empty nodes to expire, but each is billed for that as the floor is."""
        return self.busy_node_seconds + self.nodes * rules.removal_delay


@dataclass(frozen=True)
class Site:
    # Its image is the slow one.
    cluster: Any
    namespace: str
    autoscaler: Any
    registry: Any
    log: PodLog

    def account(self, began: float, ended: float, workers: Mapping[str, str]) -> Measured:
        """For a job that ran between these times, once its workers have been told to go."""
        self.remove_nodes()
        lives = [life for life in self.autoscaler.lives if life.requested >= began]
        requests = Counter((round(life.requested - began), life.pool.name) for life in lives)
        return Measured(
            ended - began,
            sum(life.emptied - life.requested for life in lives),
            len(lives),
            len(self.log.lives(workers, since=began)),
            ", ".join(f"{n} {pool.removeprefix('cold-')} at {at} s" for (at, pool), n in requests.items()),
            max(life.ready - life.requested - life.pool.ready_seconds for life in lives),
        )

    def wait_for_no_pods(self, labels: Mapping[str, str]) -> None:
        until(lambda: not self.log.count(labels), f"the pods with {labels} to go")

    def remove_nodes(self) -> None:
        until(lambda: all(life.emptied for life in self.autoscaler.nodes()), "the nodes to empty")
        self.autoscaler.remove_empty_nodes()
        if left := self.autoscaler.nodes():
            raise RuntimeError(f"The next run would not be cold, since pods have come to {left}.")

    def stock_starts(self) -> tuple[float, float]:
        """How long one stock Dask worker takes to join, in a bare Deployment, and a whole group at once."""
        floor = Floor(self.cluster, self.namespace, {"cpu": SHAPES["cpu"]})

        def start(workers: int) -> float:
            began = time.monotonic()
            floor.scale("cpu", workers)
            floor.client.wait_for_workers(workers, timeout=LIMIT_SECONDS)
            seconds = time.monotonic() - began
            floor.empty("cpu")
            self.remove_nodes()
            return seconds

        with contextlib.closing(floor.client):
            seconds = start(1), start(GROUPS["cpu"])
        self.cluster.kubectl(self.namespace, "delete", "deployment/floor-scheduler", "deployment/floor-cpu")
        return seconds


@contextlib.contextmanager
def slow_site(scale: float) -> Iterator[Site]:
    bed, (cluster, namespace) = Testbed.attach(), cluster_and_namespace()
    pools = [_pool(SHAPES[name]["pool"], name, most, scale) for name, most in GROUPS.items()]
    with (
        Autoscaler(bed, [*pools, _pool(WARM_POOL, "gpu", 1, scale)]) as autoscaler,
        Registry(bed, PULL_SECONDS * scale) as registry,
        contextlib.closing(PodLog(cluster, namespace)) as log,
    ):
        yield Site(replace(cluster, image=registry.push("model")), namespace, autoscaler, registry, log)


def _pool(name: str, group: str, max_nodes: int, scale: float) -> Any:
    """A node has memory for one worker."""
    gpus = SHAPES[group]["gpus"]
    return Pool(
        name,
        taints=["nvidia.com/gpu=present:NoSchedule"] * gpus,
        memory_gib=_GIB[group] * 3 // 2,
        gpus=gpus,
        max_nodes=max_nodes,
        ready_seconds=NODE_SECONDS * scale,
    )
