"""Which workers go when a group shrinks. Pure."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from dask.utils import format_bytes

from daskstack.agent.scaling.demand import MEMORY_TARGET
from daskstack.protocol.constants import Shape


@dataclass(frozen=True)
class Member:
    """An instance that takes work."""

    name: str
    tasks: int = 0
    stored_bytes: int = 0
    # The results that no other worker has.
    unique_results: int = 0
    unique_bytes: int = 0
    # Why it cannot go, such as an actor.
    tie: str = ""


@dataclass
class Retirement:
    leaving: list[str] = field(default_factory=list)
    # Why the others stay, and the bytes that they would need a home for.
    reason: str = ""
    homeless_bytes: int = 0


def room(shape: Shape, stored_bytes: int) -> int:
    return max(int(MEMORY_TARGET * shape.memory) - stored_bytes, 0)


def choose_leavers(shape: Shape, members: Sequence[Member], surplus: int, room_elsewhere: int) -> Retirement:
    """The idlest and emptiest members, as long as those who stay can hold what they leave."""
    outcome = Retirement()
    free = room_elsewhere + sum(room(shape, member.stored_bytes) for member in members)
    to_move = results = 0
    staying: list[Member] = []
    for member in sorted(members, key=lambda one: (bool(one.tie), one.tasks, one.unique_bytes, one.name)):
        if len(outcome.leaving) == surplus:
            break
        free_after = free - room(shape, member.stored_bytes)
        moves_anything = results + member.unique_results > 0
        if member.tie or (moves_anything and to_move + member.unique_bytes >= free_after):
            staying.append(member)
        else:
            outcome.leaving.append(member.name)
            free, to_move, results = (
                free_after,
                to_move + member.unique_bytes,
                results + member.unique_results,
            )
    staying = staying[: surplus - len(outcome.leaving)]
    if staying:
        outcome.homeless_bytes = sum(max(member.unique_bytes, 1) for member in staying if not member.tie)
        size = format_bytes(outcome.homeless_bytes)
        cause = staying[0].tie or f"{size} of results are still wanted, and no other worker has room"
        outcome.reason = f"keeping {len(staying)} more: {cause}"
    return outcome


def cheaper_home(shape: Shape, homeless_bytes: int, shapes: Mapping[str, Shape]) -> Shape | None:
    """A group worth starting, so that this one's idle workers can hand over their results and go."""
    for other in sorted(shapes.values(), key=lambda one: (not one.default, one.size)):
        count = math.ceil(homeless_bytes / room(other, 0))
        saves_money = other.gpus < shape.gpus or count * other.memory < shape.memory
        if other.size < shape.size and count <= other.max and saves_money:
            return other
    return None
