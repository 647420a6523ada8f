"""The room that `warm` keeps, and how many placeholders that takes. The controller and `cost` count alike."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass


@dataclass(frozen=True)
class Room:
    """One Deployment of placeholders, for the workers of one group that have one size and one placement."""

    pool: str
    # Equal for the rooms of a group that differ only in size.
    family: str
    # By Kubernetes' name for each resource. CPU is in millicores.
    requests: dict[str, int]

    def holds(self, other: "Room") -> bool:
        return self.family == other.family and all(
            amount <= self.requests.get(name, 0) for name, amount in other.requests.items()
        )


@dataclass(frozen=True)
class Claim:
    """What an awake model asks of a room."""

    room: str
    warm: int
    # The workers that it may still add before it reaches its `max`.
    headroom: int

    @property
    def usable(self) -> int:
        return max(0, min(self.warm, self.headroom))


def placeholders(rooms: Mapping[str, Room], claims: Iterable[Claim]) -> dict[str, int]:
    """For each room: the greatest `warm` that is asked of it, but no more than the models could use.

    A larger placeholder of the same family also serves the smaller workers.
    """
    asked: dict[str, list[Claim]] = {}
    for claim in claims:
        if claim.usable and claim.room in rooms:
            asked.setdefault(claim.room, []).append(claim)
    counts = dict.fromkeys(rooms, 0)
    for name in sorted(asked, key=lambda name: (-sum(rooms[name].requests.values()), name)):
        serving = [other for other in asked if rooms[other].holds(rooms[name])]
        together = _shared([claim for other in serving for claim in asked[other]])
        lacking = together - sum(counts[other] for other in serving)
        counts[name] = max(0, min(lacking, _shared(asked[name])))
    return counts


def _shared(claims: list[Claim]) -> int:
    return min(max(claim.warm for claim in claims), sum(claim.usable for claim in claims))
