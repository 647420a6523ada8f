"""When a schedule starts a run, by the rules of Kubernetes' CronJob controller. Pure."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass
from datetime import datetime, tzinfo

from daskstack.protocol.cron import Calendar, Interval, parse_cron
from daskstack.protocol.job_records import Schedule
from daskstack.protocol.schedules import look_back, zone_of


@dataclass(frozen=True)
class Run:
    id: str
    due: int
    # Whether it has been started already, and only its time is still to be noted.
    exists: bool = False
    # The runs to end first.
    replaces: tuple[str, ...] = ()


def due_run(name: str, schedule: Schedule, runs: Mapping[str, bool], now: float) -> Run | None:
    """`runs` are the ids of those that the schedule has started, each with whether it has ended."""
    if (due := latest_due(schedule, now)) is None:
        return None
    # As a CronJob names it. So a controller that starts again finds the run, and does not repeat it.
    run_id = f"{name}-{due // 60}"
    if run_id in runs:
        return Run(run_id, due, exists=True)
    active = tuple(one for one, has_ended in runs.items() if not has_ended)
    if active and schedule.concurrency == "Forbid":
        return None
    return Run(run_id, due, replaces=active if schedule.concurrency == "Replace" else ())


def latest_due(schedule: Schedule, now: float) -> int | None:
    """Of the times since its latest run, the last. Earlier ones, and those past the deadline, are skipped."""
    if schedule.suspend or schedule.counted_from is None:
        return None
    cron, zone = parse_cron(schedule.cron), zone_of(schedule.timezone)
    earliest = int(max(schedule.counted_from, now - look_back(schedule)))
    if isinstance(cron, Interval):
        passed = int(now - earliest) // cron.seconds
        return earliest + passed * cron.seconds if passed > 0 else None
    return _last_time(cron, zone, range(int(now) // 60 * 60, earliest // 60 * 60, -60))


@functools.lru_cache(maxsize=1024)
def _last_time(cron: Calendar, zone: tzinfo, minutes: range) -> int | None:
    """Cached, since it is asked every second and changes once a minute."""
    return next((at for at in minutes if cron.has_time(datetime.fromtimestamp(at, zone))), None)
