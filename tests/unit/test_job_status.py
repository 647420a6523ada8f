"""What a Kubernetes Job and its pods say of a job, also in ways that a real cluster does not show on cue."""

import asyncio
import time
from dataclasses import replace

import pytest

from daskstack.controller.kubernetes import job_status
from daskstack.controller.kubernetes.job_status import FAILING_SECONDS, WAITING_SECONDS, JobView
from daskstack.controller.kubernetes.revisions import UNUSED_SECONDS, Revisions, inputs_of
from daskstack.plan.kubernetes.entrypoint_probe import VERDICT
from daskstack.plan.kubernetes.job import job_manifest as direct_manifest
from daskstack.protocol.constants import JOB_STARTED
from daskstack.protocol.job_manifest import job_manifest, pod_with_gpus
from daskstack.protocol.job_records import JobRecord
from daskstack.protocol.stamped_lines import format_second
from daskstack.protocol.units import Trouble
from tests.unit.fake_jobs import NOW, spec_of
from tests.unit.test_entrypoints import deployments, stack

QUOTA = 'pods "a" is forbidden: exceeded quota: q, requested: {}, used: cpu=1, limited: cpu=2,memory=4Gi'
LOST = [
    {"type": "Ready", "status": "False", "lastTransitionTime": format_second(NOW + 5)},
    {"type": "ContainersReady", "status": "True"},
]


def pod(name="a-1", *, phase="Running", state=None, deleted=None, **status):
    metadata = {"name": name, "creationTimestamp": format_second(NOW + int(name[-1]))}
    metadata |= {"deletionTimestamp": format_second(deleted)} if deleted else {}
    container = {"name": "dask", "state": state or {"running": {"startedAt": format_second(NOW + 2)}}}
    status |= {"phase": phase, "containerStatuses": [container]}
    return {"metadata": metadata, "spec": {"nodeName": "n1"}, "status": status}


def ended(code, name="a-1", why="Error", message=JOB_STARTED, **keys):
    times = {"startedAt": format_second(NOW + 2), "finishedAt": format_second(NOW + 9)}
    state = {"terminated": {"exitCode": code, "reason": why, "message": message, **times}}
    return pod(name, state=state, **{"phase": "Failed" if code else "Succeeded"} | keys)


def waiting(reason, message=""):
    return pod(phase="Pending", state={"waiting": {"reason": reason, "message": message}})


def view(*pods, verdict=None, why="BackoffLimitExceeded", refusal="", **counts):
    conditions = [
        {"type": verdict, "status": "True", "reason": why, "lastTransitionTime": format_second(NOW + 10)}
    ]
    job = {"spec": {}, "status": {"conditions": conditions if verdict else None, **counts}}
    by_name = {one["metadata"]["name"]: one for one in pods}
    return JobView(job, decided=job_status.verdict(job), pods=by_name, refusal=refusal)


def observe(*views, after=20, event=None, **keys):
    record = JobRecord("a", spec_of(**keys), NOW)
    for one in views:
        record = job_status.observe(record, one, lambda pod: event, NOW + after)
    return record


@pytest.mark.parametrize(
    ("last", "status", "words"),
    [
        (ended(137, why="OOMKilled"), 137, "out of memory at 2Gi. Give it more with --memory"),
        (ended(137, reason="Evicted", message="x"), 137, "it was evicted"),
        (ended(139), 139, "ended by SIGSEGV"),
        (ended(143, deleted=NOW + 9), 143, "its pod was deleted"),
        (ended(143, reason="Terminated"), 143, "lost with its node (the node n1 was shut down)"),
        (ended(137, why="ContainerStatusUnknown"), None, "without a status"),
        (ended(137, message=VERDICT), 137, "runs a program of its own, and not the command"),
        (ended(2, message="usage: serve"), 2, "`entrypoint: []`"),
        (ended(128, why="StartError", message="no python"), 128, "could not start: no python"),
        (pod(deleted=NOW + 15, conditions=LOST), None, "lost with its node (the node n1 stopped answering)"),
    ],
)
def test_a_failed_job_says_why(last, status, words):
    record = observe(view(last, verdict="FailureTarget", failed=1))
    assert (record.state, record.exit_status, len(record.attempts)) == ("failed", status, 1)
    assert words in record.reason and record.attempts[0].reason == record.reason


def test_an_eviction_has_the_kubelets_words():
    evicted = ended(137, reason="Evicted")
    evicted["status"]["message"] = "The node was low on resource: memory."
    assert observe(view(evicted, verdict="Failed")).reason == (
        "it was evicted (The node was low on resource: memory). Give it more with --memory."
    )


def test_success_needs_the_jobs_verdict_and_the_launchers_word():
    assert not observe(view(ended(0))).is_finished
    record = observe(view(ended(0), verdict="Complete", succeeded=1))
    assert (record.state, record.exit_status, record.reason, record.ended) == ("succeeded", 0, "", NOW + 9)
    silent = view(ended(0, message=""), verdict="Complete")
    assert (observe(silent).state, observe(silent).exit_status) == ("failed", None)
    assert observe(silent, script_digest="").state == "succeeded"


def test_a_verdict_waits_for_the_pods_own_ending():
    assert observe(view(pod(), verdict="Failed", failed=1)).state == "running"


def test_a_lost_nodes_pod_never_ends_and_the_retry_goes_on_beside_it():
    silent, stranded = pod(conditions=LOST), pod(deleted=NOW + 15, conditions=LOST)
    assert observe(view(silent)).reason == "the node n1 stopped answering"
    between = observe(view(silent), view(stranded, failed=1), retries=1)
    assert between.state == "pending" and between.reason.startswith("attempt 1 of 2 failed (it was lost")
    record = observe(view(stranded), view(stranded, ended(0, "a-2"), verdict="SuccessCriteriaMet"), retries=1)
    assert record.state == "succeeded"
    assert [(one.ended, one.exit_status) for one in record.attempts] == [(NOW + 5, None), (NOW + 9, 0)]


def test_pods_that_went_unseen_still_count_as_attempts():
    later = view(pod("a-3"), failed=2, active=1)
    record = observe(view(pod()), later, retries=2)
    assert [(one.instance, "was away" in one.reason) for one in record.attempts] == [
        ("a-1", True),
        ("", True),
        ("a-3", False),
    ]
    # The Job's own watch may only be ahead.
    assert observe(replace(view(active=1), changed=NOW + 19)).attempts == []
    unseen = observe(view(verdict="Complete", succeeded=1))
    assert (unseen.state, unseen.exit_status, unseen.ended) == ("succeeded", 0, NOW + 10)


def test_a_timeout_is_told_as_one_and_not_as_a_deleted_pod():
    late = {"verdict": "FailureTarget", "why": "DeadlineExceeded"}
    record = observe(view(pod()), view(ended(143, deleted=NOW + 9), **late), timeout=8, retries=3)
    assert (record.state, record.exit_status, record.attempts[0].reason) == ("failed", 143, "it timed out")
    assert record.reason.startswith("it timed out after 8 s")
    pulling = waiting("ImagePullBackOff", "slow")
    assert "ImagePullBackOff" in observe(view(pulling), replace(view(pulling, **late), gone={"a-1"})).reason


def test_a_deleted_job_is_cancelled_unless_it_had_ended_or_nobody_saw():
    def deleted(last, changed):
        return observe(view(pod()), replace(view(*last), job=None, changed=changed, gone={"a-1"}))

    assert deleted([pod()], NOW).state == "cancelled"
    assert (deleted([ended(0)], NOW).state, deleted([ended(4)], NOW).exit_status) == ("succeeded", 4)
    assert deleted([], 0).state == "failed" and "is not known" in deleted([], 0).reason


def test_a_sidecar_that_outlives_the_script_does_not_keep_the_job_running():
    held = view(ended(0, phase="Running"))
    assert [observe(held, after=seconds).state for seconds in (20, 100)] == ["running", "succeeded"]


UNSCHEDULED = pod(
    phase="Pending",
    state={"waiting": {}},
    conditions=[{"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": "no GPU"}],
)


@pytest.mark.parametrize(
    ("stuck", "event", "patience", "words"),
    [
        (view(waiting("ErrImagePull", "manifest unknown")), None, 0, "manifest unknown"),
        (view(waiting("ImagePullBackOff", "i/o timeout")), None, FAILING_SECONDS, "i/o timeout"),
        (
            view(waiting("ContainerCreating")),
            Trouble("failing", "FailedMount", "no x"),
            FAILING_SECONDS,
            "no x",
        ),
        (view(UNSCHEDULED), None, WAITING_SECONDS, "no GPU"),
        (view(refusal=QUOTA.format("cpu=1500m,memory=4Gi")), None, WAITING_SECONDS, "exceeded quota"),
        (view(refusal=QUOTA.format("cpu=1500m,memory=5Gi")), None, 0, "exceeded quota"),
        (view(refusal='pods "a" is forbidden: violates PodSecurity'), None, 0, "PodSecurity"),
        (view(refusal="failed calling webhook"), None, FAILING_SECONDS, "webhook"),
    ],
)
def test_a_pod_that_cannot_start_says_why_and_fails_the_job_in_the_end(stuck, event, patience, words):
    early, late = (observe(stuck, event=event, after=patience + more) for more in (-1, 2))
    assert (early.state, late.state) == ("pending" if patience else "failed", "failed")
    assert words in early.reason and words in late.reason and all(one.ended for one in late.attempts)
    with_timeout = observe(stuck, event=event, after=patience + 2, timeout=86400)
    assert with_timeout.is_finished == (patience != WAITING_SECONDS)


def made(manifest):
    return manifest | {"metadata": manifest["metadata"] | {"creationTimestamp": format_second(NOW)}}


def test_a_job_is_read_back_from_its_manifest_with_or_without_its_annotation():
    scheduler, spec = (
        deployments(stack())["scheduler"],
        spec_of(arguments=["$(A)", "$$"], retries=2, timeout=1.5),
    )
    manifest = job_manifest(scheduler["spec"]["template"], "a", spec, [("map", "key")])
    assert (manifest["spec"]["backoffLimit"], manifest["spec"]["activeDeadlineSeconds"]) == (2, 2)
    assert job_status.describe(made(manifest)).spec == spec
    scheduler["metadata"]["uid"] = "1"
    read = job_status.describe(made(direct_manifest(scheduler, "a", spec.arguments, 0.25, 2**30, 5))).spec
    assert (read.model, read.arguments, read.cores, read.memory) == ("model", ["$(A)", "$$"], 0.25, 2**30)


def test_a_job_with_gpus_is_placed_like_the_smallest_group_that_has_enough():
    templates = {
        gpus: deployments(stack({"gpus": gpus, "node_selector": {"size": str(gpus)}}))["worker"]["spec"][
            "template"
        ]
        for gpus in (4, 1, 2)
    }
    assert pod_with_gpus(templates.values(), 5) is None
    scheduler = deployments(stack(scheduler={"node_selector": {"for": "schedulers"}}))["scheduler"]
    gpu_pod = pod_with_gpus(templates.values(), 2)
    job = job_manifest(scheduler["spec"]["template"], "a", spec_of(gpus=2), [], gpu_pod)["spec"]["template"][
        "spec"
    ]
    (container,) = job["containers"]
    assert job["nodeSelector"] == {"size": "2"} and [one["key"] for one in job["tolerations"]] == [
        "nvidia.com/gpu"
    ]
    assert (
        container["resources"]["limits"]["nvidia.com/gpu"] == "2"
        and container["args"][2] == "with-gpu-driver"
    )


def test_what_an_up_replaces_stays_until_the_last_job_that_needs_it_has_ended():
    class Recording:
        async def change(self, method, path):
            deleted.append(path)

    async def tidy():
        await revisions.tidy(time.monotonic() + UNUSED_SECONDS)
        return deleted

    deleted, revisions = [], Revisions(Recording())
    old = deployments(stack())["scheduler"]
    inputs = inputs_of(old["spec"]["template"]["spec"], old["metadata"]["name"])
    revisions.pin("a", inputs)
    revisions.take_replica_set(old, exists=True)
    revisions.take_replica_set(old, exists=False)
    assert asyncio.run(tidy()) == []
    revisions.pin("a", frozenset())
    assert asyncio.run(tidy()) == ["configmaps/prod-code"]
