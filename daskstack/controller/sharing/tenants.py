"""A group of one generation, as one of the users of a pool."""

from dataclasses import dataclass, replace
from functools import cached_property

from daskstack.protocol.scheduler_controller import Demand
from daskstack.protocol.shares import Claim
from daskstack.protocol.units import NODE_COMING, Instance, Shape, Unit


@dataclass(frozen=True)
class Tenant:
    unit: Unit
    shape: Shape
    claim: Claim
    # The instances that are never taken back.
    floor: int

    @classmethod
    def of(cls, unit: Unit, shape: Shape, demand: Demand | None) -> "Tenant":
        """A scheduler that is away, or of an earlier release, cannot give anything back."""
        told = demand.claims.get(shape.name) if demand else None
        asked = demand.workers.get(shape.name, unit.replicas) if demand else unit.replicas
        claim, most = told or Claim(asked, asked), shape.max + 1
        reserved = _between(0, claim.reserved, most)
        floor = max(shape.min, reserved if told else unit.replicas)
        awaited = _between(0, claim.awaited, most - reserved)
        need = _between(max(floor, reserved + awaited), claim.need, most)
        wanted = _between(need, claim.wanted, most)
        return cls(
            unit, shape, replace(claim, wanted=wanted, need=need, awaited=awaited, reserved=reserved), floor
        )

    @property
    def name(self) -> str:
        return self.unit.name

    @property
    def model(self) -> str:
        return self.unit.declaration.model

    @property
    def owner(self) -> tuple[str, str]:
        """Its model and generation, which have one scheduler."""
        return self.model, self.unit.declaration.generation

    @property
    def is_active(self) -> bool:
        return bool(self.claim.wanted or self.unit.instances)

    @cached_property
    def without_node(self) -> list[Instance]:
        return [one for one in self.unit.instances if one.step == "node"]

    @cached_property
    def placed(self) -> int:
        """Its instances that have a node, or the promise of one."""
        coming = sum(
            one.trouble is not None and one.trouble.reason == NODE_COMING for one in self.without_node
        )
        return coming + sum(bool(one.node) for one in self.unit.instances)

    @cached_property
    def stopping(self) -> int:
        """Those that still take room."""
        return sum(one.phase == "stopping" and one.step != "node" for one in self.unit.instances)


def _between(least: int, value: int, most: int) -> int:
    return max(least, min(value, most))
