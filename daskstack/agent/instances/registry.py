"""A model's groups, and the workers that have joined each."""

from collections import defaultdict
from collections.abc import Iterable

from distributed.scheduler import WorkerState

from daskstack.protocol.constants import Shape
from daskstack.protocol.units import Trouble, Unit

# The key under which a worker introduces itself.
INTRODUCTION = "daskstack"


def group_of(worker: WorkerState) -> str | None:
    """None for a worker that somebody started by hand."""
    return worker.extra.get(INTRODUCTION, {}).get("group")  # type: ignore[no-any-return]


def instance_of(worker: WorkerState) -> str:
    return worker.extra.get(INTRODUCTION, {}).get("instance", worker.address)  # type: ignore[no-any-return]


def gpu_fault_of(worker: WorkerState) -> str | None:
    return worker.extra.get(INTRODUCTION, {}).get("gpu_fault")  # type: ignore[no-any-return]


def marker_resource(group: str) -> str:
    """What a group's workers advertise where Dask's private hooks cannot be used."""
    return f"group:{group}"


class Fleet:
    """Scaling counts instances, not Dask workers: a pod with several GPUs holds a process for each."""

    def __init__(self) -> None:
        self.shapes: dict[str, Shape] = {}
        self.units: dict[str, Unit] = {}
        self.default: str | None = None
        self.environments: dict[str, dict[str, str]] = {}
        self.workers: dict[str | None, set[WorkerState]] = defaultdict(set)
        self.instances: dict[str | None, dict[str, list[WorkerState]]] = defaultdict(dict)
        # Instances that have joined at some time: when one of these crashes, its image is not to blame.
        self.proven: set[str] = set()

    def learn_environment(self, worker: WorkerState) -> bool:
        """Returns whether a joining worker has something other installed than its group had."""
        # Taken out, or it would be part of every `scheduler_info`.
        group, environment = group_of(worker), worker.extra.get(INTRODUCTION, {}).pop("environment", None)
        if group is None or environment in (None, self.environments.get(group)):
            return False
        self.environments[group] = environment
        return True

    def declare(self, units: Iterable[Unit]) -> bool:
        """Take the controller's latest view. Returns whether any shape changed."""
        groups = [(unit.declaration.shape, unit) for unit in units if unit.declaration.shape]
        before = self.shapes
        self.shapes = {shape.name: shape for shape, _ in groups}
        self.units = {shape.name: unit for shape, unit in groups}
        self.default = next((shape.name for shape, _ in groups if shape.default), None)
        existing = {instance.name for _, unit in groups for instance in unit.instances}
        self.proven &= existing | {name for joined in self.instances.values() for name in joined}
        return self.shapes != before

    def add(self, worker: WorkerState) -> None:
        group = group_of(worker)
        self.workers[group].add(worker)
        self.instances[group].setdefault(instance_of(worker), []).append(worker)
        self.proven.add(instance_of(worker))

    def remove(self, address: str) -> WorkerState | None:
        worker = next(
            (one for group in self.workers.values() for one in group if one.address == address), None
        )
        if worker:
            group, instance = group_of(worker), instance_of(worker)
            self.workers[group].remove(worker)
            self.instances[group][instance].remove(worker)
            if not self.instances[group][instance]:
                del self.instances[group][instance]
        return worker

    def trouble(self, group: str) -> Trouble | None:
        """Why the group's new workers are not here yet."""
        return self.units[group].trouble(ignoring=frozenset(self.proven))
