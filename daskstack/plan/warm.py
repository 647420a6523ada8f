"""What `warm` takes of a stack's pools, and where it cannot do what it says."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from daskstack.plan.findings import Finding, describe
from daskstack.plan.kubernetes.rooms import room_of
from daskstack.plan.units import GroupPlan, StackPlan
from daskstack.protocol.warm import Claim, placeholders
from daskstack.spec.yaml_reader import KeyPath


def warm_groups(stack: StackPlan) -> list[GroupPlan]:
    """Those that have placeholders. `check_group` tells of any whose requests cannot be read."""
    return [
        plan
        for name, model in stack.spec.models.items()
        if stack.spec.target != "local" and any(one.warm for one in stack.spec.groups_of(model).values())
        for plan in stack.groups(name, model)
        if plan.warm and not _fault(stack, plan)
    ]


def warm_nodes(stack: StackPlan, groups: Iterable[GroupPlan]) -> dict[str, float]:
    """By pool, the nodes that placeholders take while the models of `groups` are awake and at their `min`."""
    planned = [(plan, room_of(stack, plan)) for plan in groups]
    rooms = {one.name: one for _, one in planned}
    claims = (Claim(one.name, plan.warm, plan.shape.max - plan.shape.min) for plan, one in planned)
    nodes: dict[str, float] = defaultdict(float)
    for name, count in placeholders({name: one.room for name, one in rooms.items()}, claims).items():
        pool = stack.pools.get(rooms[name].room.pool)
        if count and pool and pool.node and (per_node := pool.node.holds(rooms[name].size)):
            nodes[pool.name] += count / per_node
    return dict(nodes)


def check_group(stack: StackPlan, plan: GroupPlan) -> Iterator[Finding]:
    if not plan.warm:
        return
    path = _written_at(stack, plan)
    if stack.spec.target == "local":
        message = "this keeps room on a cluster's nodes, so it has no effect on the target local."
        yield Finding(path, f"{message} Set it in the file of a stack that has nodes.", refuses=False)
        return
    if stack.spec.kubernetes.create_priority_class is False:
        message = "placeholders need a PriorityClass, and kubernetes.create_priority_class is false."
        yield Finding(path, f"{message} Remove one of the two.")
    if fault := _fault(stack, plan):
        yield Finding(path, f"a placeholder copies the pod_template's requests, and there {fault}. Mend it.")
    elif (pool := stack.pools.get(plan.pool or "")) and (node := pool.node):
        size = room_of(stack, plan).size
        if node.holds(plan.size) and not node.holds(size):
            yield Finding(
                path,
                f"with the requests of its pod_template, a worker needs room for {{{describe(size)}}}, "
                f"which no node of the pool {pool.name!r} has. Make it smaller, or use a larger machine.",
            )


def check_stack(stack: StackPlan) -> Iterator[Finding]:
    groups = warm_groups(stack)
    headroom: dict[tuple[str, str], int] = defaultdict(int)
    for plan in groups:
        headroom[plan.shape.name, plan.shape.pool] += plan.shape.max - plan.shape.min
    services = [stack.controller()] if groups and stack.priority_class else []
    services += [stack.scheduler(name, model) for name, model in stack.spec.models.items() if services]
    patient = {one.pool for one in services if one.priority_class == stack.priority_class} - {None}
    for plan in groups:
        path, usable = _written_at(stack, plan), headroom[plan.shape.name, plan.shape.pool]
        if plan.warm > usable:
            yield Finding(
                path,
                f"between min and max, the models with this group can add only {usable} of these "
                f"{plan.warm} workers, and no room is kept for more. Lower this, or raise max.",
                refuses=False,
            )
        if plan.pool in patient:
            yield Finding(
                path,
                f"a scheduler or the controller also runs on the pool {plan.pool!r}, and those preempt no "
                "placeholder: one may wait for a node beside unused room. Give them another pool.",
                refuses=False,
            )


def _fault(stack: StackPlan, plan: GroupPlan) -> str:
    try:
        room_of(stack, plan)
    except ValueError as error:
        return str(error)
    return ""


def _written_at(stack: StackPlan, plan: GroupPlan) -> KeyPath:
    """The shared group unless the model changed it, so that 60 models give one message."""
    shared = stack.spec.groups.get(plan.shape.name)
    owner = () if shared and shared.warm == plan.warm else ("models", plan.model)
    return (*owner, "groups", plan.shape.name, "warm")
