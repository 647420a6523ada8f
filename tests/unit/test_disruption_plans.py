"""What pods are given against lost nodes, drains of nodes, quotas and full disks."""

import pytest

from daskstack.errors import SpecError
from daskstack.plan import StackPlan
from daskstack.plan.kubernetes.job import job_manifest
from daskstack.plan.kubernetes.objects import render
from daskstack.plan.review import review
from daskstack.protocol.quantities import GIB
from daskstack.protocol.units import Declaration
from daskstack.spec import StackSpec
from daskstack.spec.stack import MAX_GROUPS

UNREACHABLE, NOT_READY = "node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready"
CONTROLLER, SCHEDULER, WORKER = "dev-controller", "dev-m-scheduler", "dev-m-g-worker"


def plan(group=None, **keys):
    file = {"target": "kubernetes", "image": "model", "groups": {"g": group or {}}, "models": {"m": {}}}
    return StackPlan("dev", "dev", StackSpec.model_validate(file | keys))


def of_kind(stack, kind):
    return {one["metadata"]["name"]: one for one in render(stack) if one["kind"] == kind}


def pod(stack, name):
    return of_kind(stack, "Deployment")[name]["spec"]["template"]["spec"]


def template(**container):
    return {"pod_template": {"spec": {"containers": [container]}}}


def patience(spec):
    return {one.get("key"): one.get("tolerationSeconds") for one in spec["tolerations"]}


def job(stack, cores=1):
    scheduler = of_kind(stack, "Deployment")[SCHEDULER]
    scheduler["metadata"]["uid"] = "1"
    return job_manifest(scheduler, "job", [], cores, GIB, 10)["spec"]["template"]["spec"]


def test_pods_leave_a_lost_node_soon_but_a_job_does_not():
    stack = plan()
    assert patience(pod(stack, CONTROLLER)) == {UNREACHABLE: 10, NOT_READY: 30}
    assert patience(pod(stack, SCHEDULER)) == {UNREACHABLE: 10, NOT_READY: 30}
    assert patience(pod(stack, WORKER)) == {UNREACHABLE: 30, NOT_READY: 30}
    assert "tolerations" not in job(stack)


@pytest.mark.parametrize(
    ("theirs", "expected"),
    [
        ({"key": UNREACHABLE, "operator": "Exists"}, {UNREACHABLE: None, NOT_READY: 30}),
        ({"operator": "Exists"}, {None: None}),
        ({"operator": "Exists", "effect": "NoSchedule"}, {None: None, UNREACHABLE: 30, NOT_READY: 30}),
    ],
)
def test_the_users_own_tolerations_win(theirs, expected):
    from_template = {"pod_template": {"spec": {"containers": [{}], "tolerations": [theirs]}}}
    assert patience(pod(plan(tolerations=[theirs]), WORKER)) == expected
    assert patience(pod(plan(from_template), WORKER)) == expected


def test_a_service_drops_an_unready_pod_and_a_scheduler_is_ready_as_it_starts():
    assert not any("publishNotReadyAddresses" in one["spec"] for one in of_kind(plan(), "Service").values())
    assert "readinessProbe" not in pod(plan(), SCHEDULER)["containers"][0]


def test_any_number_of_models_has_two_budgets():
    budgets = of_kind(plan(models={f"m{n}": {} for n in range(30)}), "PodDisruptionBudget")
    assert {name: one["spec"]["maxUnavailable"] for name, one in budgets.items()} == {
        "dev-schedulers": 0,
        CONTROLLER: 1,
    }
    assert "daskstack/busy" in budgets["dev-schedulers"]["spec"]["selector"]["matchLabels"]
    assert of_kind(plan(kubernetes={"disruption_budgets": False}), "PodDisruptionBudget") == {}


def test_a_priority_class_is_made_only_where_the_deployer_may():
    assert of_kind(plan(), "PriorityClass") == {} and "priorityClassName" not in pod(plan(), SCHEDULER)
    on_gke = plan({"pool": "system"}, target="gke", gke={"project": "acme-ml", "location": "us-central1-a"})
    asked = plan(kubernetes={"create_priority_class": True, "namespace": "other"})
    names = []
    for stack in (on_gke, asked):
        ((name, made),) = of_kind(stack, "PriorityClass").items()
        assert made["preemptionPolicy"] == "Never" and "namespace" not in made["metadata"]
        classes = [pod(stack, unit).get("priorityClassName") for unit in (CONTROLLER, SCHEDULER, WORKER)]
        assert classes == [name, name, None]
        names.append(name)
    assert names[0] != names[1]
    assert pod(plan(scheduler={"priority_class": "high"}), SCHEDULER)["priorityClassName"] == "high"


def test_a_cpu_limit_reaches_the_scheduler_the_controller_and_jobs():
    def limit(spec):
        return spec["containers"][0]["resources"]["limits"].get("cpu")

    free, held = plan(), plan(scheduler={"cpu_limit": 2}, controller={"cpu_limit": "500m"})
    assert [limit(pod(free, SCHEDULER)), limit(pod(free, CONTROLLER)), limit(job(free))] == [None] * 3
    assert [limit(pod(held, SCHEDULER)), limit(pod(held, CONTROLLER))] == ["2", "500m"]
    assert [limit(job(held)), limit(job(held, cores=3))] == ["2", "3"]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (
            {"controller": {"cpu": 1, "cpu_limit": "500m"}},
            r"controller.cpu_limit: cpu_limit \(0.5\) is below",
        ),
        ({"scheduler": {"cpu_limit": 1}, "models": {"m": {"scheduler": {"cpu": 2}}}}, "models.m.scheduler"),
        ({"group": {"disk": 50}}, "groups.g.disk: 50 is 50 bytes"),
        ({"group": {"disk": "9Pi"}}, "more disk than any node has"),
    ],
)
def test_a_size_that_cannot_work_is_refused(keys, message):
    with pytest.raises(SpecError, match=message):
        plan(**keys)


OWN_DISK = {"requests": {"ephemeral-storage": "1Gi"}, "limits": {"ephemeral-storage": "20Gi"}}
MOUNTS = [{"name": "ssd", "mountPath": "/ssd"}]


@pytest.mark.parametrize(
    ("group", "request_and_limit", "disk", "spill"),
    [
        ({}, [None, None], None, None),
        ({"disk": "10Gi"}, ["10Gi", "10Gi"], 10, 8),
        ({"disk": "10Gi", "worker": "cuda", "gpus": 2}, ["10Gi", "10Gi"], 10, 4),
        ({"disk": "10Gi", "dask_config": {"distributed.worker.memory.max_spill": GIB}}, ["10Gi"] * 2, 10, 1),
        (template(resources=OWN_DISK), ["1Gi", "20Gi"], 20, 16),
        (template(resources=OWN_DISK, volumeMounts=MOUNTS), ["1Gi", "20Gi"], 20, None),
        (template(resources=OWN_DISK) | {"disk": "10Gi"}, ["10Gi", "10Gi"], 10, 8),
    ],
)
def test_disk_requests_storage_and_bounds_each_processs_spills(group, request_and_limit, disk, spill):
    deployment = of_kind(plan(group), "Deployment")[WORKER]
    worker = deployment["spec"]["template"]["spec"]["containers"][0]
    sizes = [worker["resources"][kind].get("ephemeral-storage") for kind in ("requests", "limits")]
    env = {one["name"]: one.get("value") for one in worker["env"]}
    shape = Declaration.from_json(deployment["metadata"]["annotations"]["daskstack/declaration"]).shape
    assert (sizes, shape.disk) == (request_and_limit, disk and disk * GIB)
    assert env.get("DASK_DISTRIBUTED__WORKER__MEMORY__MAX_SPILL") == (spill and str(spill * GIB))


def test_past_the_tested_workers_a_max_is_warned_of_and_a_min_is_refused():
    assert review(plan({"min": 2000, "max": 2000})) == []
    (warning,) = review(plan({"max": 501, "worker": "cuda", "gpus": 4}))
    assert str(warning).startswith("models.m: the max of its groups adds up to 2,004 Dask workers")
    with pytest.raises(SpecError, match=r"the min of its groups adds up to 2,002 .* may have 2,000"):
        review(plan(groups={name: {"min": 1001, "max": 1001} for name in "ab"}))


def test_too_many_groups_are_refused_before_any_is_planned(monkeypatch):
    monkeypatch.delattr(StackSpec, "groups_of")
    many = {f"n{number}": {} for number in range(1500)}
    with pytest.raises(SpecError, match=f"2,250,000 groups in all, and the limit is {MAX_GROUPS:,}"):
        plan(groups=many, models=many)
