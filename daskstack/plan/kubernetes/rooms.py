"""What a placeholder must ask for to keep a worker's place: its nodes and its whole pod's requests."""

import hashlib
import json
import math
import re
from collections import Counter
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from daskstack.plan.gke.nodes import Size
from daskstack.plan.kubernetes import pod_spec, template_overlay
from daskstack.plan.kubernetes.pod_spec import Manifest
from daskstack.plan.units import GroupPlan, StackPlan
from daskstack.protocol.job_manifest import GPU_RESOURCE
from daskstack.protocol.warm import Room
from daskstack.spec.pod_template import DISK_RESOURCE

# The keys of a pod that decide where it goes.
_PLACEMENT = ("nodeSelector", "tolerations", "affinity", "runtimeClassName", "schedulerName")
_QUANTITY = re.compile(r"\+?([0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE]([+-]?[0-9]{1,2})|([KMGTPE]i|[mkMGTPE]))?")
_UNITS = {None: Decimal(1), "m": Decimal("0.001")} | {
    unit: Decimal(base) ** power
    for power, letter in enumerate("kMGTPE", start=1)
    for unit, base in ((letter, 1000), (f"{letter.upper()}i", 1024))
}


@dataclass(frozen=True)
class RoomPlan:
    # The same for all models whose workers of this group ask for the same.
    name: str
    room: Room
    placement: Manifest

    @property
    def size(self) -> Size:
        requests = self.room.requests
        return Size(
            requests["cpu"], requests["memory"], requests.get(GPU_RESOURCE, 0), requests.get(DISK_RESOURCE, 0)
        )


def room_of(stack: StackPlan, plan: GroupPlan) -> RoomPlan:
    """Raises ValueError if the group's pod_template has a request that Kubernetes would not read."""
    pod = pod_spec.without_empty(
        containers=[{"env": [], "args": [], "resources": pod_spec.resources(plan)}],
        nodeSelector=plan.placement.node_selector,
        tolerations=list(map(pod_spec.toleration_manifest, plan.placement.tolerations)),
    )
    if plan.template:
        pod = template_overlay.lay_over(plan.template, {"metadata": {}, "spec": pod})["spec"]
    placement = {key: pod[key] for key in _PLACEMENT if pod.get(key)}
    room = Room(plan.shape.pool, _digest([plan.shape.name, plan.shape.pool, placement]), _requests(pod))
    name = stack.object_name(plan.shape.name, _digest([room.family, room.requests]), role="warm")
    return RoomPlan(name, room, placement)


def _requests(pod: Manifest) -> dict[str, int]:
    """As Kubernetes counts them: an init container runs alone, but for the sidecars that precede it."""
    running: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in pod.get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            running += _requests_of(container)
        else:
            peak |= running + _requests_of(container)
    for container in pod["containers"]:
        running += _requests_of(container)
    return dict(sorted((running | peak | _requests_of(pod)).items()))


def _requests_of(holder: Manifest) -> Counter[str]:
    resources = holder.get("resources", {})
    parts = [resources.get(key, {}) for key in ("limits", "requests")] if isinstance(resources, dict) else [0]
    amounts: Counter[str] = Counter()
    for part in parts:
        if not isinstance(part, dict):
            raise ValueError("resources must be a map, like {requests: {cpu: 100m}}")
        for name, text in part.items():
            if not (match := _QUANTITY.fullmatch(str(text))):
                raise ValueError(f"{name} is {text!r:.60}, which is not a quantity like 100m or 64Mi")
            amount = Decimal(match[1]).scaleb(int(match[2] or 0)) * _UNITS[match[3]]
            amounts[name] = math.ceil(amount * 1000 if name == "cpu" else amount)
    return amounts


def _digest(value: Any) -> str:
    # A Pulumi output has no value yet.
    text = json.dumps(value, sort_keys=True, default=lambda _: None)
    return hashlib.sha256(text.encode()).hexdigest()[:7]
