"""What the components need of a target."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import pulumi

from daskstack.plan import GroupPlan, SchedulerPlan
from daskstack.spec import ModelSpec


@dataclass(frozen=True)
class SchedulerParts:
    """A model's scheduler as deployed: what its groups and its clients need of it."""

    address: pulumi.Input[str]
    # A Deployment, or on `local` the file that stands for one.
    workload: pulumi.Resource
    # The model's certificate: a Secret, or on `local` its files.
    certificate: Any
    service: pulumi.Resource | None = None
    environment: Any = None
    # The ServiceAccount of a model that uses Google Cloud.
    account: pulumi.Resource | None = None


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
    def access(self) -> dict[str, Any]:
        """The outputs that say how to reach this site."""

    def publish(self, outputs: dict[str, Any]) -> pulumi.Resource | None:
        """Leave the outputs where jobs on this site can find them."""
        return None
