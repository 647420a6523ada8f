"""A pool at zero nodes, and an image that no node holds."""

import functools
import logging
from pathlib import Path

import pytest

from tests.support.waiting import until
from tests.testbed.autoscaler import Autoscaler, Pool
from tests.testbed.registry import Registry

# A user hears of a step only once it has lasted a few seconds.
POOL = Pool("cold", cpus=4, max_nodes=1, ready_seconds=8, empty_seconds=2)
PULL_SECONDS = 6


@pytest.fixture(scope="module")
def autoscaler(testbed):
    with Autoscaler(testbed, [POOL]) as running:
        yield running


@pytest.fixture(scope="module")
def registry(testbed):
    with Registry(testbed, PULL_SECONDS) as running:
        yield running


@pytest.fixture(scope="module")
def image(registry):
    return registry.push("cold")


@pytest.fixture(scope="module")
def stack(autoscaler, image, module_workspace, cluster, module_namespace):
    """Only its workers are cold. Its scheduler has a node and an image already."""
    group = {"pool": POOL.name, "image": image, "cpu": 3, "memory": "1Gi", "max": 1, "idle_timeout": "1s"}
    file = cluster.stack(module_namespace, groups={"cold": group}, models={"cold": {}})
    file["pools"][POOL.name] = {}
    file["scheduler"]["idle_timeout"] = "1s"
    module_workspace.up(file)
    return module_workspace


def test_a_job_gets_a_new_node_and_a_pull_and_their_time_outlives_the_controller(
    stack, autoscaler, registry, image, testbed, caplog, module_namespace
):
    assert not autoscaler.lives
    with stack.connect() as client, caplog.at_level(logging.WARNING, "daskstack"):
        futures = client.map(lambda n: (n * n, Path("/image").read_text()), range(5))
        assert client.gather(futures) == [(n * n, image) for n in range(5)]
        (node,) = autoscaler.nodes()
        assert node.name in testbed.kubectl("get", "pods", "--all-namespaces", "--output=wide")
    assert [pull.image for pull in registry.pulls] == [image]
    assert "pod triggered scale-up: [{cold 0->1 (max: 1)}]" in caplog.text
    assert f'Pulling image "{image}"' in caplog.text
    until(lambda: not autoscaler.nodes(), "the empty node to go")
    assert autoscaler.lives == [node] and node.name not in testbed.kubectl("get", "nodes")

    kubectl = functools.partial(testbed.kubectl, f"--namespace={module_namespace}")
    until(
        lambda: not kubectl("get", "pods", "-l", "daskstack/model=cold", "-o", "name"), "the model to sleep"
    )
    stored = functools.partial(kubectl, "get", "configmap", "dev-cold-scheduler-memory", "-o", "json")
    until(lambda: "lambda" in stored("--ignore-not-found"), "the task's timing to be stored")
    kubectl("delete", "pods", "-l", "daskstack/role=controller", "--grace-period=1")
    with stack.connect() as client:
        usual = until(lambda: client.cluster.groups()["cold"]["start_seconds"], "the group's first report")
    assert usual >= POOL.ready_seconds + PULL_SECONDS and autoscaler.lives == [node]
