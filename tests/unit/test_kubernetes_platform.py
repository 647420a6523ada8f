"""The Kubernetes platform, against an API that lists and streams what a test puts in it."""

import asyncio
import json
from dataclasses import replace

import pytest

from daskstack.controller.kubernetes import pod_status
from daskstack.controller.kubernetes.api import ApiError
from daskstack.controller.kubernetes.platform import KubernetesPlatform
from daskstack.protocol.constants import DECLARATION_ANNOTATION, UNIT_LABEL
from daskstack.protocol.units import EVICTED, Declaration, Price, Shape

EVICTION = {"phase": "Failed", "reason": "Evicted", "message": "The node was low on resource: memory."}


def deployment(replicas):
    declaration = Declaration.of_group("model", Shape("cpu", max=2000)).to_json()
    return {
        "metadata": {"name": "cpu", "annotations": {DECLARATION_ANNOTATION: declaration}},
        "spec": {"replicas": replicas, "template": {}},
    }


def pod(name, **status):
    return {
        "metadata": {"name": name, "labels": {UNIT_LABEL: "cpu"}},
        "status": status or {"phase": "Running"},
    }


class Cluster:
    def __init__(self):
        self.changes, self._streams = [], {}
        # Paths that fail once.
        self.failing = set()
        self.most_at_once = self._under_way = 0
        self.platform = KubernetesPlatform(self, "dev")

    @property
    def unit(self):
        return self.platform.units("model")[0]

    async def start(self):
        await self.platform.start()
        self._watching = asyncio.create_task(self.platform.watch())
        while len(self._streams) < 4:
            await asyncio.sleep(0)

    def put(self, kind, item, event="MODIFIED"):
        item["metadata"]["resourceVersion"] = "1"
        self._streams[kind](json.dumps({"type": event, "object": item}).encode() + b"\n")

    async def call(self, method, path, query=None, stream=None):
        if stream:
            self._streams[path] = stream
            await asyncio.Event().wait()
        return json.dumps({"items": [], "metadata": {"resourceVersion": "1"}})

    async def change(self, method, path, patch=None, query=None):
        self._under_way += 1
        self.most_at_once = max(self.most_at_once, self._under_way)
        await asyncio.sleep(0)
        self._under_way -= 1
        if path in self.failing:
            self.failing.remove(path)
            raise ApiError(429, "too many requests")
        self.changes.append((method, path, query or patch))


@pytest.fixture
def run():
    async def watch(scenario):
        cluster = Cluster()
        await cluster.start()
        await scenario(cluster)

    return lambda scenario: asyncio.run(watch(scenario))


def test_a_frozen_pod_is_deleted_once_with_the_shortest_grace_period(run):
    async def scenario(cluster):
        cluster.put("deployments", deployment(1))
        cluster.put("pods", pod("frozen"))
        for _ in range(2):
            await cluster.platform.kill(cluster.unit, ["frozen"])
        assert cluster.changes == [("DELETE", "pods/frozen", {"gracePeriodSeconds": 1})]

    run(scenario)


def test_an_evicted_pod_becomes_an_ending_in_one_change_and_only_the_latest_are_kept(run):
    async def scenario(cluster):
        cluster.put("deployments", deployment(1))
        cluster.put("pods", pod("first"))
        seen = []
        cluster.platform.on_change = lambda _: seen.append((cluster.unit.instances, cluster.unit.endings))
        cluster.put("pods", pod("first", **EVICTION))
        [(instances, [ending])] = seen
        assert (instances, ending.instance, ending.reason) == ([], "first", EVICTED)

        cluster.put("pods", pod("first", **EVICTION), "DELETED")
        cluster.put("deployments", deployment(2))
        assert cluster.unit.endings == [ending]

        for number in range(60):
            cluster.put("pods", pod(str(number)))
            cluster.put("pods", pod(str(number), **EVICTION))
        assert [one.instance for one in cluster.unit.endings] == list(map(str, range(10, 60)))

    run(scenario)


def cost(value):
    return {"metadata": {"annotations": {"controller.kubernetes.io/pod-deletion-cost": value}}}


def test_a_large_scale_down_marks_a_few_pods_at_a_time_and_each_only_once_though_a_call_fails(run):
    async def scenario(cluster):
        names = [f"{number:04}" for number in range(2000)]
        cluster.put("deployments", deployment(2000))
        for name in names:
            cluster.put("pods", pod(name, phase="Pending"))
        cluster.failing = {"pods/1000"}
        with pytest.raises(ApiError):
            await cluster.platform.resize(cluster.unit, 200, set(names[200:]))
        assert len(cluster.changes) < 810 and cluster.unit.replicas == 2000
        await cluster.platform.resize(cluster.unit, 200, set(names[200:]))
        *marks, scale = cluster.changes
        assert sorted(marks) == [("PATCH", f"pods/{name}", cost("-1000000")) for name in names[200:]]
        assert scale == ("PATCH", "deployments/cpu/scale", {"spec": {"replicas": 200}})
        assert cluster.most_at_once == 8

    run(scenario)


def test_a_pod_that_outlived_its_mark_loses_it_before_the_next_scale_down(run):
    async def scenario(cluster):
        cluster.put("deployments", deployment(2))
        kept = pod("kept", phase="Pending")
        kept["metadata"] |= cost("-1000000")["metadata"]
        cluster.put("pods", kept)
        cluster.put("pods", pod("drained", phase="Pending"))
        await cluster.platform.resize(cluster.unit, 1, {"drained"})
        assert cluster.changes[:2] == [
            ("PATCH", "pods/kept", cost(None)),
            ("PATCH", "pods/drained", cost("-1000000")),
        ]

    run(scenario)


def test_an_event_costs_one_pods_work_and_one_that_changes_nothing_is_not_passed_on(run, monkeypatch):
    async def scenario(cluster):
        explain, explained, changes = pod_status.explain, [], []
        monkeypatch.setattr(pod_status, "explain", lambda *both: explained.append(both) or explain(*both))
        cluster.put("deployments", deployment(100))
        cluster.platform.on_change = changes.append
        for number in [*range(100), *range(100)]:
            cluster.put("pods", pod(str(number)))
        assert (len(explained), len(changes), len(cluster.unit.instances)) == (200, 100, 100)

    run(scenario)


def test_a_pod_has_the_size_and_the_present_price_of_its_own_replica_set(run):
    def replica_set(name, gpus, usd):
        declared = replace(Declaration.of_group("model", Shape("cpu", gpus=gpus)), price=Price(usd))
        annotations = {DECLARATION_ANNOTATION: declared.to_json()}
        metadata = {"name": name, "labels": {UNIT_LABEL: "cpu"}, "annotations": annotations}
        return deployment(1) | {"metadata": metadata}

    async def scenario(cluster):
        def lives():
            taken = cluster.platform.lives.take()
            return {one.instance: (one.size.gpus, one.hourly_usd, bool(one.span.ended)) for one in taken}

        cluster.put("replicasets", replica_set("old", 1, 2))
        for name in ("old", "new"):
            made = pod(name, phase="Running", startTime="2020-01-01T00:00:00Z")
            made["metadata"]["ownerReferences"] = [{"kind": "ReplicaSet", "name": name}]
            cluster.put("pods", made)
        cluster.put("replicasets", replica_set("new", 4, 8))
        assert lives() == {"old": (1, 2, False), "new": (4, 8, False)}
        cluster.put("replicasets", replica_set("new", 4, 9))
        cluster.put("replicasets", replica_set("old", 1, 2), "DELETED")
        cluster.put("pods", {"metadata": {"name": "old"}}, "DELETED")
        assert lives() == {"old": (1, 2, True), "new": (4, 9, False)}
        assert lives().keys() == {"new"}

    run(scenario)
