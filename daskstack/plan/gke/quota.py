"""The Compute Engine quota that full pools need."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping

from daskstack.plan.gke.pools import PoolPlan

_GENERAL_CPUS = ("e2", "n1", "g2")
_OWN_CPU_METRIC = ("n2", "n2d", "c2", "c2d", "c3", "t2a", "t2d", "m1", "m2", "m3", "a2")
_OWN_GPU_METRIC = ("T4", "P4", "V100", "P100", "L4", "A100", "A100_80GB")


def quotas(pools: Iterable[PoolPlan], counts: Mapping[str, int] | None = None) -> dict[str, int]:
    """By Google's metric, for `counts` nodes of each pool. By default they are full, with an upgrade's spare.

    Placeholders' nodes are among a pool's `max_nodes`, so `warm` needs no more than that.
    """
    needed: Counter[str] = Counter()
    for pool in pools:
        if node := pool.node:
            nodes = pool.spec.max_nodes + pool.spare_nodes if counts is None else counts[pool.name]
            vcpus, gpus = math.ceil(nodes * node.machine.vcpus), nodes * node.gpu_count
            needed.update(
                {_cpu_metric(node.machine.family, pool.spec.spot): vcpus, "CPUS_ALL_REGIONS": vcpus}
            )
            if node.gpu:
                needed.update({_gpu_metric(node.gpu, pool.spec.spot): gpus, "GPUS_ALL_REGIONS": gpus})
    return dict(sorted(needed.items()))


def _cpu_metric(family: str, spot: bool) -> str:
    if spot:
        return "PREEMPTIBLE_CPUS"
    if family in _GENERAL_CPUS:
        return "CPUS"
    return f"{family.upper()}_CPUS" if family in _OWN_CPU_METRIC else f"CPUS_PER_VM_FAMILY ({family.upper()})"


def _gpu_metric(gpu: str, spot: bool) -> str:
    model = gpu.removeprefix("nvidia-").removeprefix("tesla-").upper().replace("-", "_")
    if model not in _OWN_GPU_METRIC:
        model = model.removesuffix("_80GB").removesuffix("_141GB")
    if spot:
        return f"PREEMPTIBLE_NVIDIA_{model}_GPUS"
    return f"NVIDIA_{model}_GPUS" if model in _OWN_GPU_METRIC else f"GPUS_PER_GPU_FAMILY (NVIDIA_{model})"
