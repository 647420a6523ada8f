"""The objects that a killed `up` made and did not record."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from daskstack.deploy.bulk.steps import Resource
from daskstack.errors import ConnectError
from daskstack.operations.kubernetes.namespace import Namespace
from daskstack.plan.kubernetes.kinds import OF_MODELS, ROLE, Kind
from daskstack.protocol.constants import STACK_LABEL

# Each stack's controller has one, and it is always recorded before any model's object is made.
_ROLE = f"daskstack:index:DaskStack${ROLE.pulumi_type}::"
_SECRET = "4dabf18193072939515e22adb298388d"
_OURS = {"app.kubernetes.io/part-of": "daskstack"}


@dataclass(frozen=True)
class Found:
    """The objects with one stack's label, as (kind, name)."""

    place: dict[str, str]
    stack: str
    objects: list[tuple[Kind, str]]


async def find(resources: Sequence[Resource]) -> list[Found]:
    """`resources` is Pulumi's state, with its secrets."""
    providers = {f"{one['urn']}::{one.get('id')}": one.get("inputs", {}) for one in resources}
    found: list[Found] = []
    for role in (one for one in resources if _ROLE in one["urn"]):
        metadata, settings = role["outputs"]["metadata"], providers[role["provider"]]
        place = {key: _revealed(settings[key]) for key in ("kubeconfig", "context") if settings.get(key)}
        place["namespace"], stack = metadata["namespace"], metadata["labels"][STACK_LABEL]
        if any((one.place, one.stack) == (place, stack) for one in found):
            continue  # `warm` adds a second Role
        async with Namespace.at(place, stack) as namespace:
            if metadata["uid"] not in (one["metadata"]["uid"] for one in await namespace.find(ROLE, {})):
                raise ConnectError(
                    f"The namespace {namespace.name} of this kubeconfig is not where {stack!r} was made. "
                    "Choose that cluster's context, or if the namespace is gone, run `pulumi refresh`."
                )
            objects = [
                (kind, one["metadata"]["name"])
                for kind in OF_MODELS
                for one in await namespace.find(kind, _OURS)
                # A job's script belongs to its Job.
                if not one["metadata"].get("ownerReferences")
            ]
        found.append(Found(place, stack, objects))
    return found


async def remove(found: Sequence[Found], *, keep: Sequence[Resource]) -> int:
    known = {(one["type"], one.get("id")) for one in keep}
    removed = 0
    for stack in found:
        async with Namespace.at(stack.place, stack.stack) as namespace:
            for kind, name in stack.objects:
                if (kind.pulumi_type, f"{namespace.name}/{name}") not in known:
                    await namespace.call("DELETE", kind, name)
                    removed += 1
    return removed


def _revealed(value: Any) -> str:
    return str(json.loads(value["plaintext"]) if isinstance(value, dict) and _SECRET in value else value)
