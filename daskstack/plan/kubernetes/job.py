"""The objects of `daskstack run`: a Job, and a ConfigMap with its script."""

import base64
import copy
from collections.abc import Sequence

from daskstack.plan.kubernetes import kinds, lost_nodes
from daskstack.plan.kubernetes.pod_spec import CODE_FOLDER, Manifest, literal
from daskstack.protocol import constants
from daskstack.protocol.units import UnitKind
from daskstack.spec.quantities import format_bytes, format_cores, parse_cores

_SCRIPT_FOLDER = "/opt/daskstack/job"
_SCRIPT = "script.py"
# Long enough to read the log of a detached job on the next working day.
_KEPT_SECONDS = 3 * 86400


def job_manifest(
    scheduler: Manifest, name: str, arguments: Sequence[str], cores: float, memory: int, grace_seconds: int
) -> Manifest:
    """The scheduler's own pod, with its image, variables, volumes and identity, but running the script."""
    template = copy.deepcopy(scheduler["spec"]["template"])
    labels = template["metadata"]["labels"] | {constants.ROLE_LABEL: "job", constants.UNIT_LABEL: name}
    template["metadata"]["labels"] = labels
    pod = template["spec"] | {"restartPolicy": "Never", "terminationGracePeriodSeconds": grace_seconds}
    # Nothing takes a job's place, so it gives its node as long to return as any pod does.
    hasty = lost_nodes.tolerations(UnitKind.SCHEDULER)
    pod["tolerations"] = [one for one in pod.get("tolerations", ()) if one not in hasty]
    pod["volumes"].append({"name": "daskstack-job", "configMap": {"name": name}})
    container = next(one for one in pod["containers"] if one["name"] == constants.CONTAINER)
    for unused in ("ports", "readinessProbe"):
        container.pop(unused, None)
    launcher = ["python", f"{CODE_FOLDER}/{constants.CODE_ARCHIVE}", "job", f"{_SCRIPT_FOLDER}/{_SCRIPT}"]
    container["args" if "args" in container else "command"] = [*launcher, *map(literal, arguments)]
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


def script_manifest(job: Manifest, script: bytes) -> Manifest:
    """`job` is the Job as the API server returned it."""
    metadata = {key: job["metadata"][key] for key in ("name", "labels")}
    return {
        "metadata": metadata | {"ownerReferences": [_owner(job, kinds.JOB)]},
        "binaryData": {_SCRIPT: base64.b64encode(script).decode()},
    }


def _owner(owner: Manifest, kind: kinds.Kind) -> Manifest:
    identity = {key: owner["metadata"][key] for key in ("name", "uid")}
    return {"apiVersion": kind.api_version, "kind": kind.name, **identity}
