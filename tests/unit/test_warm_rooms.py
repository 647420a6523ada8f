"""The controller's care of placeholders, on the objects that `up` makes."""

import asyncio
import copy
from dataclasses import replace

import pytest

from daskstack.controller.kubernetes.api import ApiError
from daskstack.controller.kubernetes.warm_rooms import WarmRooms
from daskstack.controller.warm import RETRY_SECONDS
from daskstack.plan.kubernetes.objects import render
from daskstack.protocol.units import Declaration, Trouble, Unit
from tests.gke.stacks import plan_of, stack

MODELS = {
    "a": {"image": "a:1", "image_pull_secrets": ["of-a"], "service_account": "a", "env": {"TOKEN": "hush"}},
    "b": {"image": "b:1"},
    "cold": {"groups": {"work": {"warm": 0}}},
}
PULLED = {"phase": "Succeeded", "containerStatuses": [{"state": {"terminated": {"exitCode": 0}}}]}
MISSING = {"phase": "Pending", "containerStatuses": [{"state": {"waiting": {"reason": "ErrImagePull"}}}]}


class Cluster:
    """Stands in for the API server and its watches."""

    def __init__(self):
        self.deployments, self.units, self.pods, self.refuses, self.changes = {}, {}, {}, None, 0
        self.restart()
        self.up(MODELS)

    def restart(self):
        self.rooms = WarmRooms(self, "prod", lambda: list(self.units.values()))
        for deployment in self.deployments.values():
            self.rooms.take_deployment(copy.deepcopy(deployment), True)
        for pod in self.pods.values():
            self.rooms.take_pod(pod, True)

    def up(self, models):
        file = stack(group={"warm": 1, "max": 2}, models=models, kubernetes={"pod_security": "restricted"})
        for one in render(plan_of(file)):
            metadata = one["metadata"]
            name = metadata["name"]
            if text := metadata.get("annotations", {}).get("daskstack/declaration"):
                self.units.setdefault(name, Unit(name, Declaration.from_json(text)))
            if "daskstack/room" in metadata.get("labels", {}):
                metadata["uid"] = f"uid of {name}"
                one["spec"]["replicas"] = self.deployments.get(name, one)["spec"]["replicas"]
                self.deployments[name] = one
                self.rooms.take_deployment(copy.deepcopy(one), True)
                if metadata["labels"]["daskstack/role"] == "warm":
                    self.room = one

    def put(self, pod):
        self.pods[pod["metadata"]["name"]] = pod
        self.rooms.take_pod(pod, True)

    def wake(self, model, second=0):
        name = f"prod-{model}-scheduler"
        self.units[name].replicas = 1
        labels = {"daskstack/role": "scheduler", "daskstack/unit": name}
        born = f"2026-01-01T00:00:{second:02}Z"
        self.put({"metadata": {"name": name, "labels": labels, "creationTimestamp": born}, "status": {}})

    def place(self, node):
        metadata = self.room["spec"]["template"]["metadata"] | {"name": "placeholder"}
        self.put({"metadata": metadata, "spec": {"nodeName": node} if node else {}, "status": {}})

    def tend(self, now=0):
        """The placeholders that are asked for."""
        asyncio.run(self.rooms.tend(now))
        return self.room["spec"]["replicas"]

    def pulls(self, now=0):
        self.tend(now)
        return {one["spec"]["containers"][0]["image"]: one for one in self.pods.values() if "kind" in one}

    async def call(self, method, path, body):
        assert (method, path) == ("POST", "pods")
        self.changes += 1
        if body["spec"]["containers"][0]["image"] == self.refuses:
            raise ApiError(403, "not from this registry")
        self.put(body)

    async def change(self, method, path, patch=None):
        name = path.split("/")[1]
        self.changes += 1
        if method == "DELETE":
            self.rooms.take_pod(self.pods.pop(name), False)
        else:
            self.deployments[name]["spec"] |= patch["spec"]


@pytest.fixture
def cluster():
    return Cluster()


def test_room_is_kept_only_while_an_awake_model_could_use_it(cluster):
    cluster.wake("cold")
    assert cluster.tend() == 0
    cluster.wake("a")
    cluster.wake("b")
    assert cluster.tend() == 1
    cluster.units["prod-a-work-worker"].replicas = 2
    assert cluster.tend() == 1
    cluster.units["prod-b-scheduler"].replicas = 0
    assert cluster.tend() == 0


def test_a_generation_beside_a_sleeping_model_keeps_room(cluster):
    for name in ("prod-a-scheduler", "prod-a-work-worker"):
        declaration = replace(cluster.units[name].declaration, generation="1f")
        cluster.units[f"{name}-1f"] = Unit(f"{name}-1f", declaration, replicas=1)
    assert cluster.tend() == 1


def test_placeholders_give_up_the_quota_that_any_worker_lacks(cluster):
    cluster.wake("a")
    assert cluster.tend() == 1
    worker = cluster.units["prod-cold-work-worker"]
    worker.replicas, worker.blocked = 1, Trouble("capacity", "FailedCreate", "exceeded quota")
    assert cluster.tend() == 0


def test_only_placeholders_with_a_node_count_as_room(cluster):
    cluster.wake("a")
    cluster.place(None)
    assert (cluster.rooms.scheduled(), cluster.pulls()) == ({}, {})
    cluster.place("node")
    assert cluster.rooms.scheduled() == {"main": 1}


def test_a_pull_has_the_workers_image_and_secrets_and_takes_no_room(cluster):
    cluster.wake("a")
    cluster.place("node")
    pod = cluster.pulls()["a:1"]
    spec, (container,) = pod["spec"], pod["spec"]["containers"]
    assert (spec["nodeName"], spec["imagePullSecrets"]) == ("node", [{"name": "of-a"}])
    assert (spec["serviceAccountName"], spec["automountServiceAccountToken"]) == ("a", False)
    assert container["command"][0] == "python" and "hush" not in str(pod) and "volumes" not in spec
    assert container["resources"]["requests"] == {"cpu": "0", "memory": "0"}
    assert spec["securityContext"]["runAsNonRoot"] and container["securityContext"]["capabilities"]
    assert pod["metadata"]["ownerReferences"][0]["uid"] == cluster.room["metadata"]["uid"]
    assert pod["metadata"]["labels"]["daskstack/role"] == "pull"


def test_pulls_follow_wakes_and_ups_and_a_new_controller_changes_nothing(cluster, caplog):
    cluster.wake("a", second=1)
    cluster.wake("b", second=2)
    cluster.place("node")
    assert list(cluster.pulls()) == list(cluster.pulls()) == ["b:1"]
    cluster.put(cluster.pulls()["b:1"] | {"status": MISSING})
    assert "cannot pull ahead: ErrImagePull" in caplog.text
    cluster.put(cluster.pulls()["a:1"] | {"status": PULLED})
    changes = cluster.changes
    cluster.restart()
    assert (cluster.tend(), cluster.changes) == (1, changes)
    cluster.up(MODELS | {"b": {"image": "b:2"}})
    assert list(cluster.pulls()) == ["a:1", "b:2"]
    cluster.units["prod-a-scheduler"].replicas = cluster.units["prod-b-scheduler"].replicas = 0
    assert cluster.pulls() == {}


def test_a_refused_pull_is_tried_again_later_and_stops_no_other(cluster, caplog):
    cluster.wake("a", second=2)
    cluster.wake("b", second=1)
    cluster.place("node")
    cluster.refuses = "a:1"
    assert cluster.pulls() == {} and "not from this registry" in caplog.text
    cluster.refuses = None
    cluster.put(cluster.pulls()["b:1"] | {"status": PULLED})
    assert list(cluster.pulls(RETRY_SECONDS - 1)) == ["b:1"]
    cluster.tend(RETRY_SECONDS)
    assert list(cluster.pulls(RETRY_SECONDS)) == ["b:1", "a:1"]


def test_an_edited_annotation_is_told_and_ignored(cluster, caplog):
    cluster.deployments["prod-a-work-worker"]["metadata"]["annotations"]["daskstack/warm"] = "many"
    cluster.restart()
    cluster.wake("a")
    assert cluster.tend() == 0 and "Keeping no room for prod-a-work-worker" in caplog.text
