"""A stand-in for the cluster autoscaler, which adds and removes real nodes."""

import base64
import json
import secrets
import ssl
import threading
import time
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import closing
from dataclasses import dataclass
from datetime import datetime, timezone
from typing import Any

import httpx

from .bed import Testbed
from .errors import TestbedError
from .packing import Pod, Pool, counts, node_of, pack

__all__ = ["Autoscaler", "NodeLife", "Pool"]

_SCAN_SECONDS = 0.5
_BOOTING = "startup-taint.cluster-autoscaler.kubernetes.io/booting"
_LEAVING = "ToBeDeletedByClusterAutoscaler"


@dataclass
class NodeLife:
    """Times are those of `time.monotonic`, and None until they come."""

    name: str
    pool: Pool
    requested: float
    ready: float | None = None
    # Since when it has been ready and has had no pod.
    emptied: float | None = None
    removed: float | None = None


class Autoscaler:
    """Use it in a `with`, inside the bed. Its pools start with no nodes, and end with none."""

    def __init__(self, bed: Testbed, pools: Sequence[Pool]) -> None:
        self.lives: list[NodeLife] = []
        self._bed, self._pools = bed, pools
        self._told: dict[str, str] = {}
        self._lock = threading.Lock()
        self._stopping = threading.Event()
        self._jobs: list[Future[None]] = []

    def __enter__(self) -> "Autoscaler":
        self._bed.prepare_fresh_nodes()
        self._api = _api_client(self._bed)
        self._threads = ThreadPoolExecutor(2 + 2 * sum(pool.max_nodes for pool in self._pools))
        self._loop = self._threads.submit(self._run)
        return self

    def __exit__(self, *exception: object) -> None:
        self._stopping.set()
        wait([self._loop])
        wait(self._jobs)
        with closing(self._api), self._threads:
            list(self._threads.map(self._remove, self._present()))
        self._raise_failures()

    def nodes(self, pool: str | None = None) -> list[NodeLife]:
        """Those that are there or are coming. Raises whatever has stopped the autoscaler."""
        self._raise_failures()
        return [life for life in self._present() if pool in (None, life.pool.name)]

    def remove_empty_nodes(self) -> None:
        """Without waiting for `empty_seconds`. Returns once they have gone."""
        with self._lock:
            empty = [life for life in self.nodes() if life.emptied is not None]
            list(self._threads.map(self._remove_if_empty, empty))

    def _present(self) -> list[NodeLife]:
        return [life for life in self.lives if life.removed is None]

    def _raise_failures(self) -> None:
        for job in [self._loop, *self._jobs]:
            if job.done() and (error := job.exception()):
                raise TestbedError(f"The autoscaler has failed: {error!r}") from error

    def _run(self) -> None:
        while not self._stopping.wait(_SCAN_SECONDS):
            with self._lock:
                pods = self._pods()
                self._grow(pods)
                self._shrink(pods)

    def _grow(self, pods: Sequence[Pod]) -> None:
        nodes = {life.name: life.pool for life in self._present()}
        packing, before = pack(self._pools, nodes, pods), Counter(pool.name for pool in nodes.values())
        for pool in packing.new_nodes:
            self.lives.append(NodeLife(f"{pool.name}-{secrets.token_hex(3)}", pool, time.monotonic()))
            self._jobs.append(self._threads.submit(self._add, self.lives[-1]))
        for pod, pool in packing.triggers:
            sizes = f"{before[pool.name]}->{before[pool.name] + packing.new_nodes.count(pool)}"
            change = f"[{{{pool.name} {sizes} (max: {pool.max_nodes})}}]"
            self._tell(pod, "TriggeredScaleUp", f"pod triggered scale-up: {change}")
        for pod, why in packing.refusals:
            self._tell(pod, "NotTriggerScaleUp", f"pod didn't trigger scale-up: {why}")

    def _shrink(self, pods: Sequence[Pod]) -> None:
        used, now, expired = {node_of(pod) for pod in pods if counts(pod)}, time.monotonic(), []
        for life in self._present():
            life.emptied = None if life.ready is None or life.name in used else life.emptied or now
            if life.emptied is not None and now - life.emptied >= life.pool.empty_seconds:
                expired.append(life)
        list(self._threads.map(self._remove_if_empty, expired))

    def _add(self, life: NodeLife) -> None:
        """The node boots at once, and a taint keeps pods off it until its time has come."""
        pool = life.pool
        try:
            self._bed.add_node(
                life.name,
                labels=pool.node_labels,
                taints=[*pool.taints, f"{_BOOTING}:NoSchedule"],
                gpus=pool.gpus,
                cpus=pool.cpus,
                memory_gib=pool.memory_gib,
                is_fresh=True,
            )
        except TestbedError:
            life.removed = time.monotonic()
            raise
        self._stopping.wait(life.requested + pool.ready_seconds - time.monotonic())
        self._taint(life, f"{_BOOTING}-")
        life.ready = time.monotonic()

    def _remove_if_empty(self, life: NodeLife) -> None:
        """A pod may have landed since the last look."""
        self._taint(life, f"{_LEAVING}:NoSchedule")
        if any(counts(pod) and node_of(pod) == life.name for pod in self._pods()):
            life.emptied = None
            self._taint(life, f"{_LEAVING}-")
        else:
            self._remove(life)

    def _remove(self, life: NodeLife) -> None:
        self._bed.remove_node(life.name)
        life.removed = time.monotonic()

    def _taint(self, life: NodeLife, change: str) -> None:
        self._bed.kubectl("taint", "node", life.name, change)

    def _pods(self) -> list[Pod]:
        return self._api.get("/api/v1/pods").raise_for_status().json()["items"]

    def _tell(self, pod: Pod, reason: str, message: str) -> None:
        name, namespace, uid = (pod["metadata"][key] for key in ("name", "namespace", "uid"))
        if self._told.get(uid) == message:
            return
        self._told[uid] = message
        now = datetime.now(timezone.utc).strftime("%Y-%m-%dT%H:%M:%SZ")
        event = {
            "metadata": {"name": f"{name}.{time.time_ns():x}"},
            "involvedObject": {
                "apiVersion": "v1",
                "kind": "Pod",
                "name": name,
                "namespace": namespace,
                "uid": uid,
            },
            "source": {"component": "cluster-autoscaler"},
            "type": "Normal",
            "reason": reason,
            "message": message,
            "count": 1,
            "firstTimestamp": now,
            "lastTimestamp": now,
        }
        answer = self._api.post(f"/api/v1/namespaces/{namespace}/events", json=event)
        if answer.status_code not in (403, 404):  # its namespace is being deleted, or has gone
            answer.raise_for_status()


def _api_client(bed: Testbed) -> httpx.Client:
    """A kubectl for each look would cost more than the nodes do."""
    config: Any = json.loads(bed.kubeconfig.read_text())
    cluster, user = config["clusters"][0]["cluster"], config["users"][0]["user"]
    authority = base64.b64decode(cluster["certificate-authority-data"]).decode()
    return httpx.Client(
        base_url=cluster["server"],
        headers={"Authorization": f"Bearer {user['token']}"},
        verify=ssl.create_default_context(cadata=authority),
        timeout=60,
        trust_env=False,
    )
