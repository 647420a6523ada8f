"""dask-kubernetes' operator: an environment of its own, its controller under kopf, and its clusters."""

import json
import os
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import kr8s
from distributed import Client
from kr8s.objects import new_class

from benchmarks.floor import SCHEDULER, placement, size
from benchmarks.harness import environment_with
from benchmarks.sides import LANES, Side
from daskstack.protocol.quantities import parse_bytes
from tests.testbed.images import client_pins

REQUIREMENT = "dask-kubernetes==2026.3.0"
# Fixed in its controller.
PERIOD_SECONDS = 5
LOG = Path("build/operator.log")

_API = "kubernetes.dask.org/v1"
_Autoscaler = new_class("DaskAutoscaler", _API)
_WorkerGroup = new_class("DaskWorkerGroup", _API)
_MAKE_SPECS = """
import json, sys
from dask_kubernetes.operator import make_cluster_spec
json.dump([make_cluster_spec(**arguments) for arguments in json.load(sys.stdin)], sys.stdout)
"""


def environment() -> Path:
    """With the image's Dask, since its controller calls schedulers. Must first be built outside a bed."""
    return environment_with("operator", [REQUIREMENT, *client_pins()])


class OperatorSide(Side):
    """Its autoscaler follows only a cluster's default group, so each lane gets a cluster of its own."""

    name = "operator"

    def __init__(self, cluster: Any, namespace: str, lanes: Mapping[str, Mapping[str, Any]] = LANES) -> None:
        self._cluster, self._namespace, self._lanes = cluster, namespace, lanes
        self._api = kr8s.api(kubeconfig=cluster.kubeconfig)
        self._python = environment() / "bin/python"
        self._clients: dict[str, Any] = {}
        self._autoscalers: dict[str, Any] = {}
        (definitions,) = environment().glob("lib/*/site-packages/dask_kubernetes/**/crds")
        cluster.kubectl(namespace, "apply", "--server-side", "-f", str(definitions))
        cluster.kubectl(namespace, "wait", "--for=condition=Established", "-f", str(definitions))
        kopf = ["kopf", "run", "-m", "dask_kubernetes.operator.controller", "--namespace", namespace]
        LOG.parent.mkdir(exist_ok=True)
        with LOG.open("w") as log:
            self._controller = subprocess.Popen(
                [self._python, "-m", *kopf, "--standalone"],
                env=os.environ | {"KUBECONFIG": cluster.kubeconfig},
                stdout=log,
                stderr=log,
            )

    def create_clusters(self) -> None:
        listing = {"apiVersion": "v1", "kind": "List", "items": self._specs()}
        self._cluster.kubectl(self._namespace, "create", "-f", "-", stdin=json.dumps(listing))
        for lane in self._lanes:
            address = f"tcp://{lane}-scheduler.{self._namespace}.svc:8786"
            self._clients[lane] = Client(address, timeout=120, set_as_default=False)

    def client(self, lane: str) -> Any:
        if self._controller.poll() is not None:
            raise RuntimeError(f"The operator's controller has ended. See {LOG}.")
        return self._clients[lane]

    def labels(self, lane: str) -> dict[str, str]:
        return {"dask.org/cluster-name": lane, "dask.org/component": "worker"}

    def scale(self, lane: str, workers: int) -> None:
        """The calls that `KubeCluster.scale` makes."""
        if autoscaler := self._autoscalers.pop(lane, None):
            autoscaler.delete()
        group = _WorkerGroup(f"{lane}-default", namespace=self._namespace, api=self._api)
        group.patch({"spec": {"worker": {"replicas": workers}}})

    def adapt(self, lane: str) -> None:
        """A new autoscaler is in no cooldown. It looks at once, and then after every period."""
        spec = {"cluster": lane, "minimum": 0, "maximum": self._lanes[lane]["max"]}
        body = {"metadata": {"generateName": f"{lane}-"}, "spec": spec}
        self._autoscalers[lane] = _Autoscaler(body, namespace=self._namespace, api=self._api)
        self._autoscalers[lane].create()

    def close(self) -> None:
        for client in self._clients.values():
            client.close()
        try:
            # While the controller is there to take its finalizers off.
            kinds = "daskautoscalers,daskclusters"
            self._cluster.kubectl(self._namespace, "delete", kinds, "--all", "--timeout=30s", check=False)
        finally:
            self._controller.kill()
            self._controller.wait()

    def _specs(self) -> list[dict[str, Any]]:
        """The operator's own defaults, with the image, shapes and pools of the other sides."""
        arguments = [
            {"name": lane, "image": self._cluster.image, "n_workers": 0, "worker_command": _command(shape)}
            for lane, shape in self._lanes.items()
        ]
        made = subprocess.check_output(
            [self._python, "-c", _MAKE_SPECS], input=json.dumps(arguments).encode()
        )
        specs: list[dict[str, Any]] = json.loads(made)
        for spec, shape in zip(specs, self._lanes.values(), strict=True):
            worker, scheduler = (spec["spec"][role]["spec"] for role in ("worker", "scheduler"))
            worker |= placement(shape["pool"])
            worker["containers"][0] |= {"resources": size(shape), "env": []}
            scheduler |= placement(SCHEDULER["pool"])
            scheduler["containers"][0] |= {"resources": size(SCHEDULER), "env": []}
            # Dask no longer has the `dask-scheduler` that it names.
            scheduler["containers"][0]["args"][:1] = ["dask", "scheduler"]
        return specs


def _command(shape: Mapping[str, Any]) -> str:
    return f"dask worker --nthreads 1 --memory-limit {parse_bytes(shape['memory'])}"
