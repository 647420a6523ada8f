"""When a schedule runs next, and how a deployment writes one down for the controller."""

import json
from dataclasses import dataclass
from datetime import timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from daskstack.protocol.cron import Calendar, Cron, Interval, parse_cron
from daskstack.protocol.job_records import Schedule
from daskstack.protocol.messages import MalformedError, Message, from_data, to_data

FORMAT = 1
UTC = "UTC"
# Who the runs that a schedule starts by itself are recorded under.
SCHEDULE_USER = "schedule"
# On a CronJob, its `Schedule`. The key is that of the content in each ConfigMap with its files.
SCHEDULE_ANNOTATION, FILE_KEY = "daskstack/schedule", "content"
# In a local stack's folder: NAME.json for each schedule, and the files that they run under their SHA-256.
SCHEDULES_FOLDER = "schedules"


@dataclass(frozen=True)
class StartSchedule(Message):
    """Starts a run of a schedule now, as the job `id`. Answered by a `JobReport`."""

    OP = "start-schedule"
    id: str
    schedule: str
    user: str


def zone_of(name: str) -> tzinfo:
    """UTC needs no time zone database, which some images lack."""
    return timezone.utc if name == UTC else ZoneInfo(name)


def next_run(schedule: Schedule, now: float) -> float | None:
    """None if it is suspended, or if this machine's time zone database lacks its zone."""
    cron = _cron_of(schedule)
    if isinstance(cron, Interval) and schedule.counted_from is not None:
        now -= max(now - schedule.counted_from, 0) % cron.seconds
    return cron.next_after(now, zone_of(schedule.timezone)) if cron else None


def missed_run(schedule: Schedule, now: float) -> float | None:
    """The first time since its latest run that has passed without one, and is now too late for it."""
    cron = _cron_of(schedule)
    if not isinstance(cron, Calendar) or schedule.counted_from is None:
        return None
    due = cron.next_after(schedule.counted_from, zone_of(schedule.timezone))
    return due if due and due + schedule.starting_deadline < now else None


def _cron_of(schedule: Schedule) -> Cron | None:
    try:
        zone_of(schedule.timezone)
        return None if schedule.suspend else parse_cron(schedule.cron)
    except (ValueError, ZoneInfoNotFoundError):
        return None


def look_back(schedule: Schedule) -> float:
    """How far into the past a due time is sought: the CronJob's `startingDeadlineSeconds`.

    Kubernetes counts an interval from no earlier than this, so one that is longer would never come due.
    """
    cron = parse_cron(schedule.cron)
    return schedule.starting_deadline + (cron.seconds if isinstance(cron, Interval) else 0)


def write_schedule(schedule: Schedule) -> str:
    return json.dumps({"version": FORMAT, "schedule": to_data(schedule)}, sort_keys=True)


def read_schedule(text: str | bytes) -> Schedule:
    """Raises ValueError."""
    data = json.loads(text)
    if not isinstance(data, dict) or data.get("version") != FORMAT:
        raise MalformedError(f"it is not of version {FORMAT}")
    return from_data(Schedule, data.get("schedule"))
