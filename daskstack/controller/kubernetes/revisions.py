"""What each Deployment declares and what it runs, and the removal of what earlier revisions leave behind.

A paused Deployment scales its newest ReplicaSet and makes no other. So one that is paused while it has a
single ReplicaSet keeps that revision, whatever an `up` writes into its template.
"""

import asyncio
import hashlib
import json
import logging
import re
import time
from collections import defaultdict
from dataclasses import dataclass
from typing import NoReturn

from daskstack.controller.kubernetes.api import Api, Object
from daskstack.controller.kubernetes.pod_status import read_replica_failure
from daskstack.controller.platform import source_name
from daskstack.protocol import constants
from daskstack.protocol.job_manifest import main_container
from daskstack.protocol.messages import MalformedError
from daskstack.protocol.units import Declaration, Trouble

logger = logging.getLogger(__name__)

# On a copy: the revision of the Deployment that it was made from.
REVISION_ANNOTATION = "daskstack/revision"
# Long enough for a Deployment that is being replaced to use its inputs again.
UNUSED_SECONDS = 10
_NUMBER = "deployment.kubernetes.io/revision"
_HASH_LABEL = "pod-template-hash"
_TIDY_SECONDS = 0.25


@dataclass(frozen=True)
class Revision:
    """A Deployment or a ReplicaSet, in short."""

    digest: str
    declaration: Declaration | None
    image: str
    # The API paths of daskstack's own code and secrets that its pods mount. Pulumi leaves old ones to us.
    inputs: frozenset[str]
    replicas: int
    is_paused: bool
    number: int
    model_revision: str
    # Why its pods cannot be made.
    failure: Trouble | None


class Revisions:
    def __init__(self, api: Api) -> None:
        self._api = api
        self.declared: dict[str, Revision] = {}
        # For each unit, by name.
        self._replica_sets: dict[str, dict[str, Revision]] = defaultdict(dict)
        self._unit_of: dict[str, str] = {}
        self._untidy: set[str] = set()
        # The inputs of ReplicaSets that have gone, each with when that was.
        self._let_go: dict[str, float] = {}
        # For each unfinished job, the inputs that its next attempt would need.
        self._pinned: dict[str, frozenset[str]] = {}

    def pin(self, job: str, inputs: frozenset[str]) -> None:
        """With none, it lets go of those that the job had."""
        self._let_go |= dict.fromkeys(self._pinned.pop(job, frozenset()) - inputs, time.monotonic())
        if inputs:
            self._pinned[job] = inputs

    def take_deployment(self, deployment: Object, exists: bool) -> None:
        name = deployment["metadata"]["name"]
        if exists:
            self.declared[name] = _read(deployment)
            self._untidy.add(name)
        else:
            self.declared.pop(name, None)

    def take_replica_set(self, replica_set: Object, exists: bool) -> str | None:
        """Returns its unit's name."""
        metadata = replica_set["metadata"]
        name = metadata["name"]
        if exists and (owner := metadata.get("labels", {}).get(constants.UNIT_LABEL)):
            self._unit_of[name], self._replica_sets[owner][name] = owner, _read(replica_set)
            self._untidy.add(owner)
            return str(owner)
        if unit := self._unit_of.pop(name, None):
            self._let_go |= dict.fromkeys(self._replica_sets[unit].pop(name).inputs, time.monotonic())
            if not self._replica_sets[unit]:
                del self._replica_sets[unit]
        return unit

    def running(self, unit: str) -> Revision:
        declared = self.declared[unit]
        if declared.declaration and declared.declaration.generation:
            return declared
        others = (one for one in self._replica_sets.get(unit, {}).values() if one.digest != declared.digest)
        return next((one for one in others if declared.is_paused or one.replicas), declared)

    def declaration_in(self, replica_set: str) -> Declaration | None:
        """Kubernetes keeps it current for as long as the ReplicaSet has its Deployment's template."""
        unit = self._unit_of.get(replica_set)
        return self._replica_sets[unit][replica_set].declaration if unit else None

    def failure(self, unit: str) -> Trouble | None:
        """A paused Deployment neither takes up its ReplicaSet's failure, nor drops one that has passed."""
        declared = self.declared[unit]
        owners = self._replica_sets.get(unit, {}).values() if declared.is_paused else [declared]
        return next((one.failure for one in owners if one.failure), None)

    def can_hold(self, unit: str) -> bool:
        """Never a unit of an earlier release, whose code is deleted by the `up` that replaces it."""
        declared, digests = (
            self.declared.get(unit),
            [one.digest for one in self._replica_sets.get(unit, {}).values()],
        )
        return declared is not None and bool(declared.model_revision) and digests == [declared.digest]

    async def keep_tidy(self) -> NoReturn:
        while True:
            await asyncio.sleep(_TIDY_SECONDS)
            try:
                await self.tidy(time.monotonic())
            except OSError as error:
                logger.warning("Cannot remove what an earlier revision left, will retry: %s", error)
                await asyncio.sleep(UNUSED_SECONDS)

    async def tidy(self, now: float) -> None:
        for unit in list(self._untidy):
            for name in self._superseded(unit):
                await self._api.change("DELETE", f"replicasets/{name}")
            if not self._superseded(unit):
                self._untidy.discard(unit)
        if due := [path for path, since in self._let_go.items() if now - since >= UNUSED_SECONDS]:
            replica_sets = (one for by_name in self._replica_sets.values() for one in by_name.values())
            used = {path for one in (*self.declared.values(), *replica_sets) for path in one.inputs}
            used.update(*self._pinned.values())
            for path in due:
                if path not in used:
                    await self._api.change("DELETE", path)
                del self._let_go[path]

    def _superseded(self, unit: str) -> list[str]:
        """By their numbers, since a new ReplicaSet may be seen before the template that it is for."""
        declared, replica_sets = self.declared.get(unit), self._replica_sets.get(unit, {})
        if declared is None or declared.is_paused:
            return []
        current = next((one.number for one in replica_sets.values() if one.digest == declared.digest), 0)
        return [name for name, one in replica_sets.items() if one.number < current and not one.replicas]


def revision_of(owner: Object) -> str:
    """Equal for a Deployment, its current ReplicaSet and its copies."""
    if copied_from := owner["metadata"].get("annotations", {}).get(REVISION_ANNOTATION):
        return str(copied_from)
    template = owner["spec"]["template"]
    metadata = template.get("metadata", {})
    labels = {key: value for key, value in metadata.get("labels", {}).items() if key != _HASH_LABEL}
    text = json.dumps(template | {"metadata": metadata | {"labels": labels}}, sort_keys=True)
    return hashlib.sha256(text.encode()).hexdigest()[:12]


def inputs_of(pod: Object, unit: str) -> frozenset[str]:
    """See `Revision.inputs`. `unit` is the one that Pulumi declared the pod for."""
    code = [
        one["configMap"]["name"] for one in pod.get("volumes", ()) if one["name"] == constants.CODE_VOLUME
    ]
    references = (
        one.get("valueFrom", {}).get("secretKeyRef", {}) for one in main_container(pod).get("env", ())
    )
    secrets = [one["name"] for one in references if _is_ours(one.get("name", ""), unit)]
    return frozenset([*(f"configmaps/{name}" for name in code), *(f"secrets/{name}" for name in secrets)])


def _read(owner: Object) -> Revision:
    metadata, pod = owner["metadata"], owner["spec"]["template"].get("spec", {})
    annotations = metadata.get("annotations", {})
    labels = metadata.get("labels", {})
    source = source_name(labels.get(constants.UNIT_LABEL, ""), labels.get(constants.GENERATION_LABEL, ""))
    return Revision(
        digest=revision_of(owner),
        declaration=_declaration(metadata),
        image=main_container(pod).get("image", ""),
        inputs=inputs_of(pod, source),
        replicas=owner["spec"]["replicas"],
        is_paused=owner["spec"].get("paused", False),
        number=int(annotations.get(_NUMBER, 0)),
        model_revision=annotations.get(constants.MODEL_REVISION_ANNOTATION, ""),
        failure=read_replica_failure(owner),
    )


def _is_ours(secret: str, unit: str) -> bool:
    """Pulumi adds eight hexadecimal digits to the name that it is given."""
    return re.fullmatch(f"{re.escape(unit)}{constants.VARIABLES_SUFFIX}-[0-9a-f]{{8}}", secret) is not None


def _declaration(metadata: Object) -> Declaration | None:
    text = metadata.get("annotations", {}).get(constants.DECLARATION_ANNOTATION)
    try:
        return Declaration.from_json(text) if text else None
    except MalformedError:
        logger.warning("Ignoring %s: its %s was edited", metadata["name"], constants.DECLARATION_ANNOTATION)
        return None
