"""The floor: stock Dask in bare Deployments, scaled by hand. No tool can start a worker sooner."""

import json
from collections.abc import Mapping
from typing import Any

import kr8s
from distributed import Client

from tests.support.waiting import until

_POOL = "cloud.google.com/gke-nodepool"


class Floor:
    def __init__(self, cluster: Any, namespace: str, groups: Mapping[str, Mapping[str, Any]]) -> None:
        self._cluster, self._namespace = cluster, namespace
        self._api = kr8s.api(kubeconfig=cluster.kubeconfig)
        address = f"tcp://floor.{namespace}.svc:8786"
        service = {"selector": {"floor": "scheduler"}, "ports": [{"port": 8786}]}
        objects = [
            {"apiVersion": "v1", "kind": "Service", "metadata": {"name": "floor"}, "spec": service},
            self._deployment("scheduler", 1, ["scheduler"], {"pool": "cpu", "cpu": 1, "memory": "1Gi"}),
            *(
                self._deployment(
                    name, 0, ["worker", address, "--no-nanny", "--no-dashboard", "--nthreads", "1"], group
                )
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
        size = {"cpu": shape["cpu"], "memory": shape["memory"], "nvidia.com/gpu": shape.get("gpus", 0)}
        container = {
            "name": "dask",
            "image": self._cluster.image,
            "args": ["dask", *arguments],
            "resources": {"limits": size},
        }
        pod = {
            "containers": [container],
            "nodeSelector": {_POOL: shape["pool"]},
            "tolerations": [{"operator": "Exists"}],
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
