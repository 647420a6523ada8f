"""`warm`, on a pool at zero nodes and with an image that no node holds."""

import os
from pathlib import Path

import pytest

from tests.support.waiting import until, until_equal
from tests.testbed.autoscaler import Autoscaler, Pool
from tests.testbed.images import PAUSE
from tests.testbed.registry import Registry

POOL = Pool("warm", taints=["nvidia.com/gpu=present:NoSchedule"], gpus=1, max_nodes=2, ready_seconds=0)


@pytest.fixture(scope="module")
def autoscaler(testbed):
    with Autoscaler(testbed, [POOL]) as running:
        yield running


@pytest.fixture(scope="module")
def registry(testbed):
    with Registry(testbed, pull_seconds=0) as running:
        yield running


def test_models_share_room_that_has_their_image_until_they_sleep(
    autoscaler, registry, workspace, cluster, namespace
):
    def pods(role):
        return list(cluster.get(namespace, "pods", f"daskstack/role={role}").values())

    def warm_nodes():
        return [pod["spec"]["nodeName"] for pod in pods("warm") if pod["status"]["phase"] == "Running"]

    def pulled():
        done = (pod["spec"] for pod in pods("pull") if pod["status"]["phase"] == "Succeeded")
        return [(spec["nodeName"], spec["containers"][0]["image"]) for spec in done]

    image = registry.push("warm")
    group = {"pool": POOL.name, "image": image, "memory": "1Gi", "gpus": 1, "max": 2, "warm": 1}
    models = {"sound": {}, "broken": {"groups": {"gpu": {"image": f"{image}-missing"}}}}
    file = cluster.stack(namespace, groups={"gpu": group}, models=models)
    file["pools"][POOL.name] = {}
    file["scheduler"]["idle_timeout"] = "1s"
    file["kubernetes"] |= {"pod_security": "restricted", "placeholder_image": PAUSE}
    workspace.up(file)
    assert not (pods("warm") or autoscaler.lives)

    with workspace.connect("broken"):
        (first,) = until(warm_nodes, "a placeholder to run")
        until(lambda: "cannot pull ahead" in workspace.cli("logs", "dev").stdout, "word of the missing image")
        with workspace.connect("sound") as client:
            until_equal(pulled, [(first, image)])
            assert [pull.image for pull in registry.pulls] == [image]
            (placeholder,) = pods("warm")
            assert not pods("worker")

            task = client.submit(lambda: (Path("/image").read_text(), os.getuid()), resources={"GPU": 1})
            assert task.result() == (image, 1001)
            assert [pod["spec"]["nodeName"] for pod in pods("worker")] == [first]
            preempted = cluster.kubectl(namespace, "get", "events", "--field-selector=reason=Preempted")
            assert placeholder["metadata"]["name"] in preempted

            (second,) = until(warm_nodes, "the placeholder to come back")
            assert second != first
            until_equal(pulled, [(second, image)])
    until(lambda: not pods("warm") + pods("pull"), "the room to go with the last awake model")
