"""What clients are told of a model. Pure."""

from collections.abc import Mapping

from daskstack.protocol.client_controller import WakeProgress
from daskstack.protocol.reports import GroupReport, GroupStatus, ModelStatus, SchedulerReport
from daskstack.protocol.units import Unit, scheduler_unit, worker_units


def model_status(
    units: list[Unit], report: SchedulerReport | None, worker_seconds: Mapping[str, float]
) -> ModelStatus:
    """From the scheduler's report where there is one, and otherwise from what the platform shows."""
    scheduler, reported = scheduler_unit(units), report.groups if report else {}
    is_on = scheduler is not None and scheduler.replicas > 0
    trouble = scheduler.trouble() if scheduler and report is None else None
    groups = {
        shape.name: GroupStatus(
            **vars(reported.get(shape.name) or _from_platform(unit)),
            default=shape.default,
            min=shape.min,
            max=shape.max,
            worker_seconds=round(worker_seconds.get(unit.name, 0)),
        )
        for unit, shape in sorted(worker_units(units), key=lambda one: (not one[1].default, one[1].name))
    }
    return ModelStatus(
        state="asleep" if not is_on else "awake" if report else "waking",
        reason=str(trouble or ""),
        revision="-".join(sorted(unit.revision for unit in units)),
        clients=report.clients if report else 0,
        groups=groups,
    )


def wake_progress(scheduler: Unit, report: SchedulerReport | None) -> WakeProgress:
    trouble = scheduler.trouble()
    # A scheduler that was just put to sleep stays attached until its pod ends, and must not count as ready.
    is_attached = report is not None and any(instance.name == report.instance for instance in scheduler.live)
    return WakeProgress(
        address=scheduler.declaration.address,
        ready=is_attached and scheduler.replicas > 0,
        reason=str(trouble or ""),
        fatal=trouble is not None and trouble.outlook == "fatal",
    )


def _from_platform(unit: Unit) -> GroupReport:
    running = sum(instance.ready for instance in unit.live)
    return GroupReport(
        wanted=unit.replicas,
        starting=max(unit.replicas - running, 0),
        running=running,
        draining=len(unit.instances) - len(unit.live),
        reason=str(unit.trouble() or ""),
    )
