"""What a paused Deployment runs, what old revisions leave behind, and the copies of a model's Deployments."""

import asyncio
import copy
import json
import math

from daskstack.controller.kubernetes import copies
from daskstack.controller.kubernetes.revisions import Revisions, revision_of
from daskstack.plan import StackPlan
from daskstack.plan.kubernetes.manifests import Manifests
from daskstack.plan.kubernetes.pod_spec import Mounts
from daskstack.protocol.constants import DECLARATION_ANNOTATION
from daskstack.protocol.units import Declaration
from daskstack.spec import StackSpec

UNIT, ADDRESS = "dev-model-cpu-worker", "tls://dev-model-scheduler.dask-dev.svc:8786"


def deployment(version, paused=False, model_revision="model"):
    theirs = {"THEIRS": {"secret": f"{UNIT}-env-file", "key": "key"}, "OURS": {"config": "token"}}
    spec = StackSpec(
        target="kubernetes",
        image=f"image:{version}",
        env=theirs,
        groups={"cpu": {"min": 1}},
        models={"model": {}},
    )
    plan = StackPlan("dev", "dev", spec)
    ours = {
        "name": "OURS",
        "valueFrom": {"secretKeyRef": {"name": f"{UNIT}-env-{version:08}", "key": "OURS"}},
    }
    (group,) = plan.groups("model", spec.models["model"])
    made = Manifests(plan).group(group, Mounts(f"code-{version}", "tls", {"OURS": ours}), model_revision)
    made["metadata"]["uid"], made["spec"]["paused"] = "uid", paused
    return made


def replica_set(version, replicas=0):
    made = copy.deepcopy(deployment(version))
    made["metadata"]["name"], made["spec"]["replicas"] = f"set-{version}", replicas
    made["metadata"]["annotations"]["deployment.kubernetes.io/revision"] = str(version)
    made["spec"]["template"]["metadata"]["labels"]["pod-template-hash"] = str(version)
    return made


class Cluster:
    def __init__(self, declared, *replica_sets):
        self.revisions, self._deleted = Revisions(self), []
        self.revisions.take_deployment(declared, True)
        for one in replica_sets:
            self.revisions.take_replica_set(one, True)

    async def change(self, method, path):
        self._deleted.append(path)
        if path.startswith("replicasets/"):
            self.revisions.take_replica_set({"metadata": {"name": path.partition("/")[2]}}, False)

    def tidied(self):
        asyncio.run(self.revisions.tidy(math.inf))
        return sorted(self._deleted)


def test_a_paused_deployment_runs_its_replica_set_even_at_zero_and_keeps_its_inputs():
    cluster = Cluster(deployment(2, paused=True), replica_set(1))
    assert cluster.revisions.running(UNIT).image == "image:1" and cluster.tidied() == []


def test_a_paused_deployment_is_blocked_only_as_its_replica_set_is():
    failing = {"status": {"conditions": [{"type": "ReplicaFailure", "status": "True", "message": "quota"}]}}
    assert Cluster(deployment(1, True), replica_set(1) | failing).revisions.failure(UNIT).detail == "quota"
    assert Cluster(deployment(1, True) | failing, replica_set(1)).revisions.failure(UNIT) is None
    assert Cluster(deployment(1) | failing).revisions.failure(UNIT).detail == "quota"


def test_an_old_revision_goes_with_its_own_inputs_and_never_with_the_users():
    cluster = Cluster(deployment(2), replica_set(1), replica_set(2))
    assert cluster.revisions.running(UNIT).image == "image:2" and not cluster.revisions.can_hold(UNIT)
    assert cluster.tidied() == ["configmaps/code-1", "replicasets/set-1", f"secrets/{UNIT}-env-00000001"]
    assert cluster.revisions.can_hold(UNIT)


def test_inputs_stay_while_a_copy_has_them():
    cluster = Cluster(deployment(2), replica_set(1), replica_set(2))
    cluster.revisions.take_deployment(copies.deployment(deployment(1), "x", ADDRESS, deployment(1)), True)
    assert cluster.tidied() == ["replicasets/set-1"]


def test_a_replica_set_with_pods_or_one_seen_before_its_template_stays():
    assert Cluster(deployment(2), replica_set(1, replicas=1), replica_set(2)).tidied() == []
    assert Cluster(deployment(1), replica_set(1), replica_set(2)).tidied() == []


def test_an_earlier_releases_deployment_is_never_held():
    assert not Cluster(deployment(1, model_revision=None), replica_set(1)).revisions.can_hold(UNIT)


def test_a_copy_dials_its_own_scheduler_shares_no_pod_and_keeps_no_minimum():
    source = deployment(1, paused=True)
    made = copies.deployment(source, "x", ADDRESS, source)
    text, labels = json.dumps(made["spec"]), made["spec"]["template"]["metadata"]["labels"]
    assert ADDRESS not in text and text.count("tls://dev-model-scheduler-x.dask-dev.svc:8786") == 2
    assert (
        labels["daskstack/unit"] == f"{UNIT}-x"
        and made["spec"]["selector"]["matchLabels"].items() <= labels.items()
    )
    assert "paused" not in made["spec"] and revision_of(made) == revision_of(source)
    assert Declaration.from_json(made["metadata"]["annotations"][DECLARATION_ANNOTATION]).shape.min == 0
    assert source == deployment(1, paused=True)
