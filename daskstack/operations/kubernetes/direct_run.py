"""`run` on a stack of an earlier release: the command itself makes the Job, follows it and removes it."""

import asyncio
import secrets
from http import HTTPStatus

from daskstack.controller.kubernetes.pod_status import read_ending, read_pod
from daskstack.errors import ConnectError, DaskStackError, StackNotUpError, printable
from daskstack.operations.backend import DirectJob, Tell
from daskstack.operations.kubernetes.namespace import Log, Namespace, through_outages
from daskstack.plan.kubernetes.job import LARGEST_FILE, files_manifest, job_files, job_manifest
from daskstack.plan.kubernetes.kinds import CONFIG_MAP, DEPLOYMENT, EVENT, JOB, POD
from daskstack.plan.kubernetes.names import label_value
from daskstack.protocol import constants
from daskstack.protocol.job_records import GRACE_SECONDS
from daskstack.protocol.units import NODE_LOST, OUT_OF_MEMORY, UnitKind
from daskstack.runtime.transport.controller_client import WAKE_SECONDS
from daskstack.runtime.transport.kube_api import RefusedError

_POLL_SECONDS = 0.25
_ENTRYPOINT_ADVICE = "If the image's ENTRYPOINT runs a program of its own, set `entrypoint: []` beside it."


async def run(namespace: Namespace, env: str, job: DirectJob, tell: Tell) -> int:
    script = job.script.read_bytes()
    if len(script) > LARGEST_FILE:
        raise DaskStackError(f"{job.script} is over {LARGEST_FILE:,} bytes. Move its bulk into a module.")
    labels = {constants.MODEL_LABEL: label_value(job.model), constants.ROLE_LABEL: UnitKind.SCHEDULER.value}
    found = await namespace.find(DEPLOYMENT, labels)
    schedulers = [one for one in found if constants.GENERATION_LABEL not in one["metadata"]["labels"]]
    if not schedulers:
        raise StackNotUpError(
            f"The namespace {namespace.name} has no model {job.model!r}. Run `daskstack up`."
        )
    name = f"{schedulers[0]['metadata']['name'].removesuffix('-scheduler')}-job-{secrets.token_hex(3)}"
    files = job_files(name, script, job.code.archive() if job.code.manifest.digest else b"")
    manifest = job_manifest(
        schedulers[0],
        name,
        job.arguments,
        job.cores,
        job.memory,
        GRACE_SECONDS,
        config_maps=list(files),
        script_in_code=job.code.path_of(job.script) or "",
    )
    # An earlier release's launcher leaves no word that it has started.
    leaves_word = constants.MODEL_REVISION_ANNOTATION in schedulers[0]["metadata"].get("annotations", {})
    must_be_deleted = True
    try:
        try:
            created = await namespace.call("POST", JOB, body=manifest)
        except RefusedError:
            must_be_deleted = False  # after any other error, the Job may exist
            raise
        for config_map, content in files.items():
            await namespace.call("POST", CONFIG_MAP, body=files_manifest(created, config_map, content))
        merge = {"Content-Type": "application/merge-patch+json"}
        await namespace.call("PATCH", JOB, name, body={"spec": {"suspend": False}}, headers=merge)
        pod = await _started_pod(namespace, name, tell)
        if job.detach:
            must_be_deleted = False
            tell(f"Started the Job {name}. Follow it with `daskstack logs {env} {job.model} --follow`.")
            return 0
        return await _follow(namespace, pod, tell, leaves_word=leaves_word)
    finally:
        if must_be_deleted:
            await asyncio.shield(_delete(namespace, name, tell))


async def _delete(namespace: Namespace, job: str, tell: Tell) -> None:
    try:
        await namespace.call("DELETE", JOB, job, params={"propagationPolicy": "Background"})
    except ConnectError as error:
        if not (isinstance(error, RefusedError) and error.status == HTTPStatus.NOT_FOUND):
            command = f"kubectl delete job {job} --namespace {namespace.name}"
            tell(f"{error}\nThe Job may still run. End it with `{command}`.")


async def _started_pod(namespace: Namespace, job: str, tell: Tell) -> str:
    told = ""
    for _ in range(int(WAKE_SECONDS / _POLL_SECONDS)):
        for pod in await through_outages(namespace.find, POD, {constants.UNIT_LABEL: job}):
            if pod["status"]["phase"] != "Pending":
                return str(pod["metadata"]["name"])
            instance = read_pod(pod)
            if trouble := instance and instance.trouble:
                if trouble.outlook == "fatal":
                    raise ConnectError(printable(f"The job cannot start. {trouble}"))
                if str(trouble) != told:
                    told = str(trouble)
                    tell(printable(f"Waiting for the job's pod: {told}"))
            break
        else:
            query = {"fieldSelector": f"involvedObject.name={job}"}
            events = await through_outages(namespace.call, "GET", EVENT, params=query)
            if refusals := [one["message"] for one in events["items"] if one["reason"] == "FailedCreate"]:
                raise ConnectError(printable(f"The job's pod was refused: {refusals[-1]}"))
        await asyncio.sleep(_POLL_SECONDS)
    raise ConnectError(f"The job's pod did not start in {WAKE_SECONDS} s. {told}")


async def _follow(namespace: Namespace, pod: str, tell: Tell, *, leaves_word: bool) -> int:
    log = Log(namespace, pod)
    while True:
        # The status first, so that a log which broke off is read to its end.
        found = await through_outages(namespace.call, "GET", POD, pod)
        status = found["status"]
        if (ending := read_ending(found)) and ending.reason == NODE_LOST:
            raise ConnectError(printable(f"The job's pod was lost: {ending.detail}. Run the job again."))
        async for line in log.read(follow="true"):
            print(line.text, flush=True)
        for container in status.get("containerStatuses", []):
            if container["name"] == constants.CONTAINER and (ended := container["state"].get("terminated")):
                if ended.get("reason") == OUT_OF_MEMORY:
                    tell("The job ran out of memory. Give it more with --memory.")
                elif leaves_word and ended.get("message") != constants.JOB_STARTED:
                    # After a failure, any other message may be the log's end or the script's own.
                    if ended["exitCode"]:
                        tell(_ENTRYPOINT_ADVICE)
                    elif not ended.get("message"):
                        raise ConnectError(f"The job ended before the script began. {_ENTRYPOINT_ADVICE}")
                return int(ended["exitCode"])
        if status["phase"] == "Failed":
            raise ConnectError(
                printable(f"The job's pod was ended: {status.get('message', 'no reason given')}")
            )
        await asyncio.sleep(_POLL_SECONDS)
