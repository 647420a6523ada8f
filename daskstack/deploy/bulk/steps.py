"""Which of an update's steps may go without a checkpoint. Pure."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from daskstack.plan.kubernetes.kinds import OF_MODELS
from daskstack.protocol.constants import STACK_LABEL

KINDS = {kind.pulumi_type: kind for kind in OF_MODELS}
_COMPONENTS = ("daskstack:index:ModelCluster", "daskstack:index:WorkerGroup", "daskstack:index:ScheduledJob")
_PARENTS = ("daskstack:index:DaskStack", *_COMPONENTS)
_TYPES = (*_COMPONENTS, *(f"{parent}${kind}" for parent in _PARENTS for kind in KINDS))
# For Pulumi's --target, so that the engine itself keeps any other resource out of such a run.
TARGETS = tuple(f"--target=**{kind}::**" for kind in _TYPES)
_IS_TARGETED = re.compile("|".join(f"{re.escape(kind)}::" for kind in _TYPES))
# With fewer, checkpoints cost less than the extra runs of the program.
FEWEST = 100

Resource = Mapping[str, Any]


@dataclass(frozen=True)
class Split:
    """`first` are the URNs to bring up with checkpoints, ahead of the rest."""

    first: list[str]
    rest: int


def is_bulk(urn: str) -> bool:
    return _IS_TARGETED.search(urn) is not None


def split(steps: Iterable[Mapping[str, Any]]) -> Split | None:
    """From a preview's steps. None if the update is small, or must keep Pulumi's own order."""
    changes = [step for step in steps if step["op"] not in ("same", "refresh", "read")]
    states = {step["urn"]: step.get("newState") or step["oldState"] for step in changes}
    bulk = {urn for urn in states if is_bulk(urn)}
    if len(bulk) < FEWEST or not all(_can_be_found(states[urn]) for urn in bulk):
        return None
    # An old pool, say, may go only after the Deployments have moved.
    if any(step["op"] not in ("create", "update") for step in changes if step["urn"] not in bulk):
        return None
    first = [urn for urn in states if urn not in bulk]
    for urn in first:  # which grows
        for needed in (states[urn].get("parent"), *states[urn].get("dependencies", ())):
            if needed in bulk and states[needed].get("custom"):
                return None
            if needed in bulk:
                bulk.remove(needed)
                first.append(needed)
    return Split(first, len(bulk))


def _can_be_found(resource: Resource) -> bool:
    metadata = resource.get("inputs", {}).get("metadata")
    labels = metadata.get("labels") if isinstance(metadata, dict) else None
    return not resource.get("custom") or (isinstance(labels, dict) and STACK_LABEL in labels)
