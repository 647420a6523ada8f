"""Which nodes a pod may run on."""

from dataclasses import dataclass

from daskstack.spec import PodSettings, StackSpec, Toleration

GPU_RESOURCE = "nvidia.com/gpu"
GKE_POOL_LABEL = "cloud.google.com/gke-nodepool"

_GPU_TOLERATION = Toleration(key=GPU_RESOURCE, operator="Exists", effect="NoSchedule")


@dataclass(frozen=True)
class Placement:
    node_selector: dict[str, str]
    tolerations: list[Toleration]


def place(stack: StackSpec, pool_name: str | None, settings: PodSettings, gpus: int = 0) -> Placement:
    """The pool's selector and tolerations, joined to those that the user gave."""
    selector: dict[str, str] = {}
    tolerations = [_GPU_TOLERATION] if gpus else []
    if pool_name in stack.pools:
        pool = stack.pools[pool_name]
        selector = pool.node_selector or {GKE_POOL_LABEL: pool_name}
        tolerations += pool.tolerations
    tolerations += [toleration for toleration in settings.tolerations if toleration not in tolerations]
    return Placement(settings.node_selector | selector, tolerations)
