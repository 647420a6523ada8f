"""A model's state, for people. Pure."""

from collections.abc import Mapping

from daskstack.protocol.channel import Message
from daskstack.protocol.units import Unit


def model_status(
    units: list[Unit], report: Message, worker_seconds: Mapping[str, float], *, attached: bool
) -> Message:
    """What the platform shows of a model, completed by what its scheduler reported."""
    scheduler = next((unit for unit in units if not unit.declaration.shape), None)
    is_on = bool(scheduler and scheduler.replicas)
    trouble = scheduler.trouble() if scheduler and not attached else None
    groups = {}
    for unit in units:
        if shape := unit.declaration.shape:
            running = sum(instance.ready for instance in unit.live)
            seen = {
                "wanted": unit.replicas,
                "starting": max(unit.replicas - running, 0),
                "running": running,
                "draining": len(unit.instances) - len(unit.live),
                "waiting_tasks": 0,
                "reason": str(unit.trouble() or ""),
            }
            limits = {"default": shape.default, "min": shape.min, "max": shape.max}
            limits |= {"worker_seconds": round(worker_seconds.get(unit.name, 0))}
            groups[shape.name] = seen | report.get("groups", {}).get(shape.name, {}) | limits
    return {
        "state": "asleep" if not is_on else "awake" if attached else "waking",
        "reason": str(trouble or ""),
        "revision": "-".join(sorted(unit.revision for unit in units)),
        "clients": report.get("clients", 0),
        "groups": dict(sorted(groups.items(), key=lambda item: (not item[1]["default"], item[0]))),
    }
