"""Which instances to drain when a group shrinks. Pure."""

import math
from collections import Counter
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from dask.utils import format_bytes

from daskstack.agent.scaling.demand import MEMORY_TARGET
from daskstack.protocol.units import Shape


@dataclass(frozen=True)
class Candidate:
    """A serving instance, with what draining it would cost."""

    name: str
    tasks: int = 0
    stored_bytes: int = 0
    # Of the results that no worker outside the group has. At least 1 if there are any.
    unique_bytes: int = 0
    # Why it cannot be drained, such as an actor.
    blocked_reason: str | None = None
    # Empty on `local`.
    node: str = ""
    # Until its running tasks are likely to have ended.
    seconds_left: float = 0


@dataclass
class ScaleDown:
    to_drain: list[str] = field(default_factory=list)
    # Why some surplus instances stay, and how many of their bytes no other worker has room for.
    reason: str | None = None
    unmovable_bytes: int = 0


def room(shape: Shape, stored_bytes: int) -> int:
    return max(int(MEMORY_TARGET * shape.memory) - stored_bytes, 0)


def choose_to_drain(
    shape: Shape,
    candidates: Collection[Candidate],
    surplus: int,
    room_elsewhere: int,
    shared_nodes: Collection[str] = (),
) -> ScaleDown:
    """The candidates that are best to lose, as long as the remaining workers can hold their results."""
    outcome = ScaleDown()
    free = room_elsewhere + sum(room(shape, one.stored_bytes) for one in candidates)
    to_move = 0
    staying: list[Candidate] = []
    for one in _best_to_lose(candidates, shared_nodes):
        if len(outcome.to_drain) == surplus:
            break
        free_after = free - room(shape, one.stored_bytes)
        moves_anything = to_move + one.unique_bytes > 0
        if one.blocked_reason or (moves_anything and to_move + one.unique_bytes >= free_after):
            staying.append(one)
        else:
            outcome.to_drain.append(one.name)
            free = free_after
            to_move += one.unique_bytes
    staying = staying[: surplus - len(outcome.to_drain)]
    if staying:
        outcome.unmovable_bytes = sum(max(one.unique_bytes, 1) for one in staying if not one.blocked_reason)
        size = format_bytes(outcome.unmovable_bytes)
        no_room = f"{size} of results are still wanted, and no other worker has room"
        outcome.reason = f"keeping {len(staying)} more: {staying[0].blocked_reason or no_room}"
    return outcome


def sparing_paid(
    outcome: ScaleDown, candidates: Collection[Candidate], shared_nodes: Collection[str]
) -> ScaleDown:
    """Spares the instances whose nodes would stay in use without them."""
    leaving = set(outcome.to_drain)
    paid = {*shared_nodes, *(one.node for one in candidates if one.name not in leaving)} - {""}
    spared = {one.name for one in candidates if one.node in paid} & leaving
    if not spared:
        return outcome
    reason = f"keeping {len(spared)} more: their nodes are in use anyway, and a new node is slow"
    to_drain = [name for name in outcome.to_drain if name not in spared]
    return replace(outcome, to_drain=to_drain, reason=outcome.reason or reason)


def cheaper_groups(shape: Shape, shapes: Mapping[str, Shape]) -> list[str]:
    """From the cheapest up."""

    def rank(one: Shape) -> tuple[object, ...]:
        return one.size, not one.default, one.name

    return [other.name for other in sorted(shapes.values(), key=rank) if rank(other) < rank(shape)]


def cheaper_group_for_results(shape: Shape, result_bytes: int, shapes: Mapping[str, Shape]) -> Shape | None:
    """A group worth starting, so that this group's idle workers can hand over their results and go."""
    for other in sorted(shapes.values(), key=lambda one: (not one.default, one.size)):
        count = math.ceil(result_bytes / room(other, 0))
        saves_money = other.gpus < shape.gpus or count * other.memory < shape.memory
        if other.size < shape.size and count <= other.max and saves_money:
            return other
    return None


def _best_to_lose(candidates: Collection[Candidate], shared_nodes: Collection[str]) -> list[Candidate]:
    """The idlest first. Among those, node by node, so that as many nodes as possible end up empty."""
    staying = {*shared_nodes, *(one.node for one in candidates if one.tasks or one.blocked_reason)}
    instances, unique_bytes = Counter[str](), Counter[str]()
    for one in candidates:
        instances[one.node] += 1
        unique_bytes[one.node] += one.unique_bytes

    def cost(one: Candidate) -> tuple[object, ...]:
        is_kept = one.node in staying
        node = () if is_kept else (instances[one.node], unique_bytes[one.node], one.node)
        return (
            one.blocked_reason is not None,
            one.seconds_left,
            one.tasks,
            is_kept,
            node,
            one.unique_bytes,
            one.name,
        )

    return sorted(candidates, key=cost)
