"""A unit is a set of identical processes: the controller, a scheduler, or a worker group."""

import math
from dataclasses import dataclass

from daskstack.contract import GROUP_LABEL, MODEL_LABEL, ROLE_LABEL, STACK_LABEL, UNIT_LABEL, Shape
from daskstack.plan.names import label_value, object_name
from daskstack.plan.placement import Placement, place
from daskstack.spec import GroupSpec, ModelSpec, PodSettings, StackSpec
from daskstack.spec.settings import nearest
from daskstack.spec.workloads import DEFAULT_CONTROLLER_IMAGE

# The controller runs no model code, so it takes only the stack's settings that let a pod start.
_INHERITED_BY_CONTROLLER = (
    "image_pull_policy",
    "image_pull_secrets",
    "node_selector",
    "tolerations",
    "labels",
    "annotations",
)


@dataclass(frozen=True)
class UnitPlan:
    name: str
    labels: dict[str, str]
    cores: float
    memory: int
    settings: PodSettings
    pool: str | None
    placement: Placement


@dataclass(frozen=True)
class SchedulerPlan(UnitPlan):
    model: str
    idle_timeout: float
    starts_awake: bool


@dataclass(frozen=True)
class GroupPlan(UnitPlan):
    model: str
    shape: Shape


@dataclass(frozen=True)
class StackPlan:
    """Plans the units of the stack `name` in the environment `env`."""

    env: str
    name: str
    spec: StackSpec

    def object_name(self, *parts: str, role: str = "") -> str:
        # The environment is part of every name, so two of them can share a namespace.
        stack = (self.env,) if self.name == self.env else (f"{self.env}-{self.name}",)
        return object_name(*stack, *parts, role=role)

    @property
    def id(self) -> str:
        return self.object_name()

    @property
    def namespace(self) -> str:
        return self.spec.kubernetes.namespace or f"dask-{self.id}"

    def controller(self) -> UnitPlan:
        spec = self.spec.controller
        inherited = {key: getattr(self.spec, key) for key in _INHERITED_BY_CONTROLLER}
        settings = nearest(PodSettings(image=DEFAULT_CONTROLLER_IMAGE, **inherited), spec)
        name = self.object_name(role="controller")
        pool = spec.pool or self.spec.scheduler.pool
        return UnitPlan(
            name=name,
            labels=self._labels(name, "controller"),
            cores=spec.cpu,
            memory=spec.memory,
            settings=settings,
            pool=pool,
            placement=place(self.spec, pool, settings),
        )

    def scheduler(self, model_name: str, model: ModelSpec) -> SchedulerPlan:
        spec = self.spec.scheduler.overridden_by(model.scheduler)
        settings = nearest(self.spec, self.spec.scheduler, model, model.scheduler)
        name = self.object_name(model_name, role="scheduler")
        has_minimum = any(group.min for group in self.spec.groups_of(model).values())
        return SchedulerPlan(
            name=name,
            labels=self._labels(name, "scheduler") | {MODEL_LABEL: label_value(model_name)},
            cores=spec.cpu,
            memory=spec.memory,
            settings=settings,
            pool=spec.pool,
            placement=place(self.spec, spec.pool, settings),
            model=model_name,
            idle_timeout=spec.idle_timeout,
            starts_awake=has_minimum or math.isinf(spec.idle_timeout),
        )

    def group(
        self, model_name: str, model: ModelSpec, group_name: str, group: GroupSpec, *, default: bool
    ) -> GroupPlan:
        settings = nearest(self.spec, model, group)
        name = self.object_name(model_name, group_name, role="worker")
        owners = {MODEL_LABEL: label_value(model_name), GROUP_LABEL: label_value(group_name)}
        return GroupPlan(
            name=name,
            labels=self._labels(name, "worker") | owners,
            cores=group.cpu,
            memory=group.memory,
            settings=settings,
            pool=group.pool,
            placement=place(self.spec, group.pool, settings, group.gpus),
            model=model_name,
            shape=_shape(group_name, group, default=default),
        )

    def groups(self, model_name: str, model: ModelSpec) -> list[GroupPlan]:
        return [
            self.group(model_name, model, name, group, default=index == 0)
            for index, (name, group) in enumerate(self.spec.groups_of(model).items())
        ]

    def _labels(self, unit: str, role: str) -> dict[str, str]:
        return {STACK_LABEL: self.id, UNIT_LABEL: unit, ROLE_LABEL: role}


def _shape(name: str, group: GroupSpec, *, default: bool) -> Shape:
    gpus = {"GPU": float(group.gpus)} if group.gpus else {}
    return Shape(
        name=name,
        default=default,
        cores=group.cpu,
        # Dask balances work by threads, so a GPU worker gets one per GPU.
        threads=group.threads or group.gpus or max(1, math.floor(group.cpu)),
        memory=group.memory,
        gpus=group.gpus,
        resources={"MEMORY": float(group.memory), **gpus, **group.resources},
        min=group.min,
        max=group.max,
        idle_timeout=group.idle_timeout,
        start_timeout=group.start_timeout,
        drain_timeout=group.drain_timeout,
        fallback=group.fallback,
    )
