"""The objects behind `warm`. A stack that does not use it has none of them."""

import json
from dataclasses import asdict

from daskstack.plan.kubernetes import lost_nodes, pod_spec
from daskstack.plan.kubernetes.manifests import NO_WAIT, Manifests
from daskstack.plan.kubernetes.pod_spec import Manifest
from daskstack.plan.kubernetes.rooms import RoomPlan
from daskstack.protocol import constants
from daskstack.protocol.quantities import format_bytes, format_cores
from daskstack.protocol.units import UnitKind

DEFAULT_IMAGE = "registry.k8s.io/pause:3.10"
# Below the 0 of ordinary pods. The cluster autoscaler adds no node for a pod below -10.
_PRIORITY = -5


def priority_class(manifests: Manifests) -> Manifest:
    description = "daskstack's placeholders, which keep room for workers and give way to them."
    return manifests.priority_class(manifests.stack.warm_priority_class, _PRIORITY, description)


def role(manifests: Manifests, name: str) -> Manifest:
    """For the pods that pull images ahead."""
    rules = [{"apiGroups": [""], "resources": ["pods"], "verbs": ["create"]}]
    return {"metadata": manifests.metadata(name), "rules": rules}


def deployment(manifests: Manifests, plan: RoomPlan) -> Manifest:
    """Of the stack's pod settings it takes only the labels: annotations can bring sidecars and secrets."""
    spec = manifests.stack.spec
    selector = {constants.ROLE_LABEL: constants.WARM_ROLE, constants.ROOM_LABEL: plan.name}
    labels = spec.labels | {constants.STACK_LABEL: manifests.stack.id} | selector
    amounts = {name: _quantity(name, amount) for name, amount in plan.room.requests.items()}
    image = spec.kubernetes.placeholder_image
    container = {
        "name": "placeholder",
        "image": DEFAULT_IMAGE if image is None else image,
        "resources": {"requests": amounts, "limits": amounts},
    }
    pod = plan.placement | pod_spec.without_empty(
        containers=[container],
        tolerations=lost_nodes.with_tolerations(plan.placement.get("tolerations", []), UnitKind.WORKER),
        priorityClassName=manifests.stack.warm_priority_class,
        terminationGracePeriodSeconds=0,
        imagePullSecrets=None if image is None else [{"name": name} for name in spec.image_pull_secrets],
        automountServiceAccountToken=False,
        enableServiceLinks=False,
    )
    metadata = {
        "labels": {pod_spec.ISTIO_LABEL: "false"} | labels,
        "annotations": {pod_spec.SAFE_TO_EVICT: "true"},
    }
    room = {constants.ROOM_ANNOTATION: json.dumps(asdict(plan.room), separators=(",", ":"))}
    return {
        "metadata": manifests.metadata(plan.name, labels, NO_WAIT | room),
        "spec": {
            "replicas": 0,
            "revisionHistoryLimit": 0,
            "selector": {"matchLabels": selector},
            # A surge would start another node.
            "strategy": {"type": "Recreate"},
            "template": pod_spec.secure({"metadata": metadata, "spec": pod}, spec.kubernetes),
        },
    }


def _quantity(resource: str, amount: int) -> str:
    return format_cores(amount / 1000) if resource == "cpu" else format_bytes(amount)
