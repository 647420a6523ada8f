"""The test bed's autoscaler decides as the real one does."""

import pytest

from tests.testbed.bed import POOL_LABEL
from tests.testbed.packing import Pool, pack

CPU = Pool("cpu", cpus=4, memory_gib=16, max_nodes=3)
GPU = Pool("gpu", taints=["nvidia.com/gpu=present:NoSchedule"], gpus=1)
UNSCHEDULABLE = {"conditions": [{"type": "PodScheduled", "status": "False", "reason": "Unschedulable"}]}


def pod(pool="cpu", requests=None, status=UNSCHEDULABLE, **spec):
    container = {"resources": {"requests": requests or {"cpu": "1500m", "memory": "1Gi"}}}
    spec = {"containers": [container], "nodeSelector": {POOL_LABEL: pool}, **spec}
    return {"metadata": {}, "spec": spec, "status": status}


def test_pods_fill_the_nodes_that_are_coming_before_more_are_added():
    packing = pack([CPU, GPU], {"coming": CPU}, [pod(nodeName="coming", status={}), *[pod()] * 7])
    assert packing.new_nodes == [CPU, CPU] and len(packing.triggers) == 4
    why = "1 max node group size reached, 1 node(s) didn't match Pod's node affinity/selector"
    assert [text for _, text in packing.refusals] == [why] * 2


@pytest.mark.parametrize(
    ("waiting", "new_nodes"),
    [
        (pod(priority=-10), [CPU]),
        (pod(priority=-11), []),
        (pod(status=UNSCHEDULABLE | {"nominatedNodeName": "other"}), []),
        (pod(status={}), []),
        (pod(requests={"memory": "16Gi"}), []),
        (pod("gpu", {"nvidia.com/gpu": "1"}), []),
        (
            pod(
                "gpu", {"nvidia.com/gpu": "1"}, tolerations=[{"key": "nvidia.com/gpu", "operator": "Exists"}]
            ),
            [GPU],
        ),
    ],
)
def test_which_pods_start_a_node(waiting, new_nodes):
    assert pack([CPU, GPU], {}, [waiting]).new_nodes == new_nodes
