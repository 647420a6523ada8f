"""The objects of `daskstack run`: a Job, and ConfigMaps with its script and its code."""

import base64
import copy
from collections.abc import Mapping, Sequence

from daskstack.plan.kubernetes import kinds, lost_nodes
from daskstack.plan.kubernetes.pod_spec import CODE_FOLDER, Manifest, literal
from daskstack.protocol import constants
from daskstack.protocol.units import UnitKind
from daskstack.spec.quantities import format_bytes, format_cores, parse_cores

_SCRIPT_FOLDER = "/opt/daskstack/job"
_SCRIPT = "script.py"
# Long enough to read the log of a detached job on the next working day.
_KEPT_SECONDS = 3 * 86400
# A ConfigMap holds 1 MiB.
LARGEST_FILE = 900_000


def job_files(name: str, script: bytes, archive: bytes) -> dict[str, dict[str, bytes]]:
    """The content of the Job's ConfigMaps, by their names. The code's archive goes in parts."""
    parts = (archive[start : start + LARGEST_FILE] for start in range(0, len(archive), LARGEST_FILE))
    code = {
        f"{name}-{number}": {f"{constants.JOB_CODE_PART}{number:03}": one} for number, one in enumerate(parts)
    }
    return {name: {_SCRIPT: script}} | code


def job_manifest(
    scheduler: Manifest,
    name: str,
    arguments: Sequence[str],
    cores: float,
    memory: int,
    grace_seconds: int,
    *,
    config_maps: Sequence[str] = (),
    script_in_code: str = "",
) -> Manifest:
    """The scheduler's own pod, with its image, variables, volumes and identity, but running the script."""
    template = copy.deepcopy(scheduler["spec"]["template"])
    labels = template["metadata"]["labels"] | {constants.ROLE_LABEL: "job", constants.UNIT_LABEL: name}
    template["metadata"]["labels"] = labels
    pod = template["spec"] | {"restartPolicy": "Never", "terminationGracePeriodSeconds": grace_seconds}
    # Nothing takes a job's place, so it gives its node as long to return as any pod does.
    hasty = lost_nodes.tolerations(UnitKind.SCHEDULER)
    pod["tolerations"] = [one for one in pod.get("tolerations", ()) if one not in hasty]
    sources = [{"configMap": {"name": one}} for one in config_maps]
    pod["volumes"].append({"name": "daskstack-job", "projected": {"sources": sources}})
    container = next(one for one in pod["containers"] if one["name"] == constants.CONTAINER)
    for unused in ("ports", "readinessProbe"):
        container.pop(unused, None)
    launcher = ["python", f"{CODE_FOLDER}/{constants.CODE_ARCHIVE}", "job", f"{_SCRIPT_FOLDER}/{_SCRIPT}"]
    container["args" if "args" in container else "command"] = [*launcher, *map(literal, arguments)]
    variables = {constants.JOB_CODE_VARIABLE: _SCRIPT_FOLDER, constants.JOB_SCRIPT_VARIABLE: script_in_code}
    container["env"] += [{"name": key, "value": literal(value)} for key, value in variables.items()]
    requests = {"cpu": format_cores(cores), "memory": format_bytes(memory)}
    limits = {"memory": requests["memory"]}
    # A quota that demands a CPU limit of the scheduler demands one of the job.
    if limit := container.get("resources", {}).get("limits", {}).get("cpu"):
        limits["cpu"] = format_cores(max(cores, parse_cores(limit)))
    container["resources"] = {"requests": requests, "limits": limits}
    container["volumeMounts"].append({"name": "daskstack-job", "mountPath": _SCRIPT_FOLDER, "readOnly": True})
    return {
        # Owned by the scheduler, so that `destroy` takes a detached job with it.
        "metadata": {
            "name": name,
            "labels": labels,
            "ownerReferences": [_owner(scheduler, kinds.DEPLOYMENT)],
        },
        "spec": {
            # A pod that started before its script exists would wait for the kubelet's next retry.
            "suspend": True,
            "backoffLimit": 0,
            "ttlSecondsAfterFinished": _KEPT_SECONDS,
            "template": template | {"spec": pod},
        },
    }


def files_manifest(job: Manifest, name: str, files: Mapping[str, bytes]) -> Manifest:
    """`job` is the Job as the API server returned it."""
    owners = [_owner(job, kinds.JOB)]
    return {
        "metadata": {"name": name, "labels": job["metadata"]["labels"], "ownerReferences": owners},
        "binaryData": {file: base64.b64encode(content).decode() for file, content in files.items()},
    }


def _owner(owner: Manifest, kind: kinds.Kind) -> Manifest:
    identity = {key: owner["metadata"][key] for key in ("name", "uid")}
    return {"apiVersion": kind.api_version, "kind": kind.name, **identity}
