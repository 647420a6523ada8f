"""How large each of a model's units should be. Pure."""

import math
from collections.abc import Mapping
from dataclasses import dataclass

from daskstack.protocol.scheduler_controller import Demand
from daskstack.protocol.units import Shape, Unit, scheduler_unit, worker_units

# How long a model keeps its size while its scheduler is away and nobody waits for it.
ABSENCE_SECONDS = 600
# A client that has just connected needs a moment to show in its scheduler's report.
SETTLE_SECONDS = 2


@dataclass
class Attention:
    """Who is interested in a model. A restarted controller relearns it within moments."""

    # The scheduler's latest. None while no scheduler is attached.
    demand: Demand | None = None
    absent_since: float = 0
    # The open `Wake` requests, and when the latest one ended.
    wakes: int = 0
    last_wake: float = -math.inf


def should_be_awake(scheduler: Unit, shapes: list[Shape], attention: Attention, now: float) -> bool:
    if attention.wakes or math.isinf(scheduler.declaration.idle_timeout):
        return True
    if any(shape.min for shape in shapes):
        return True
    if not scheduler.replicas:
        return False
    if attention.demand is None:
        return now - max(attention.absent_since, attention.last_wake) < ABSENCE_SECONDS
    return not attention.demand.idle or now - attention.last_wake < SETTLE_SECONDS


def sizes(
    units: list[Unit], attention: Attention, now: float, ceilings: Mapping[str, float] | None = None
) -> dict[str, int]:
    """The replicas for each unit, by name. No scheduler gets more than a group's `max` plus one.

    A unit grows no further than its ceiling. Only its scheduler shrinks it, since only that can drain.
    """
    groups, scheduler = worker_units(units), scheduler_unit(units)
    if scheduler is None:
        return {}
    if not should_be_awake(scheduler, [shape for _, shape in groups], attention, now):
        return {unit.name: 0 for unit in units}
    asked = attention.demand.workers if attention.demand else {}
    abandoned = attention.demand is None and now - attention.absent_since >= ABSENCE_SECONDS
    wanted = {scheduler.name: 1}
    for unit, shape in groups:
        count = 0 if abandoned else asked.get(shape.name, unit.replicas)
        count = int(min(count, max((ceilings or {}).get(unit.name, count), unit.replicas)))
        surge = attention.demand is not None and shape.name in attention.demand.surge
        wanted[unit.name] = max(shape.min, min(count, shape.max + surge))
    return wanted
