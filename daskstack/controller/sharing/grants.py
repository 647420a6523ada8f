"""What a pool turns out to hold, going by the pods that the cluster refuses."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from daskstack.controller.sharing.tenants import Tenant
from daskstack.protocol.units import NO_NODE_COMING, NODE_COMING, Trouble, how_many_fit

# As Kubernetes' messages name them.
_RESOURCES = {"gpus": "nvidia.com/gpu", "cpu": "cpu", "memory": "memory"}
# Kubernetes tries a pod again within 10 s of a change, and a cluster autoscaler answers as soon.
_CERTAIN_SECONDS = 30
# Where nodes are added with no event to say so, none has come in this time.
_NO_NODE_SECONDS = 600
# A limit that has held nobody back for this long may no longer be true.
_STALE_SECONDS = 60


class _Refusal(NamedTuple):
    pods: int
    lacking: list[str]


class Grants:
    def __init__(self) -> None:
        # Empty until the cluster has refused a pod.
        self.limit: dict[str, float] = {}
        # By tenant, the pods that have been refused for lack of room.
        self.refused: dict[str, int] = {}
        # The tenants whose pods are refused although room has been made for them.
        self.misfits: set[str] = set()
        self._adds_nodes = False
        self._nodes: set[str] = set()
        self._without_node_since: dict[str, float] = {}
        # By tenant, since when the limit has had room for a pod that is refused.
        self._doubted_since: dict[str, float] = {}
        self._changed_at = self._needed_at = 0.0

    def is_certain(self, now: float) -> bool:
        """Whether the pool can be taken never to hold more than `limit`."""
        return bool(self.limit) and not self._adds_nodes and now - self._changed_at >= _CERTAIN_SECONDS

    def observe(self, tenants: Sequence[Tenant], now: float, *, is_contended: bool) -> None:
        self._follow_nodes(tenants, now)
        refusals = {one.name: refusal for one in tenants if (refusal := self._refusal(one, now))}
        self.refused = {name: refusal.pods for name, refusal in refusals.items()}
        self.misfits &= refusals.keys()
        if refusals or is_contended:
            self._needed_at = now
        before, used = dict(self.limit), Counter[str]()
        for one in tenants:
            used.update({name: amount * one.placed for name, amount in one.shape.requests.items()})
        has_grown = any(used[name] > amount for name, amount in self.limit.items())
        if (has_grown and self._adds_nodes) or now - self._needed_at > _STALE_SECONDS:
            self.limit = {}
        self.limit = {name: max(amount, used[name]) for name, amount in self.limit.items()}
        doubted, self._doubted_since = self._doubted_since, {}
        for one in tenants:
            if one.name in refusals.keys() - self.misfits:
                self._learn(one, refusals[one.name].lacking, tenants, used, doubted.get(one.name, now), now)
        self.limit = {name: amount for name, amount in self.limit.items() if amount}
        if self.limit != before:
            self._changed_at = now

    def _learn(
        self,
        tenant: Tenant,
        lacking: Sequence[str],
        tenants: Sequence[Tenant],
        used: Counter[str],
        doubted_since: float,
        now: float,
    ) -> None:
        for name in lacking:
            self.limit.setdefault(name, used[name])
        requests, room = tenant.shape.requests, {name: self.limit[name] - used[name] for name in lacking}
        if any(used[name] for name in lacking) and not how_many_fit(requests, room):
            return
        if now - doubted_since < _CERTAIN_SECONDS:
            self._doubted_since[tenant.name] = doubted_since
        elif any(one.placed and _is_as_large(one, tenant) for one in tenants):
            self.limit |= {name: used[name] for name in lacking}
        else:
            self.misfits.add(tenant.name)

    def _follow_nodes(self, tenants: Sequence[Tenant], now: float) -> None:
        pods = [pod for one in tenants for pod in one.unit.instances]
        waited = self._without_node_since
        self._adds_nodes = (
            self._adds_nodes
            or any(one.shape.adds_nodes for one in tenants)
            or any(pod.trouble and pod.trouble.reason in (NODE_COMING, *NO_NODE_COMING) for pod in pods)
            or any(pod.name in waited and pod.node and pod.node not in self._nodes for pod in pods)
        )
        self._nodes = set() if self._adds_nodes else self._nodes | {pod.node for pod in pods}
        waiting = (pod.name for one in tenants for pod in one.without_node)
        self._without_node_since = {name: waited.get(name, now) for name in waiting}

    def _refusal(self, tenant: Tenant, now: float) -> _Refusal | None:
        unit = tenant.unit
        troubles = [
            pod.trouble
            for pod in tenant.without_node
            if pod.trouble and self._is_final(pod.trouble, now - self._without_node_since[pod.name])
        ]
        if unit.blocked and unit.blocked.outlook == "capacity":
            troubles += [unit.blocked] * (unit.replicas - len(unit.live))
        lacking = _lacking(troubles[0], tenant) if troubles else []
        return _Refusal(len(troubles), lacking) if lacking else None

    def _is_final(self, trouble: Trouble, seconds: float) -> bool:
        if trouble.reason == NODE_COMING:
            return False
        return trouble.reason in NO_NODE_COMING or not self._adds_nodes or seconds >= _NO_NODE_SECONDS


def _lacking(trouble: Trouble, tenant: Tenant) -> list[str]:
    """Empty if the pod is refused for something else, such as a taint."""
    lacking = [
        name
        for name in tenant.shape.requests
        # The scheduler's words, and a quota's.
        if f"Insufficient {_RESOURCES[name]}" in trouble.detail or f"{_RESOURCES[name]}=" in trouble.detail
    ]
    # A node's GPUs are what it is there for, and its cores come back with them.
    return ["gpus"] if "gpus" in lacking else lacking


def _is_as_large(one: Tenant, other: Tenant) -> bool:
    return all(one.shape.requests.get(name, 0) >= amount for name, amount in other.shape.requests.items())
