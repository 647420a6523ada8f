"""How large each of a model's units should be. Pure."""

import math
from dataclasses import dataclass, field

from daskstack.protocol.constants import Shape
from daskstack.protocol.units import Unit

# How long a model keeps its size while its scheduler is away and nobody waits for it.
ABSENCE_SECONDS = 600
# A client that has just connected needs a moment to show in its scheduler's report.
SETTLE_SECONDS = 2


@dataclass(frozen=True)
class Request:
    """A scheduler's latest word."""

    workers: dict[str, int] = field(default_factory=dict)
    retire: frozenset[str] = frozenset()
    idle: bool = False


@dataclass
class Attention:
    """Who is interested in a model. A restarted controller relearns it within moments."""

    request: Request | None = None
    absent_since: float = 0
    callers: int = 0
    last_call: float = -math.inf


def should_be_awake(scheduler: Unit, shapes: list[Shape], attention: Attention, now: float) -> bool:
    if attention.callers or math.isinf(scheduler.declaration.idle_timeout):
        return True
    if any(shape.min for shape in shapes):
        return True
    if not scheduler.replicas:
        return False
    if attention.request is None:
        return now - max(attention.absent_since, attention.last_call) < ABSENCE_SECONDS
    return not attention.request.idle or now - attention.last_call < SETTLE_SECONDS


def sizes(units: list[Unit], attention: Attention, now: float) -> dict[str, int]:
    """The replicas for each unit, by name. Whatever a scheduler asks, the declared limits hold."""
    groups = [(unit, unit.declaration.shape) for unit in units if unit.declaration.shape]
    scheduler = next((unit for unit in units if not unit.declaration.shape), None)
    if scheduler is None:
        # Half deployed, or half destroyed.
        return {}
    if not should_be_awake(scheduler, [shape for _, shape in groups], attention, now):
        return {unit.name: 0 for unit in units}
    asked = attention.request.workers if attention.request else {}
    abandoned = attention.request is None and now - attention.absent_since >= ABSENCE_SECONDS
    wanted = {scheduler.name: 1}
    for unit, shape in groups:
        count = 0 if abandoned else asked.get(shape.name, unit.replicas)
        wanted[unit.name] = max(shape.min, min(count, shape.max))
    return wanted
