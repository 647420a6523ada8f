"""What jobs and operators have asked of a model's groups. Pure."""

import math
from collections.abc import Collection
from dataclasses import dataclass

from daskstack.agent.scaling.target import Bounds, agree
from daskstack.protocol.constants import Shape


@dataclass(frozen=True)
class Hold:
    bounds: Bounds
    expires: float = math.inf


class Holds:
    """A job's holds end with its connection, and an operator's with the clock."""

    def __init__(self) -> None:
        self._by_owner: dict[str, dict[str, Hold]] = {}

    def __bool__(self) -> bool:
        return bool(self._by_owner)

    def set(self, owner: str, group: str, hold: Hold) -> None:
        self._by_owner.setdefault(owner, {})[group] = hold

    def release(self, owner: str) -> None:
        self._by_owner.pop(owner, None)

    def expire(self, now: float) -> None:
        current = {
            owner: {group: hold for group, hold in holds.items() if hold.expires > now}
            for owner, holds in self._by_owner.items()
        }
        self._by_owner = {owner: holds for owner, holds in current.items() if holds}

    def bounds(self, shape: Shape, jobs_at_work: Collection[str]) -> Bounds:
        """A job that has work and asked nothing asks for the declared range, so no other can starve it."""
        asks = {
            owner: holds[shape.name].bounds for owner, holds in self._by_owner.items() if shape.name in holds
        }
        silent = [Bounds(shape.min, shape.max) for job in jobs_at_work if job not in asks]
        return agree(shape, [*asks.values(), *silent])
