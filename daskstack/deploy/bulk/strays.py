"""The objects that a killed `up` made and did not record."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from daskstack.deploy.bulk.steps import KINDS, Resource
from daskstack.errors import ConnectError
from daskstack.protocol.constants import STACK_LABEL

if TYPE_CHECKING:
    from daskstack.operations.kubernetes.namespace import Namespace

# Each stack has one, and it is always recorded before any model's object is made.
_ROLE = "daskstack:index:DaskStack$kubernetes:rbac.authorization.k8s.io/v1:Role::"
_SECRET = "4dabf18193072939515e22adb298388d"
_OURS = {"app.kubernetes.io/part-of": "daskstack"}


@dataclass(frozen=True)
class Found:
    """The objects with one stack's label, as (type, name)."""

    place: dict[str, str]
    stack: str
    objects: list[tuple[str, str]]


async def find(resources: Sequence[Resource]) -> list[Found]:
    """`resources` is Pulumi's state, with its secrets."""
    providers = {f"{one['urn']}::{one.get('id')}": one.get("inputs", {}) for one in resources}
    found = []
    for role in (one for one in resources if _ROLE in one["urn"]):
        metadata, settings = role["outputs"]["metadata"], providers[role["provider"]]
        place = {key: _revealed(settings[key]) for key in ("kubeconfig", "context") if settings.get(key)}
        place["namespace"], stack = metadata["namespace"], metadata["labels"][STACK_LABEL]
        namespace = await _open(place, stack)
        if metadata["uid"] not in (one["metadata"]["uid"] for one in await namespace.find("roles", {})):
            raise ConnectError(
                f"The namespace {namespace.name} of this kubeconfig is not where {stack!r} was made. "
                "Choose that cluster's context, or if the namespace is gone, run `pulumi refresh`."
            )
        objects = [
            (kind, one["metadata"]["name"])
            for kind, plural in KINDS.items()
            for one in await namespace.find(plural, _OURS)
            # A job's script belongs to its Job.
            if not one["metadata"].get("ownerReferences")
        ]
        found.append(Found(place, stack, objects))
    return found


async def remove(found: Sequence[Found], *, keep: Sequence[Resource]) -> int:
    known = {(one["type"], one.get("id")) for one in keep}
    removed = 0
    for stack in found:
        namespace = await _open(stack.place, stack.stack)
        for kind, name in stack.objects:
            if (kind, f"{namespace.name}/{name}") not in known:
                await namespace.call("DELETE", f"{KINDS[kind]}/{name}")
                removed += 1
    return removed


async def _open(place: Mapping[str, str], stack: str) -> "Namespace":
    from daskstack.operations.kubernetes.namespace import Namespace
    from daskstack.runtime.transport.kube_api import KubeApi

    return Namespace(await KubeApi.at(place), stack)


def _revealed(value: Any) -> str:
    return str(json.loads(value["plaintext"]) if isinstance(value, dict) and _SECRET in value else value)
