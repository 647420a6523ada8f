"""Which nodes the cluster autoscaler would add for the pods that wait. Pure."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from dask.utils import parse_bytes

from .bed import POOL_LABEL
from .node import parse_taint

Pod = Mapping[str, Any]

# The real one's --expendable-pods-priority-cutoff.
_LOWEST_PRIORITY = -10
_GPU = "nvidia.com/gpu"


@dataclass(frozen=True)
class Pool:
    """Nodes of one kind. Each has GKE's label with the pool's name, besides `labels`."""

    name: str
    labels: Mapping[str, str] = field(default_factory=dict)
    taints: Sequence[str] = ()
    cpus: int = 4
    memory_gib: int = 16
    gpus: int = 0
    max_nodes: int = 8
    ready_seconds: float = 10
    empty_seconds: float = 600

    @property
    def node_labels(self) -> dict[str, str]:
        return {POOL_LABEL: self.name, **self.labels}

    def room(self) -> Counter[str]:
        """What an empty node can allocate. Its kubelet keeps 100 MiB back."""
        return Counter(
            {"cpu": self.cpus * 1000, "memory": (self.memory_gib * 1024 - 100) * 2**20, _GPU: self.gpus}
        )


@dataclass
class Bin:
    """A node that is there, is coming, or is about to be asked for."""

    pool: Pool
    room: Counter[str]
    is_new: bool = False


@dataclass
class Packing:
    new_nodes: list[Pool] = field(default_factory=list)
    # A pod that fits on a node that is there or is coming is in neither of these.
    triggers: list[tuple[Pod, Pool]] = field(default_factory=list)
    refusals: list[tuple[Pod, str]] = field(default_factory=list)


def pack(pools: Sequence[Pool], nodes: Mapping[str, Pool], pods: Sequence[Pod]) -> Packing:
    """First fit, largest pod first. `nodes` includes those that are coming."""
    bins = {name: Bin(pool, pool.room()) for name, pool in nodes.items()}
    for pod in filter(counts, pods):
        if node_of(pod) in bins:
            bins[node_of(pod)].room.subtract(_requests(pod))
    packing, candidates = Packing(), list(bins.values())
    for pod in sorted(filter(_waits, pods), key=lambda pod: list(_requests(pod).values()), reverse=True):
        chosen = next((one for one in candidates if not _obstacle(pod, one.pool, one.room)), None)
        if chosen is None:
            sizes = Counter(one.pool.name for one in candidates)
            obstacles = [_obstacle_to_growing(pod, pool, sizes[pool.name]) for pool in pools]
            if all(obstacles):
                packing.refusals.append(
                    (pod, ", ".join(f"{n} {why}" for why, n in Counter(obstacles).items()))
                )
                continue
            pool = pools[obstacles.index("")]
            chosen = Bin(pool, pool.room(), is_new=True)
            candidates.append(chosen)
            packing.new_nodes.append(pool)
        chosen.room.subtract(_requests(pod))
        if chosen.is_new:
            packing.triggers.append((pod, chosen.pool))
    return packing


def counts(pod: Pod) -> bool:
    """Whether the pod can start a node, and keeps one."""
    return (
        pod["status"].get("phase") not in ("Succeeded", "Failed")
        and pod["spec"].get("priority", 0) >= _LOWEST_PRIORITY
        and not any(owner["kind"] == "DaemonSet" for owner in pod["metadata"].get("ownerReferences", ()))
    )


def node_of(pod: Pod) -> str:
    """Where the pod is, or where it will be once the pods that it preempts have gone."""
    return pod["spec"].get("nodeName") or pod["status"].get("nominatedNodeName", "")


def _waits(pod: Pod) -> bool:
    is_unschedulable = any(
        one.get("reason") == "Unschedulable" for one in pod["status"].get("conditions", ())
    )
    return (
        is_unschedulable and counts(pod) and not node_of(pod) and "deletionTimestamp" not in pod["metadata"]
    )


def _obstacle_to_growing(pod: Pod, pool: Pool, size: int) -> str:
    return "max node group size reached" if size >= pool.max_nodes else _obstacle(pod, pool, pool.room())


def _obstacle(pod: Pod, pool: Pool, room: Counter[str]) -> str:
    if not pod["spec"].get("nodeSelector", {}).items() <= pool.node_labels.items():
        return "node(s) didn't match Pod's node affinity/selector"
    for taint in map(parse_taint, pool.taints):
        tolerations = pod["spec"].get("tolerations", ())
        if taint["effect"] != "PreferNoSchedule" and not any(_tolerates(one, taint) for one in tolerations):
            return f"node(s) had untolerated taint {{{taint['key']}: {taint['value']}}}"
    return next(
        (f"Insufficient {name}" for name, amount in _requests(pod).items() if amount > room[name]), ""
    )


def _tolerates(toleration: Mapping[str, str], taint: Mapping[str, str]) -> bool:
    return all(toleration.get(name, taint[name]) == taint[name] for name in ("key", "effect")) and (
        toleration.get("operator") == "Exists" or toleration.get("value", "") == taint["value"]
    )


def _requests(pod: Pod) -> dict[str, int]:
    """Init containers run one at a time and first, but for sidecars."""

    def amount(container: Mapping[str, Any], name: str) -> int:
        text = container.get("resources", {}).get("requests", {}).get(name, "0")
        thousandths = int(text[:-1]) if text.endswith("m") else parse_bytes(text) * 1000
        return thousandths if name == "cpu" else thousandths // 1000

    first = pod["spec"].get("initContainers", ())
    lasting = [*pod["spec"]["containers"], *(one for one in first if one.get("restartPolicy") == "Always")]
    return {
        name: max([sum(amount(one, name) for one in lasting), *(amount(one, name) for one in first)])
        for name in (_GPU, "cpu", "memory")
    }
