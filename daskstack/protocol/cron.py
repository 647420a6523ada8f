"""Cron lines, read as a Kubernetes CronJob reads them.

Python's cron libraries follow Debian's cron, which differs on `7`, on `*/2` beside a weekday and on daylight
saving. With one of them `local` would run at other times than a cluster.
"""

import functools
import re
from dataclasses import dataclass
from datetime import date, datetime, tzinfo
from fractions import Fraction

LONGEST_LINE = 1024

_MACROS = {
    "@yearly": "0 0 1 1 *",
    "@annually": "0 0 1 1 *",
    "@monthly": "0 0 1 * *",
    "@weekly": "0 0 * * 0",
    "@daily": "0 0 * * *",
    "@midnight": "0 0 * * *",
    "@hourly": "0 * * * *",
}
_EVERY = "@every "
_MICROSECONDS = dict.fromkeys(("us", "\N{MICRO SIGN}s", "\N{GREEK SMALL LETTER MU}s"), 10**3)
_NANOSECONDS = {"h": 3600 * 10**9, "m": 60 * 10**9, "ms": 10**6, "s": 10**9, "ns": 1, **_MICROSECONDS}
_TERM = rf"([0-9]+(?:\.[0-9]*)?|\.[0-9]+)({'|'.join(sorted(_NANOSECONDS, key=len, reverse=True))})"
# Go counts a duration's nanoseconds in 63 bits.
_LONGEST_INTERVAL = 2**63 // 10**9
_EXAMPLE = 'like "0 2 * * *" for 02:00 every day'
# The longest wait is for 29 February, across a year such as 2100.
_HORIZON_SECONDS = 9 * 366 * 86400
# Every zone's offset is a multiple of this, and so is the time of each change of its clocks.
_QUARTER_SECONDS = 15 * 60


@dataclass(frozen=True)
class _Field:
    title: str
    low: int
    high: int
    names: tuple[str, ...] = ()

    @property
    def choices(self) -> str:
        return f"{self.low} to {self.high}" + (
            f" or {self.names[0]} to {self.names[-1]}" if self.names else ""
        )


_WEEKDAY = _Field("day of the week", 0, 6, ("sun", "mon", "tue", "wed", "thu", "fri", "sat"))
_FIELDS = (
    _Field("minute", 0, 59),
    _Field("hour", 0, 23),
    _Field("day of the month", 1, 31),
    _Field("month", 1, 12, tuple("jan feb mar apr may jun jul aug sep oct nov dec".split())),  # noqa: SIM905
    _WEEKDAY,
)


@dataclass(frozen=True)
class Interval:
    """`@every 90m`, which counts from the last run."""

    seconds: int

    def next_after(self, moment: float, zone: tzinfo) -> int:
        return int(moment) + self.seconds


@dataclass(frozen=True)
class Calendar:
    """Five fields. It is due whenever the zone's clocks show a time that they name."""

    minutes: frozenset[int]
    hours: frozenset[int]
    days: frozenset[int]
    months: frozenset[int]
    weekdays: frozenset[int]
    # Where neither of the two fields for days is `*`, a day needs to be in only one of them.
    is_either_day: bool

    def has_day(self, day: date) -> bool:
        matches = (day.day in self.days, day.isoweekday() % 7 in self.weekdays)
        return day.month in self.months and (any(matches) if self.is_either_day else all(matches))

    def has_time(self, time: datetime) -> bool:
        return time.minute in self.minutes and time.hour in self.hours and self.has_day(time)

    def next_after(self, moment: float, zone: tzinfo) -> int | None:
        """A time that the clocks skip never comes, and one that they repeat comes twice."""
        at = int(moment) // 60 * 60 + 60
        while at < moment + _HORIZON_SECONDS:
            local = datetime.fromtimestamp(at, zone)
            if self.has_time(local):
                return at
            if not self.has_day(local) and local.hour < 20:
                # Well short of midnight, in case the clocks go forward today.
                at += (20 - local.hour) * 3600
            elif not self.has_day(local) or local.hour not in self.hours:
                at += _QUARTER_SECONDS - at % _QUARTER_SECONDS
            else:
                at += 60
        return None

    @property
    def ever_comes(self) -> bool:
        first = date(2028, 1, 1).toordinal()  # of a leap year
        days = (date.fromordinal(first + number) for number in range(366))
        return bool(self.minutes and self.hours) and any(map(self.has_day, days))


Cron = Calendar | Interval


@functools.lru_cache(maxsize=1024)
def parse_cron(line: str) -> Cron:
    """Raises a ValueError that says what is wrong, and how to mend it."""
    if len(line) > LONGEST_LINE:
        raise ValueError(f"a cron line has {LONGEST_LINE:,} characters at most. Use ranges, like 1-5.")
    if "TZ" in line:
        raise ValueError("Kubernetes takes no TZ= or CRON_TZ= here. Name the zone with the key timezone.")
    if line.startswith(_EVERY):
        return _interval(line.removeprefix(_EVERY))
    if line.startswith("@") and line not in _MACROS:
        raise ValueError(f"{line!r:.60} is not a macro. Choose from {', '.join(_MACROS)} and @every 90m.")
    words = _MACROS.get(line, line).split()
    if len(words) != len(_FIELDS):
        advice = "Leave out seconds, years and the command" if len(words) > len(_FIELDS) else "Give all five"
        raise ValueError(
            f"a cron line has 5 fields (minute, hour, day of the month, month, day of the week), and "
            f"{line!r:.60} has {len(words)}. {advice}, {_EXAMPLE}."
        )
    minutes, hours, days, months, weekdays = (
        frozenset(value for part in word.split(",") if part for value in _values(part, field))
        for word, field in zip(words, _FIELDS, strict=True)
    )
    is_either_day = not _has_star(words[2]) and not _has_star(words[4])
    calendar = Calendar(minutes, hours, days, months, weekdays, is_either_day)
    if not calendar.ever_comes:
        raise ValueError(
            f"{line!r:.60} names a time that never comes. Check the day and the month; for a schedule that "
            "runs only when it is started by hand, set suspend: true."
        )
    return calendar


def _has_star(word: str) -> bool:
    """`*/2` does not count as one, and `*/1` does."""
    return any(re.fullmatch(r"[*?](-[^/]*)?(/\+?0*1)?", part) for part in word.split(","))


def _values(part: str, field: _Field) -> range:
    span, has_step, step = part.partition("/")
    first, has_end, last = span.partition("-")
    if has_step and not (re.fullmatch(r"\+?0*[0-9]{1,18}", step) and int(step)):
        raise ValueError(f"in the {field.title} {part!r:.60}, the step is not a number above 0, as in */5.")
    if first in ("*", "?"):
        start, end = field.low, field.high
    else:
        start = _value(first, field)
        end = _value(last, field) if has_end else field.high if has_step else start
    if start > end:
        split = f"{start}-{field.high},{field.low}-{end}"
        raise ValueError(f"the {field.title} {part!r:.60} is a range that runs backwards. Write {split}.")
    return range(start, end + 1, int(step or 1))


def _value(word: str, field: _Field) -> int:
    if word.lower() in field.names:
        return field.low + field.names.index(word.lower())
    if re.fullmatch(r"\+?[0-9]+", word) and field.low <= int(word) <= field.high:
        return int(word)
    if field is _WEEKDAY and word == "7":
        raise ValueError("Kubernetes does not take 7 for Sunday. Write 0 or sun, and 5-7 as 5,6,0.")
    is_quartz = re.fullmatch(r"[0-9]*(L|W|LW)|\w+#[0-9]", word)
    advice = "Kubernetes has no L, W or #. " if is_quartz else ""
    raise ValueError(f"{word!r:.60} is not a valid {field.title}. {advice}Give {field.choices}.")


def _interval(text: str) -> Interval:
    terms = re.findall(_TERM, text) if re.fullmatch(rf"\+?(?:{_TERM})+", text) else []
    seconds = sum(int(Fraction(number) * _NANOSECONDS[unit]) for number, unit in terms) // 10**9
    if not 1 <= seconds <= _LONGEST_INTERVAL:
        raise ValueError(f"{text!r:.60} is not an interval. Write hours and minutes, like @every 1h30m.")
    return Interval(seconds)
