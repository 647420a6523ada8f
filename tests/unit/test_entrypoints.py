"""The key `entrypoint`, and what the controller says of an image that needs it."""

from pathlib import Path

import pytest
import yaml

from daskstack.controller.kubernetes.pod_status import read_pod
from daskstack.errors import SpecError
from daskstack.importing import convert
from daskstack.plan.kubernetes.entrypoint_probe import VERDICT
from daskstack.plan.kubernetes.job import job_manifest
from daskstack.plan.kubernetes.objects import render
from daskstack.spec import StackSpec
from tests.gke.stacks import plan_of, warnings_of
from tests.unit.stack_files import in_empty_folder  # noqa: F401
from tests.unit.test_pod_status import pod

ARCHIVE = "/opt/daskstack/code/daskstack.zip"
TEMPLATE = {"containers": [{"command": ["tini", "--"], "args": ["dask", "worker", "--lifetime", "$(LIFE)"]}]}


def stack(group=None, model=None, **keys):
    groups, models = {"work": group or {}}, {"model": model or {}}
    return {"target": "kubernetes", "image": "image", "groups": groups, "models": models} | keys


def deployments(data):
    made = [one for one in render(plan_of(data)) if one["kind"] == "Deployment"]
    return {one["metadata"]["labels"]["daskstack/role"]: one for one in made}


def container(workload):
    return workload["spec"]["template"]["spec"]["containers"][0]


def job_of(data):
    scheduler = deployments(data)["scheduler"]
    scheduler["metadata"]["uid"] = "1"
    return job_manifest(scheduler, "job", ["$(A)"], 1, 2**30, 30)


@pytest.mark.parametrize(
    ("data", "commands"),
    [
        (stack(), (None, None, None)),
        (stack(entrypoint=["a", 1]), (None, ["a", "1"], ["a", "1"])),
        (stack({"entrypoint": ["c"]}, {"entrypoint": ["b"]}, entrypoint=["a"]), (None, ["b"], ["c"])),
        (stack(scheduler={"entrypoint": ["s"]}, controller={"entrypoint": ["c"]}), (["c"], ["s"], None)),
        (stack(entrypoint=["/my apps/run", "$(X)"]), (None, *[["/my apps/run", "$$(X)"]] * 2)),
    ],
)
def test_the_nearest_entrypoint_replaces_the_others_and_is_not_the_controllers(data, commands):
    made = deployments(data)
    assert (
        tuple(container(made[role]).get("command") for role in ("controller", "scheduler", "worker"))
        == commands
    )
    assert container(made["worker"])["args"][:2] == ["dask", "worker"]


@pytest.mark.parametrize("group", [{}, {"gpus": 1}, {"pod_template": TEMPLATE}])
def test_an_empty_entrypoint_runs_the_same_line_directly(group):
    usual, direct = deployments(stack(group)), deployments(stack(group, {"entrypoint": []}, entrypoint=["a"]))
    for role in ("scheduler", "worker"):
        assert container(direct[role])["command"] == container(usual[role])["args"]
        assert not {"args", "livenessProbe"} & container(direct[role]).keys()


@pytest.mark.parametrize("entrypoint", [None, [], ["tini", "--"]])
def test_a_job_starts_through_its_schedulers_entrypoint(entrypoint):
    job = container(job_of(stack(entrypoint=entrypoint)))
    line = ["python", ARCHIVE, "job", "/opt/daskstack/job/script.py", "$$(A)"]
    assert [*job.get("command", ()), *job.get("args", ())] == [*(entrypoint or ()), *line]


def test_a_templates_command_gives_way_to_an_entrypoint_with_a_warning():
    alone, both = (stack({"pod_template": TEMPLATE}, entrypoint=words) for words in (None, ["env"]))
    worker = container(deployments(alone)["worker"])
    assert worker["command"] == ["tini", "--"] and "livenessProbe" not in worker and not warnings_of(alone)
    assert container(deployments(both)["worker"])["command"] == ["env"]
    (warning,) = warnings_of(both)
    assert "groups.work.pod_template" in warning and "`tini --`, and entrypoint replaces" in warning


@pytest.mark.parametrize(
    ("value", "told"),
    [
        ("tini --", "expected a list with one word"),
        (False, r"or \[\] for no entrypoint"),
        ([""], "cannot be empty"),
        (["conda run -n ml"], "no shell splits"),
        (["/bin/tini --"], "no shell splits"),
        ([["tini"]], "entrypoint"),
    ],
)
def test_what_is_not_a_list_of_words_is_refused(value, told):
    with pytest.raises(SpecError, match=told):
        StackSpec.model_validate(stack(entrypoint=value))


@pytest.mark.parametrize(
    ("start", "entrypoint"),
    [
        ({"args": ["dask", "worker"]}, None),
        ({"command": ["dask", "worker"]}, []),
        ({"command": ["tini", "-g", "--"], "args": ["dask-worker"]}, ["tini", "-g", "--"]),
        ({"command": ["/opt/env/bin/dask", "worker"]}, None),
    ],
)
def test_import_carries_a_containers_command(start, entrypoint):
    start = start | {"args": [*start.get("args", ()), "--nthreads", "3"]}
    worker = {"replicas": 1, "spec": {"containers": [{"image": "image", **start}]}}
    cluster = {"kind": "DaskCluster", "metadata": {"name": "c"}, "spec": {"worker": worker}}
    Path("cluster.yaml").write_text(yaml.safe_dump(cluster))
    (group,) = yaml.safe_load(convert(Path("cluster.yaml")).text)["groups"].values()
    assert (group.get("entrypoint"), group["threads"]) == (entrypoint, 3)


def ended(code, message="", reason="Error"):
    return {"terminated": {"exitCode": code, "reason": reason, "message": message}}


def trouble_after(run, restarts=2, role="scheduler", command=None, **keys):
    looping = pod(role, container={"restartCount": restarts, "state": run, "lastState": run}, **keys)
    looping["spec"]["containers"] = [{"name": "dask"} | ({"command": command} if command else {})]
    return read_pod(looping).trouble


REFUSAL = (
    "main.py: error: unrecognized arguments: dask worker --preload /opt/daskstack/code/daskstack_preload.py"
)


@pytest.mark.parametrize("role", ["scheduler", "worker"])
@pytest.mark.parametrize("run", [ended(0, reason="Completed"), ended(2, REFUSAL)])
def test_a_program_that_keeps_ending_with_no_sign_of_dask_names_the_key(role, run):
    trouble = trouble_after(run, role=role)
    assert trouble.outlook == "fatal" and "`entrypoint: []`" in trouble.detail
    assert trouble.detail.endswith(run["terminated"]["message"])


@pytest.mark.parametrize(
    "trouble",
    [
        trouble_after(ended(1, 'File "/opt/env/lib/python3.12/site-packages/distributed/core.py", line 1')),
        trouble_after(ended(1, "2026-01-01 - distributed.preloading - INFO - Run preload setup")),
        trouble_after(ended(1, "File \"/opt/env/bin/dask\", line 3\nNo module named 'click'")),
        trouble_after(ended(1, "This worker was given a GPU and cannot see one")),
        trouble_after(ended(127, "/entrypoint.sh: line 3: dask: command not found")),
        trouble_after(ended(137, reason="OOMKilled")),
        trouble_after(ended(139)),
        trouble_after(ended(1), restarts=1),
        trouble_after(ended(1), command=["dask"]),
    ],
)
def test_other_crashes_do_not_blame_the_entrypoint(trouble):
    assert trouble.reason == "CrashLoopBackOff" and "ENTRYPOINT" not in trouble.detail


def test_a_worker_that_leaves_in_order_has_no_trouble():
    assert trouble_after(ended(0), role="worker", deleted=True) is None
    assert trouble_after(ended(0), role="worker", restarts=1) is None


def test_the_probes_verdict_is_fatal_at_once_and_while_the_container_runs_again():
    run = ended(137, f"{VERDICT}\n")
    for status in ({"state": run}, {"restartCount": 1, "state": {"running": {}}, "lastState": run}):
        trouble = read_pod(pod(container=status)).trouble
        assert (trouble.outlook, str(trouble)) == ("fatal", VERDICT)


def test_an_entrypoint_that_is_not_in_the_image_is_named():
    run = ended(128, 'exec: "tini": executable file not found in $PATH', "StartError")
    trouble = trouble_after(run, restarts=0, command=["tini"])
    assert trouble.outlook == "fatal" and '`entrypoint` is at fault: exec: "tini"' in trouble.detail
