"""Lays a worker's pod over the group's `pod_template`. What the stack file says wins."""

import copy
from typing import Any

from daskstack.spec.pod_template import PodTemplate

Manifest = dict[str, Any]

# A Deployment's pods always restart, and a probe that kills would end long tasks.
_DROPPED_FROM_POD = ("restartPolicy", "activeDeadlineSeconds", "hostname")
_DROPPED_FROM_WORKER = (
    *("command", "args", "livenessProbe", "startupProbe", "readinessProbe", "ports"),
    # The entrypoint's probe writes to the default one.
    "terminationMessagePath",
)
# What tells the items of a list apart.
_IDENTITIES = {"env": "name", "volumes": "name", "volumeMounts": "mountPath", "imagePullSecrets": "name"}


def lay_over(template: PodTemplate, ours: Manifest) -> Manifest:
    theirs = copy.deepcopy(template.pod)
    worker, *sidecars = theirs["spec"].pop("containers")
    worker = _without(worker, _DROPPED_FROM_WORKER) | (
        {"command": template.command} if template.command else {}
    )
    (own_worker,) = ours["spec"]["containers"]
    # Ours come first, since `$(NAME)` in theirs can refer only to an earlier variable.
    own_names = {variable["name"] for variable in own_worker["env"]}
    env = [*own_worker["env"], *(one for one in worker.get("env", ()) if one["name"] not in own_names)]
    start = {key: own_worker[key] for key in ("command", "args") if key in own_worker}
    line = "args" if "args" in start else "command"
    # Not made literal: the template is Kubernetes' own text.
    start[line] = [*start[line], *template.options]
    containers = [_merged(worker, own_worker) | {"env": env} | start, *sidecars]
    metadata = {key: theirs["metadata"].get(key, {}) | ours["metadata"][key] for key in ours["metadata"]}
    spec = _merged(_without(theirs["spec"], _DROPPED_FROM_POD), ours["spec"])
    return {"metadata": metadata, "spec": spec | {"containers": containers}}


def variables_of(template: PodTemplate) -> set[str]:
    return {variable["name"] for variable in template.pod["spec"]["containers"][0].get("env", ())}


def mount_paths_of(template: PodTemplate | None) -> set[str]:
    mounts = template.pod["spec"]["containers"][0].get("volumeMounts", ()) if template else ()
    return {str(mount.get("mountPath")) for mount in mounts}


def _without(data: Manifest, keys: tuple[str, ...]) -> Manifest:
    return {key: value for key, value in data.items() if key not in keys}


def _merged(theirs: Manifest, ours: Manifest) -> Manifest:
    merged = dict(theirs)
    for key, value in ours.items():
        other = theirs.get(key)
        if isinstance(value, dict) and isinstance(other, dict):
            merged[key] = _merged(other, value)
        elif isinstance(value, list) and isinstance(other, list):
            taken = [_identity(key, item) for item in value]
            merged[key] = [*value, *(item for item in other if _identity(key, item) not in taken)]
        else:
            merged[key] = value
    return merged


def _identity(key: str, item: Any) -> Any:
    return item.get(_IDENTITIES[key]) if key in _IDENTITIES and isinstance(item, dict) else item
