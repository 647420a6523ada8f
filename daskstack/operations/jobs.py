"""Running a script beside a model's scheduler: as a Kubernetes Job, or as a local process."""

import asyncio
import base64
import copy
import secrets
import sys
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from daskstack.errors import ConnectError, DaskStackError, StackNotUpError, printable
from daskstack.host.processes import Process
from daskstack.host.stack_folder import Layout, Recipe, inherited_environment
from daskstack.protocol import constants
from daskstack.runtime.transport.controller_client import WAKE_SECONDS
from daskstack.runtime.transport.discovery import Outputs

if TYPE_CHECKING:
    from daskstack.operations.kubernetes.namespace import Namespace, Object

Tell = Callable[[str], None]

_SCRIPT_FOLDER = "/opt/daskstack/job"
_LARGEST_SCRIPT = 900_000
_POLL_SECONDS = 0.25
_GRACE_SECONDS = 5
# Long enough to read the log of a detached job on the next working day.
_KEPT_SECONDS = 3 * 86400


@dataclass(frozen=True)
class Job:
    model: str
    script: Path
    arguments: list[str]
    cores: float
    memory: int
    detach: bool


async def run(outputs: Outputs, job: Job, tell: Tell) -> int:
    """The script's exit status. Cancelling this ends the job."""
    if outputs.kubernetes:
        return await _run_in_cluster(outputs, job, tell)
    return await _run_here(Layout(Path(outputs.document["local"]["folder"])), job, tell)


async def _run_here(layout: Layout, job: Job, tell: Tell) -> int:
    recipes = {path.stem: Recipe.read(path) for path in layout.units.glob("*-scheduler.json")}
    unit = next(
        (
            name
            for name, one in recipes.items()
            if constants.Declaration.from_json(one.declaration).model == job.model
        ),
        None,
    )
    if unit is None:
        raise StackNotUpError(f"The files of the model {job.model!r} are gone. Run `daskstack up`.")
    recipe, name = recipes[unit], f"job-{secrets.token_hex(3)}"
    log = layout.log(unit, name)
    command = [
        recipe.command[0],
        recipe.environment[constants.CODE_VARIABLE],
        "job",
        str(job.script),
        *job.arguments,
    ]
    # Recorded like the stack's other processes, so that `destroy` ends it too.
    process = Process.start(
        layout.run / name,
        command,
        inherited_environment() | recipe.environment,
        str(Path.cwd()),
        log,
        notes={},
    )
    if job.detach:
        tell(f"Started {name}. Its output is in {log}, and in `daskstack logs`.")
        return 0
    try:
        with log.open("rb") as output:
            while True:
                is_running = process.is_running()
                sys.stdout.buffer.write(output.read())
                sys.stdout.flush()
                if not is_running:
                    break
                await asyncio.sleep(_POLL_SECONDS / 5)
    finally:
        process.stop(_GRACE_SECONDS)
        log.unlink(missing_ok=True)
    assert process.child is not None
    return process.child.returncode


async def _run_in_cluster(outputs: Outputs, job: Job, tell: Tell) -> int:
    from daskstack.operations.kubernetes.namespace import Namespace
    from daskstack.plan.kubernetes.names import label_value

    script = job.script.read_bytes()
    if len(script) > _LARGEST_SCRIPT:
        raise DaskStackError(f"{job.script} is over {_LARGEST_SCRIPT:,} bytes. Put its bulk into the image.")
    namespace = await Namespace.open(outputs)
    labels = {constants.MODEL_LABEL: label_value(job.model), constants.ROLE_LABEL: "scheduler"}
    schedulers = await namespace.find("deployments", labels)
    if not schedulers:
        raise StackNotUpError(
            f"The namespace {namespace.name} has no model {job.model!r}. Run `daskstack up`."
        )
    manifest = job_manifest(schedulers[0], job)
    name, is_left_running = manifest["metadata"]["name"], False
    try:
        created = await namespace.call("POST", "jobs", manifest)
        files = {"binaryData": {"script.py": base64.b64encode(script).decode()}}
        metadata = manifest["metadata"] | {"ownerReferences": [_owner(created, "batch/v1", "Job")]}
        await namespace.call("POST", "configmaps", {"metadata": metadata, **files})
        # Made suspended, since a pod that starts before its script exists waits for a retry.
        merge = {"Content-Type": "application/merge-patch+json"}
        await namespace.call("PATCH", f"jobs/{name}", {"spec": {"suspend": False}}, headers=merge)
        pod = await _started_pod(namespace, name, tell)
        if is_left_running := job.detach:
            tell(
                f"Started the Job {name}. Follow it with `daskstack logs {outputs.env} {job.model} --follow`."
            )
            return 0
        return await _follow(namespace, pod, tell)
    finally:
        if not is_left_running:
            await asyncio.shield(_remove(namespace, name, tell))


async def _remove(namespace: "Namespace", job: str, tell: Tell) -> None:
    from daskstack.operations.kubernetes.namespace import OutageError

    try:
        await namespace.call("DELETE", f"jobs/{job}", params={"propagationPolicy": "Background"})
    except OutageError:
        tell(f"The Job may still run. End it with `kubectl delete job {job} --namespace {namespace.name}`.")
    except ConnectError:
        pass  # it was never made, or is gone


def job_manifest(scheduler: "Object", job: Job) -> "Object":
    """The scheduler's own pod, with its image, variables, volumes and identity, but running the script."""
    from daskstack.plan.kubernetes.pod_spec import CODE_FOLDER, literal
    from daskstack.spec.quantities import format_bytes, format_cores

    name = f"{scheduler['metadata']['name'].removesuffix('-scheduler')}-job-{secrets.token_hex(3)}"
    template = copy.deepcopy(scheduler["spec"]["template"])
    labels = template["metadata"]["labels"] | {constants.ROLE_LABEL: "job", constants.UNIT_LABEL: name}
    template["metadata"]["labels"] = labels
    pod = template["spec"] | {"restartPolicy": "Never", "terminationGracePeriodSeconds": _GRACE_SECONDS}
    pod["volumes"].append({"name": "daskstack-job", "configMap": {"name": name}})
    container = next(one for one in pod["containers"] if one["name"] == constants.CONTAINER)
    for unused in ("ports", "readinessProbe"):
        container.pop(unused, None)
    launcher = ["python", f"{CODE_FOLDER}/{constants.CODE_ARCHIVE}", "job", f"{_SCRIPT_FOLDER}/script.py"]
    container["args"] = [*launcher, *map(literal, job.arguments)]
    memory = {"memory": format_bytes(job.memory)}
    container["resources"] = {"requests": {"cpu": format_cores(job.cores), **memory}, "limits": memory}
    container["volumeMounts"].append({"name": "daskstack-job", "mountPath": _SCRIPT_FOLDER, "readOnly": True})
    return {
        # Owned by the scheduler, so that `destroy` takes a detached job with it.
        "metadata": {
            "name": name,
            "labels": labels,
            "ownerReferences": [_owner(scheduler, "apps/v1", "Deployment")],
        },
        "spec": {
            "suspend": True,
            "backoffLimit": 0,
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": template | {"spec": pod},
        },
    }


def _owner(owner: "Object", version: str, kind: str) -> "Object":
    return {"apiVersion": version, "kind": kind, **{key: owner["metadata"][key] for key in ("name", "uid")}}


async def _started_pod(namespace: "Namespace", job: str, tell: Tell) -> str:
    from daskstack.controller.kubernetes.pod_status import read_pod
    from daskstack.operations.kubernetes.namespace import through_outages

    told = ""
    for _ in range(int(WAKE_SECONDS / _POLL_SECONDS)):
        for pod in await through_outages(namespace.find, "pods", {constants.UNIT_LABEL: job}):
            if pod["status"]["phase"] != "Pending":
                return str(pod["metadata"]["name"])
            instance = read_pod(pod)
            if trouble := instance and instance.trouble:
                if trouble.outlook == "fatal":
                    raise ConnectError(printable(f"The job cannot start. {trouble}"))
                if str(trouble) != told:
                    tell(printable(f"Waiting for the job's pod: {(told := str(trouble))}"))
            break
        else:
            query = {"fieldSelector": f"involvedObject.name={job}"}
            events = await through_outages(namespace.call, "GET", "events", params=query)
            if refusals := [one["message"] for one in events["items"] if one["reason"] == "FailedCreate"]:
                raise ConnectError(printable(f"The job's pod was refused: {refusals[-1]}"))
        await asyncio.sleep(_POLL_SECONDS)
    raise ConnectError(f"The job's pod did not start in {WAKE_SECONDS} s. {told}")


async def _follow(namespace: "Namespace", pod: str, tell: Tell) -> int:
    from daskstack.operations.kubernetes.namespace import Log, through_outages

    log = Log(namespace, pod)
    while True:
        # The status first, so that a log which broke off is read to its end.
        status = (await through_outages(namespace.call, "GET", f"pods/{pod}"))["status"]
        async for line in log.read(follow="true"):
            print(line, flush=True)
        for container in status.get("containerStatuses", []):
            if container["name"] == constants.CONTAINER and (ended := container["state"].get("terminated")):
                if ended.get("reason") == "OOMKilled":
                    tell("The job ran out of memory. Give it more with --memory.")
                return int(ended["exitCode"])
        if status["phase"] == "Failed":
            raise ConnectError(
                printable(f"The job's pod was ended: {status.get('message', 'no reason given')}")
            )
        await asyncio.sleep(_POLL_SECONDS)
