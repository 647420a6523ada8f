"""The floor: stock Dask in bare Deployments, scaled by hand. No tool can start a worker sooner."""

import json
from collections.abc import Mapping
from typing import Any

import kr8s
from distributed import Client

from tests.support.waiting import until

SCHEDULER: dict[str, Any] = {"pool": "cpu", "cpu": 1, "memory": "1Gi"}
_POOL = "cloud.google.com/gke-nodepool"


def size(shape: Mapping[str, Any]) -> dict[str, Any]:
    limits = {"cpu": shape["cpu"], "memory": shape["memory"], "nvidia.com/gpu": shape.get("gpus", 0)}
    return {"limits": {name: str(amount) for name, amount in limits.items()}}


def placement(pool: str) -> dict[str, Any]:
    return {"nodeSelector": {_POOL: pool}, "tolerations": [{"key": "nvidia.com/gpu", "operator": "Exists"}]}


class Floor:
    def __init__(self, cluster: Any, namespace: str, groups: Mapping[str, Mapping[str, Any]]) -> None:
        self._cluster, self._namespace = cluster, namespace
        self._api = kr8s.api(kubeconfig=cluster.kubeconfig)
        address = f"tcp://floor.{namespace}.svc:8786"
        worker = ["worker", address, "--no-nanny", "--no-dashboard", "--nthreads", "1"]
        service = {"selector": {"floor": "scheduler"}, "ports": [{"port": 8786}]}
        objects = [
            {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "floor"}, "spec": service},
            self._deployment("scheduler", 1, ["scheduler"], SCHEDULER),
            *(
                self._deployment(name, 0, [*worker, "--resources", f"{name}=1"], group)
                for name, group in groups.items()
            ),
        ]
        cluster.kubectl(
            namespace,
            "apply",
            "-f",
            "-",
            stdin=json.dumps({"apiVersion": "v1", "kind": "List", "items": objects}),
        )
        self.client: Any = Client(address, timeout=120, set_as_default=False)
        self._deployments: dict[str, Any] = {
            name: next(iter(self._api.get("deployments", f"floor-{name}", namespace=namespace)))
            for name in groups
        }

    def scale(self, group: str, replicas: int) -> None:
        self._deployments[group].patch({"spec": {"replicas": replicas}})

    def first_result(self, group: str) -> None:
        future = self.client.submit(abs, -1, pure=False)
        self.scale(group, 1)
        future.result()

    def empty(self, group: str) -> None:
        self.scale(group, 0)
        until(
            lambda: not self._cluster.get(self._namespace, "pods", f"floor={group}"), "the floor's pods to go"
        )

    def _deployment(
        self, name: str, replicas: int, arguments: list[str], shape: Mapping[str, Any]
    ) -> dict[str, Any]:
        container = {
            "name": "dask",
            "image": self._cluster.image,
            "args": ["dask", *arguments],
            "resources": size(shape),
        }
        pod = {
            "containers": [container],
            **placement(shape["pool"]),
            "enableServiceLinks": False,
            "terminationGracePeriodSeconds": 2,
        }
        labels = {"floor": name}
        template = {"metadata": {"labels": labels}, "spec": pod}
        return {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": f"floor-{name}"},
            "spec": {"replicas": replicas, "selector": {"matchLabels": labels}, "template": template},
        }
