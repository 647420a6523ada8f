"""What the components need of a target."""

import hashlib
import json
from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import pulumi

from daskstack.components.code_archive import code_digest
from daskstack.plan import GroupPlan, SchedulerPlan, StackPlan
from daskstack.plan.schedules import SchedulePlan
from daskstack.spec import ModelSpec


@dataclass(frozen=True)
class SchedulerParts:
    """A model's scheduler as deployed: what its groups and its clients need of it."""

    address: pulumi.Input[str]
    # A Deployment, or on `local` the file that stands for one.
    workload: pulumi.Resource
    # The model's certificate: a Secret, or on `local` its files.
    certificate: Any
    # From `model_revision`.
    revision: pulumi.Input[str]
    service: pulumi.Resource | None = None
    image: Any = None
    environment: Any = None
    # The ServiceAccount of a model that uses Google Cloud.
    account: pulumi.Resource | None = None
    # On Kubernetes, what its pod mounts. The pods of the model's schedules mount the same.
    mounts: Any = None


def model_revision(stack: StackPlan, plan: SchedulerPlan, model: ModelSpec) -> pulumi.Output[str]:
    """Changes with what a scheduler and its groups have in common, and stands on each of them.

    Pulumi updates them one by one, and by this the controller tells when it is done.
    """
    # Of outputs only the image counts, since a digest of a secret would let it be guessed.
    settings = json.dumps(plan.settings.model_dump(exclude={"image"}), default=lambda _: None, sort_keys=True)
    shared = digest_of([code_digest(), stack.spec.certificates.generation, settings, repr(model.local)])
    return pulumi.Output.from_input(plan.settings.image).apply(lambda image: f"{shared}-{digest_of(image)}")


def without_image(revision: pulumi.Input[str]) -> pulumi.Output[str]:
    """A model's revision for a group with an image of its own, which the model's new image leaves alone."""
    return pulumi.Output.from_input(revision).apply(lambda text: text.partition("-")[0])


def digest_of(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:12]


class Site(ABC):
    """Where a stack runs. Building one makes what all models share, the controller included."""

    controller: pulumi.Resource
    controller_address: pulumi.Input[str]
    namespace: pulumi.Resource | None = None

    @abstractmethod
    def add_scheduler(
        self, plan: SchedulerPlan, model: ModelSpec, parent: pulumi.Resource
    ) -> SchedulerParts: ...

    @abstractmethod
    def add_group(
        self, plan: GroupPlan, scheduler: SchedulerParts, parent: pulumi.Resource
    ) -> pulumi.Resource: ...

    @abstractmethod
    def add_schedule(
        self, plan: SchedulePlan, scheduler: SchedulerParts, parent: pulumi.Resource
    ) -> pulumi.Resource: ...

    @abstractmethod
    def access(self) -> dict[str, Any]:
        """The outputs that say how to reach this site."""

    def publish(self, outputs: dict[str, Any]) -> pulumi.Resource | None:
        """Leave the outputs where jobs on this site can find them."""
        return None
