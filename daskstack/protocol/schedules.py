"""When a schedule runs next, and how a deployment writes one down for the controller."""

import json
from datetime import timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

from daskstack.protocol.cron import Interval, parse_cron
from daskstack.protocol.job_records import Schedule
from daskstack.protocol.messages import MalformedError, from_data, to_data

FORMAT = 1
UTC = "UTC"


def zone_of(name: str) -> tzinfo:
    """UTC needs no time zone database, which some images lack."""
    return timezone.utc if name == UTC else ZoneInfo(name)


def next_run(schedule: Schedule, now: float) -> float | None:
    """None if it is suspended, or if this machine's time zone database lacks its zone."""
    if schedule.suspend:
        return None
    try:
        cron, zone = parse_cron(schedule.cron), zone_of(schedule.timezone)
    except (ValueError, ZoneInfoNotFoundError):
        return None
    if isinstance(cron, Interval) and schedule.counted_from is not None:
        now -= max(now - schedule.counted_from, 0) % cron.seconds
    return cron.next_after(now, zone)


def write_schedule(schedule: Schedule) -> str:
    return json.dumps({"version": FORMAT, "schedule": to_data(schedule)}, sort_keys=True)


def read_schedule(text: str | bytes) -> Schedule:
    """Raises ValueError."""
    data = json.loads(text)
    if not isinstance(data, dict) or data.get("version") != FORMAT:
        raise MalformedError(f"it is not of version {FORMAT}")
    return from_data(Schedule, data.get("schedule"))
