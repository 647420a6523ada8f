"""Growing, shrinking and healing on real pods."""

import json
import logging
import os
import re
import time

import pytest
from distributed import Event

import daskstack
from tests.support import tasks
from tests.support.cluster import epoch
from tests.support.sharing import check_that_a_borrowed_worker_comes_back
from tests.support.tasks import scale_and_wait
from tests.support.waiting import until, until_equal

GROUPS = {
    "cpu": {"pool": "cpu", "memory": "1Gi", "max": 4, "idle_timeout": "10m"},
    "highmem": {"pool": "highmem", "memory": "100Gi", "max": 2, "idle_timeout": "10m"},
    # The test bed has four GPUs.
    "gpu": {"pool": "gpu", "memory": "1Gi", "gpus": 2, "threads": 1, "max": 2, "idle_timeout": "1h"},
    "late": {"pool": "late", "cpu": 20, "memory": "1Gi", "max": 6},
    "missing": {"image": "localhost:9/no-such-image:1", "start_timeout": "8s", "pool": "cpu"},
    "misnamed": {"image": "localhost:9/UPPER:1", "pool": "cpu"},
    "huge": {"memory": "32Ti", "start_timeout": "5s"},
    "crashing": {"worker_args": ["--worker-class", "no_such_module.Worker"], "pool": "cpu"},
}
# Ready once a file exists in it.
SIDECAR = {
    "name": "sidecar",
    "args": ["python", "-c", "import time; time.sleep(3600)"],
    "readinessProbe": {"exec": {"command": ["sh", "-c", "test -e /tmp/ready"]}, "periodSeconds": 1},
}
MODELS = {
    **{
        name: {"groups": ["cpu", "highmem"]}
        for name in ("shrink", "holder", "delayed", "deleted", "heal", "outage", "roll")
    },
    **{name: {"groups": ["gpu"]} for name in ("first", "second")},
    "nodes": {"groups": ["late"]},
    "broken": {"groups": ["cpu", "missing", "misnamed", "huge", "crashing"]},
    "sidecar": {"groups": {"cpu": {"pod_template": {"spec": {"containers": [{"name": "dask"}, SIDECAR]}}}}},
    "small": {"groups": {"cpu": {"memory": "300Mi"}}},
}


@pytest.fixture(scope="module")
def stack(module_workspace, cluster, module_namespace):
    SIDECAR["image"] = cluster.image
    file = cluster.stack(module_namespace, groups=GROUPS, models=MODELS)
    file["pools"]["late"] = {}
    file["scheduler"]["idle_timeout"] = "1s"
    module_workspace.up(file)
    module_workspace.file = file
    return module_workspace


@pytest.fixture
def kubectl(cluster, module_namespace):
    return lambda *arguments, **options: cluster.kubectl(module_namespace, *arguments, **options)


@pytest.fixture
def pods(cluster, module_namespace):
    return lambda model, group: set(
        cluster.get(module_namespace, "pods", f"daskstack/model={model},daskstack/group={group}")
    )


def test_shrinking_one_group_keeps_the_others_pods(stack, pods):
    with stack.connect("shrink") as client:
        scale_and_wait(client, 2, "highmem")
        scale_and_wait(client, 4)
        cpu, highmem = pods("shrink", "cpu"), pods("shrink", "highmem")
        values = client.scatter(list(range(40)))
        client.cluster.scale(1)
        until(lambda: len(pods("shrink", "cpu")) == 1, "three pods to go")
        assert pods("shrink", "cpu") < cpu and pods("shrink", "highmem") == highmem
        assert client.gather(values) == list(range(40))


def test_scattered_values_survive_and_the_last_holder_stays(stack, pods, caplog):
    with stack.connect("holder") as client, caplog.at_level(logging.WARNING, "daskstack"):
        scale_and_wait(client, 4)
        values = client.scatter(list(range(600)))
        client.cluster.scale(1)
        until(lambda: len(pods("holder", "cpu")) == 1, "one pod to be left")
        client.cluster.scale(0)
        until(lambda: "of results are still wanted" in caplog.text, "the caller to be told")
        assert client.gather(values) == list(range(600))
        del values
        until(lambda: not pods("holder", "cpu"), "the last pod to go with its results")


def test_a_drained_pod_takes_no_work_while_its_deletion_is_delayed(stack, pods, kubectl, module_namespace):
    role = json.loads(kubectl("get", "role", "dev-controller", "-o", "json"))
    watching_only = [rule | {"verbs": ["list", "watch"]} for rule in role["rules"]]

    def set_rules(rules):
        kubectl("patch", "role", "dev-controller", "--type=merge", "-p", json.dumps({"rules": rules}))

    def may_scale():
        account = f"--as=system:serviceaccount:{module_namespace}:dev-controller"
        return kubectl("auth", "can-i", "patch", "pods", account, check=False).strip() == "yes"

    with stack.connect("delayed") as client:
        scale_and_wait(client, 2)
        set_rules(watching_only)
        try:
            until(lambda: not may_scale(), "the controller to lose its rights")
            client.cluster.scale(1)
            until_equal(lambda: client.cluster.groups()["cpu"]["draining"], 1)
            ran_on = {
                pod
                for _ in range(20)
                for pod in client.gather(client.map(tasks.instance, range(20), pure=False))
            }
            assert len(ran_on) == 1 and len(pods("delayed", "cpu")) == 2
        finally:
            set_rules(role["rules"])
        until_equal(lambda: pods("delayed", "cpu"), ran_on)


def test_a_pod_that_stays_unready_does_not_keep_a_drained_one_running(stack, pods, kubectl):
    with stack.connect("sidecar") as client:
        scale_and_wait(client, 2)
        (kept_address, kept), (_, drained) = tasks.instances(client, "cpu").items()
        touch = ("exec", drained, "--container=sidecar", "--", "sh", "-c", ": > /tmp/ready && echo done")
        until(lambda: kubectl(*touch, check=False), "the sidecar to start")
        kubectl("wait", f"pod/{drained}", "--for=condition=Ready")
        value = client.scatter("keeps its worker", workers=[kept_address])
        client.cluster.scale(1)
        until_equal(lambda: pods("sidecar", "cpu"), {kept})
        assert value.result() == "keeps its worker"


def test_a_deleted_pod_hands_over_its_value_and_no_task_is_blamed(stack, pods, kubectl):
    with stack.connect("deleted") as client:
        scale_and_wait(client, 1)
        (first,) = pods("deleted", "cpu")
        value, gate = client.scatter("irreplaceable"), Event()
        backlog = client.map(tasks.blocked, [gate] * 20, range(20), resources={"MEMORY": 1})
        until(
            lambda: any(client.run(lambda dask_worker: len(dask_worker.state.executing)).values()), "a task"
        )
        holder = set(client.who_has([value])[value.key])
        kubectl("delete", "pod", first, "--wait=false")
        until(lambda: set(client.who_has([value])[value.key]) - holder, "the value to reach the successor")
        gate.set()
        # The one that was running finished where it was.
        assert [name[-5:] for name in client.gather(backlog)].count(first[-5:]) == 1
        until(lambda: first not in pods("deleted", "cpu"), "the pod to end well within its grace period")
        assert value.result() == "irreplaceable"
        assert (
            client.run_on_scheduler(
                lambda dask_scheduler: sum(t.suspicious for t in dask_scheduler.tasks.values())
            )
            == 0
        )


def test_workers_arrive_with_late_nodes_and_lost_pods_without_a_second_request(stack, pods, kubectl, testbed):
    labels = {"cloud.google.com/gke-nodepool": "late"}
    with stack.connect("nodes") as client:
        try:
            client.cluster.scale(2)
            until(
                lambda: "Unschedulable" in client.cluster.groups()["late"]["reason"],
                "pods to wait for a node",
            )
            client.cluster.scale(4)
            testbed.add_node("late1", labels=labels)
            until_equal(lambda: tasks.running(client)["late"], 3)
            client.cluster.scale(6)
            kubectl("delete", "pod", min(tasks.instances(client, "late").values()), "--force")
            testbed.add_node("late2", labels=labels)
            until_equal(lambda: (tasks.running(client)["late"], len(pods("nodes", "late"))), (6, 6))
        finally:
            client.cluster.scale(0)
            for node in ("late1", "late2"):
                if node in testbed.kubectl("get", "nodes"):
                    testbed.remove_node(node)


def test_models_share_what_the_cluster_turns_out_to_grant(stack, caplog, testbed):
    check_that_a_borrowed_worker_comes_back(stack, caplog, "the pool gpu (4 GPUs)")


def test_a_waiting_caller_gets_the_pods_own_reason(stack, pods, caplog):
    reasons = {
        "missing": "ErrImagePull|ImagePullBackOff",
        "misnamed": "InvalidImageName",
        "huge": "Unschedulable.*Insufficient memory",
        "crashing": "(?s)CrashLoopBackOff.*No module named 'no_such_module'",
    }
    with stack.connect("broken") as client, caplog.at_level(logging.WARNING, "daskstack"):
        futures = {group: client.submit(abs, -1, workers=[group]) for group in reasons}
        for group, reason in reasons.items():
            with pytest.raises(daskstack.WorkerStartError, match=reason):
                futures[group].result()
        assert re.search(
            r"huge: 0 of 1 workers, 1 task waiting: waiting for a node, .*Unschedulable", caplog.text
        )
        until(lambda: not any(pods("broken", group) for group in reasons), "the broken pods to go")


def test_an_out_of_memory_kill_is_reported_with_the_limit(stack):
    with (
        stack.connect("small") as client,
        pytest.raises(daskstack.OutOfMemoryError, match="limit is 300.00 MiB"),
    ):
        client.submit(lambda: len(b"x" * 2**30)).result()
    assert "small: `cpu` ran out of memory at 300Mi" in stack.cli("usage", "dev").stdout


def test_workers_rejoin_a_new_scheduler_without_a_restart(stack, cluster, module_namespace, kubectl):
    with stack.connect("heal") as client:
        scale_and_wait(client, 1)
        pod = client.submit(tasks.instance).result()
        for _ in range(3):
            lost = client.submit(time.sleep, 600, pure=False)
            kubectl("delete", "pod", "-l", "daskstack/model=heal,daskstack/role=scheduler")
            until(lost.cancelled, "the client to notice")
            until_equal(lambda: client.status, "running")
            assert client.submit(tasks.instance, pure=False).result() == pod
        assert (
            cluster.get(module_namespace, "pods")[pod]["status"]["containerStatuses"][0]["restartCount"] == 0
        )


def test_an_api_outage_and_a_killed_controller_only_delay_scaling(
    stack, testbed, kubectl, cluster, module_namespace
):
    with stack.connect("outage") as client:
        assert client.submit(tasks.group).result() == "cpu"
        testbed.stop_api_server()
        try:
            needs_scaling = client.submit(tasks.group, workers=["highmem"])
            assert client.submit(os.getpid, pure=False).result()
        finally:
            testbed.start_api_server()
        assert needs_scaling.result() == "highmem"
        kubectl("delete", "pod", "-l", "daskstack/role=controller", "--force")
        scale_and_wait(client, 2)
        # Nor do they cost any usage, or count any twice.
        workers = cluster.get(module_namespace, "pods", "daskstack/model=outage,daskstack/role=worker")
        starts = [epoch(pod["status"]["startTime"]) for pod in workers.values()]
        before, rows = time.time(), json.loads(stack.cli("usage", "dev", "--json").stdout)["rows"]
        (counted,) = (row["worker_hours"] * 3600 for row in rows if row["model"] == "outage")
        assert sum(before - one for one in starts) < counted < sum(time.time() - one for one in starts)


def test_a_new_worker_image_waits_for_the_job_and_loses_no_value(stack, cluster, pods):
    with stack.connect("roll") as client:
        scale_and_wait(client, 2)
        old, values = pods("roll", "cpu"), client.scatter(list(range(50)))
        stack.file["models"]["roll"] = {"groups": {"cpu": {"image": cluster.image_v2}, "highmem": {}}}
        stack.up(stack.file)
        assert client.gather(values) == list(range(50)) and pods("roll", "cpu") == old
    until(lambda: not old & pods("roll", "cpu"), "the old pods to go")
