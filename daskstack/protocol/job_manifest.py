"""A job as a Kubernetes Job: its model's scheduler's pod, but running the script. Pure.

The controller makes Jobs from this, and a stack's plan makes CronJobs. Nothing here changes its arguments, or
looks into a value that Pulumi may have yet to compute, such as an image or a variable.
"""

import json
import math
from collections.abc import Iterable, Sequence
from typing import Any

from daskstack.protocol import constants
from daskstack.protocol.job_records import GRACE_SECONDS, WHOLE_LOG_SECONDS, JobSpec
from daskstack.protocol.messages import VERSION, MalformedError, from_data, to_data
from daskstack.protocol.quantities import format_bytes, format_cores, parse_cores

Manifest = dict[str, Any]

CODE_FOLDER = "/opt/daskstack/code"
FILES_VOLUME, FILES_FOLDER, SCRIPT = "daskstack-job", "/opt/daskstack/job", "script.py"
GPU_RESOURCE = "nvidia.com/gpu"
# Kubernetes puts it on every pod of a Job.
JOB_NAME_LABEL = "job-name"
_ARCHIVE = f"{CODE_FOLDER}/{constants.CODE_ARCHIVE}"
_PLACEMENT = ("nodeSelector", "tolerations", "affinity", "runtimeClassName")
_LOST_NODE_TAINTS = ("node.kubernetes.io/unreachable", "node.kubernetes.io/not-ready")
# What daskstack gives a unit's pod on a lost node. A longer time is the user's own.
_HASTY_SECONDS = 30
_SHARED_MEMORY = "/dev/shm"


def job_manifest(
    scheduler: Manifest,
    name: str,
    spec: JobSpec,
    files: Sequence[tuple[Any, str]],
    gpu_pod: Manifest | None = None,
) -> Manifest:
    """The `metadata` and `spec` of a Job, or without the name, a CronJob's `jobTemplate`.

    `scheduler` is the scheduler's pod template, and `gpu_pod` the one from `pod_with_gpus`. `files` are the
    ConfigMap and the key of the script, and then of each part of the code's archive.
    """
    own = {constants.ROLE_LABEL: constants.JOB_ROLE, constants.UNIT_LABEL: name}
    labels = scheduler["metadata"]["labels"] | own
    pod = _placed(scheduler["spec"], (gpu_pod or scheduler)["spec"])
    container = _container(main_container(pod), spec)
    volumes = [*pod["volumes"], {"name": FILES_VOLUME, "projected": {"sources": _sources(files)}}]
    mounts = [*container["volumeMounts"], {"name": FILES_VOLUME, "mountPath": FILES_FOLDER, "readOnly": True}]
    if spec.gpus and not any(one["mountPath"] == _SHARED_MEMORY for one in mounts):
        # As for a worker: a container's own 64 MiB is too little for data loaders.
        volumes.append({"name": "daskstack-shm", "emptyDir": {"medium": "Memory"}})
        mounts.append({"name": "daskstack-shm", "mountPath": _SHARED_MEMORY})
    others = [one for one in pod["containers"] if one["name"] != constants.CONTAINER]
    pod |= {
        "containers": [container | {"volumeMounts": mounts}, *others],
        "volumes": volumes,
        "restartPolicy": "Never",
        "terminationGracePeriodSeconds": GRACE_SECONDS,
    }
    job = {
        "backoffLimit": spec.retries,
        "ttlSecondsAfterFinished": WHOLE_LOG_SECONDS,
        "template": {"metadata": scheduler["metadata"] | {"labels": labels}, "spec": pod},
    }
    if spec.timeout is not None and math.isfinite(spec.timeout):
        job["activeDeadlineSeconds"] = math.ceil(spec.timeout)
    text = json.dumps({"version": VERSION, **to_data(spec)}, separators=(",", ":"))
    metadata = {"name": name, "labels": labels, "annotations": {constants.JOB_ANNOTATION: text}}
    return {"metadata": metadata, "spec": job}


def read_spec(annotation: str) -> JobSpec:
    """Raises MalformedError."""
    try:
        return from_data(JobSpec, json.loads(annotation))
    except (ValueError, RecursionError) as error:
        raise MalformedError(str(error)) from None


def pod_with_gpus(templates: Iterable[Manifest], gpus: int) -> Manifest | None:
    """Of a model's pod templates, the first with the fewest GPUs that are enough."""

    def count(template: Manifest) -> int:
        limits = main_container(template["spec"]).get("resources", {}).get("limits", {})
        return int(limits.get(GPU_RESOURCE, 0))

    return min((one for one in templates if count(one) >= gpus), key=count, default=None) if gpus else None


def main_container(pod: Manifest) -> Manifest:
    return next((one for one in pod.get("containers", ()) if one["name"] == constants.CONTAINER), {})


def literal(text: str) -> str:
    """Keep Kubernetes from expanding `$(NAME)` in a user's text."""
    return text.replace("$", "$$")


def _placed(pod: Manifest, like: Manifest) -> Manifest:
    placement = {key: like[key] for key in _PLACEMENT if key in like}
    # A retry starts from the beginning, so a job gives its node as long to return as any pod does.
    placement["tolerations"] = [
        one
        for one in like.get("tolerations", ())
        if one.get("key") not in _LOST_NODE_TAINTS or one.get("tolerationSeconds", math.inf) > _HASTY_SECONDS
    ]
    rest = {key: value for key, value in pod.items() if key not in _PLACEMENT}
    return rest | {key: value for key, value in placement.items() if value}


def _container(scheduler: Manifest, spec: JobSpec) -> Manifest:
    container = {key: value for key, value in scheduler.items() if key not in ("ports", "readinessProbe")}
    driver = ["python", _ARCHIVE, "with-gpu-driver"] if spec.gpus else []
    line = [*driver, "python", _ARCHIVE, "job", f"{FILES_FOLDER}/{SCRIPT}", *map(literal, spec.arguments)]
    variables = {
        constants.JOB_CODE_VARIABLE: FILES_FOLDER,
        constants.JOB_SCRIPT_VARIABLE: spec.script_in_code,
        constants.USER_VARIABLE: spec.user,
    }
    # From the label, since a CronJob names its Jobs.
    job_name = {"fieldRef": {"fieldPath": f"metadata.labels['{JOB_NAME_LABEL}']"}}
    env = [
        *container["env"],
        *({"name": key, "value": literal(value)} for key, value in variables.items() if value),
        {"name": constants.JOB_VARIABLE, "valueFrom": job_name},
    ]
    gpus = {GPU_RESOURCE: str(spec.gpus)} if spec.gpus else {}
    limits = {"memory": format_bytes(spec.memory)} | gpus
    resources = {"requests": {"cpu": format_cores(spec.cores)} | limits, "limits": limits}
    # A quota that demands a CPU limit of the scheduler demands one of the job.
    if limit := container.get("resources", {}).get("limits", {}).get("cpu"):
        limits["cpu"] = format_cores(max(spec.cores, parse_cores(limit)))
    return container | {
        "args" if "args" in container else "command": line,
        "env": env,
        "resources": resources,
    }


def file_name(position: int) -> str:
    """The name under which the launcher finds the script, or a part of the archive."""
    return f"{constants.JOB_CODE_PART}{position - 1:03}" if position else SCRIPT


def _sources(files: Sequence[tuple[Any, str]]) -> list[Manifest]:
    return [
        {"configMap": {"name": config_map, "items": [{"key": key, "path": file_name(position)}]}}
        for position, (config_map, key) in enumerate(files)
    ]
