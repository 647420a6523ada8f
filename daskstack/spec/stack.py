"""A whole stack, and the checks that span its sections."""

from collections.abc import Iterator
from typing import Literal

from daskstack.errors import suggest
from daskstack.spec.base import Conflict, Section, within
from daskstack.spec.gke import GkeSpec
from daskstack.spec.pod_settings import Image, PodSettings
from daskstack.spec.pools import SYSTEM_POOL, PoolSpec, system_pool
from daskstack.spec.schedules import ScheduleSpec
from daskstack.spec.values import DnsLabel, FiniteSeconds, Name, PositiveCount, Text, UserId
from daskstack.spec.workloads import ControllerSpec, GroupSpec, ModelSpec, SchedulerSpec
from daskstack.spec.yaml_reader import KeyPath

# Of all models together. Each is a Deployment.
MAX_GROUPS = 50_000


class KubernetesSpec(Section):
    namespace: DnsLabel | None = None
    create_namespace: bool = True
    kubeconfig: Text | None = None
    context: Text | None = None
    pod_security: Literal["baseline", "restricted"] = "baseline"
    run_as_user: UserId = 1001
    network_policy: bool = True
    allow_namespaces: list[DnsLabel] = []
    disruption_budgets: bool = True
    # By default only on gke, whose deployer has the right to make objects outside a namespace.
    create_priority_class: bool | None = None
    placeholder_image: Image | None = None


class CertificatesSpec(Section):
    validity: FiniteSeconds = 730 * 86400
    generation: PositiveCount = 1


class StackSpec(PodSettings):
    """One environment: where it runs, its pools, its worker shapes and its models."""

    target: Literal["local", "kubernetes", "gke"] = "local"
    gke: GkeSpec = GkeSpec.model_construct()
    kubernetes: KubernetesSpec = KubernetesSpec.model_construct()
    certificates: CertificatesSpec = CertificatesSpec.model_construct()
    controller: ControllerSpec = ControllerSpec.model_construct()
    scheduler: SchedulerSpec = SchedulerSpec.model_construct()
    pools: dict[Name, PoolSpec] = {}
    groups: dict[Name, GroupSpec] = {}
    models: dict[Name, ModelSpec] = {}
    schedules: dict[Name, ScheduleSpec] = {}

    def groups_of(self, model: ModelSpec) -> dict[str, GroupSpec]:
        """A model's groups with its overrides applied. A model that names none has them all."""
        if "groups" not in model.model_fields_set:
            return dict(self.groups)
        return {name: self.group(name, override) for name, override in model.groups.items()}

    def group(self, name: str, override: GroupSpec) -> GroupSpec:
        declared = self.groups.get(name)
        if declared and override.per_node:
            # The nearer per_node takes the place of the farther sizes.
            kept = declared.model_fields_set - {"cpu", "memory", "gpus"}
            declared = GroupSpec.model_construct(**{key: getattr(declared, key) for key in kept})
        return declared.overridden_by(override) if declared else override

    def all_pools(self) -> dict[str, PoolSpec]:
        """The declared pools, and on `gke` the system pool."""
        if self.target != "gke":
            return self.pools
        return self.pools | {SYSTEM_POOL: system_pool(self.pools.get(SYSTEM_POOL))}

    def conflicts(self) -> Iterator[Conflict]:
        if (groups := sum(len(self._groups_named_by(model)) for model in self.models.values())) > MAX_GROUPS:
            message = (
                f"these have {groups:,} groups in all, and the limit is {MAX_GROUPS:,}. A model that names "
                "no groups has them all: list those that each needs, or split the stack."
            )
            yield Conflict(("models",), message)
            return  # the other checks visit each of those groups
        yield from within(("controller",), self.controller.limit_conflicts())
        yield from within(("scheduler",), self.scheduler.limit_conflicts())
        if self.target == "gke":
            yield from within(("gke",), self.gke.conflicts())
            for name, pool in self.pools.items():
                yield from within(("pools", name), pool.conflicts())
        yield from self.pool_conflicts(("controller",), self.controller.pool)
        yield from self.pool_conflicts(("scheduler",), self.scheduler.pool)
        for name, group in self.groups.items():
            yield from self.group_conflicts(("groups", name), group, group)
        for name, model in self.models.items():
            path = ("models", name)
            yield from self.model_conflicts(path, model)
            if not self.groups_of(model):
                message = "a model needs a worker group. Declare one under groups, and name it here."
                yield Conflict((*path, "groups"), message, reads=(("groups",),))
            for group_name in model.groups:
                if group_name not in self.groups:
                    message = f"the group {group_name!r} is not declared. {suggest(group_name, self.groups)}"
                    yield Conflict((*path, "groups", group_name), message, reads=(("groups", group_name),))
        for name, schedule in self.schedules.items():
            yield from schedule.model_conflicts(("schedules", name), self.models)

    def _groups_named_by(self, model: ModelSpec) -> dict[str, GroupSpec]:
        return model.groups if "groups" in model.model_fields_set else self.groups

    def model_conflicts(self, path: KeyPath, model: ModelSpec) -> Iterator[Conflict]:
        if model.scheduler.model_fields_set & {"cpu", "cpu_limit"}:
            scheduler = self.scheduler.overridden_by(model.scheduler)
            yield from within((*path, "scheduler"), scheduler.limit_conflicts())
        yield from self.pool_conflicts((*path, "scheduler"), model.scheduler.pool)
        if self.target != "local" and all(level.image is None for level in (self, model)):
            message = f"on the target {self.target} a model needs an image that holds Python and Dask."
            yield Conflict((*path, "image"), message, reads=(("image",),))
        groups = self.groups_of(model)
        if self.target == "gke" and model.uses_google:
            yield from self._identity_conflicts(path, model, groups)
        for name, override in model.groups.items():
            yield from self.group_conflicts((*path, "groups", name), groups[name], override)
        for name, group in groups.items():
            if group.fallback in self.groups.keys() - groups.keys():
                message = f"the group {name!r} falls back on {group.fallback!r}. Add that to this model too."
                yield Conflict((*path, "groups"), message)

    def _identity_conflicts(
        self, path: KeyPath, model: ModelSpec, groups: dict[str, GroupSpec]
    ) -> Iterator[Conflict]:
        key = "google_service_account" if model.google_service_account else "buckets"
        if model.google_service_account and (model.buckets.read or model.buckets.write):
            message = "its pods act as google_service_account. Grant the buckets to that, or remove it."
            yield Conflict((*path, "buckets"), message)
        levels = (self, self.scheduler, model, model.scheduler, *groups.values())
        if account := next(filter(None, (level.service_account for level in levels)), None):
            message = (
                "this gives the model a Kubernetes account of its own, and service_account names "
                f"{account!r}. Remove one of the two."
            )
            yield Conflict((*path, key), message)

    def group_conflicts(self, path: KeyPath, group: GroupSpec, written: GroupSpec) -> Iterator[Conflict]:
        """Faults of `group`, as far as they come from the keys that `written` sets at `path`."""
        name = str(path[-1])
        yield from self.pool_conflicts(path, written.pool)
        if bounds := sorted(written.model_fields_set & {"min", "max"}):
            reads = tuple((*place, key) for place in (path, ("groups", name)) for key in ("min", "max"))
            for conflict in group.range_conflicts():
                yield Conflict((*path, bounds[-1]), conflict.message, reads)
        if written.model_fields_set & {"worker", "cuda", "gpus"}:
            yield from within(path, group.cuda_conflicts())
        others = [other for other in self.groups if other != name]
        if written.fallback and name in self.groups and written.fallback not in others:
            message = f"{written.fallback!r} is not another group. {suggest(written.fallback, others)}"
            yield Conflict((*path, "fallback"), message, reads=(("groups", written.fallback),))

    def pool_conflicts(self, path: KeyPath, pool: str | None) -> Iterator[Conflict]:
        if pool == SYSTEM_POOL and self.target == "gke":
            return
        # A local stack needs no pools; where it declares some, its names are checked all the same.
        if pool is not None and pool not in self.pools and (self.pools or self.target != "local"):
            message = f"the pool {pool!r} is not declared under pools. {suggest(pool, self.pools)}"
            yield Conflict((*path, "pool"), message, reads=(("pools", pool),))
