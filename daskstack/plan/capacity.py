"""What each pool holds in all, and the check that a group's workers can fit in that."""

from collections.abc import Iterator

from daskstack.plan.findings import Finding
from daskstack.plan.gke.pools import PoolPlan
from daskstack.protocol.shares import describe_pool
from daskstack.protocol.units import Shape, how_many_fit
from daskstack.spec import PoolSpec


def capacity_of(pool: PoolSpec, on_gke: PoolPlan | None) -> dict[str, float]:
    """What is written, and for the rest what `max_nodes` nodes have room for."""
    capacity: dict[str, float] = {}
    if node := on_gke.node if on_gke else None:
        each = {"gpus": node.room.gpus, "cpu": node.room.millicores / 1000, "memory": node.room.memory}
        capacity = {name: round(amount * pool.max_nodes, 3) for name, amount in each.items() if amount}
    return capacity | pool.capacity.model_dump(exclude_none=True)


def check_group(pool: PoolSpec, shape: Shape) -> Iterator[Finding]:
    for name, amount in pool.capacity.model_dump(exclude_none=True).items():
        if (most := how_many_fit(shape.requests, {name: amount})) < max(shape.min, 1):
            lacking = f"the min of {shape.min} workers" if most else "one worker"
            yield Finding(
                ("pools", shape.pool, "capacity", name),
                f"{describe_pool(shape.pool, {name: amount})} is too small for {lacking} of the group "
                f"{shape.name!r}. Raise this, or lower the group's {'min' if most else name}.",
            )
