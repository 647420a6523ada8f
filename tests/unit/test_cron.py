"""Cron lines mean what they mean to a CronJob. The examples' times are those of robfig/cron 3.0.1."""

import random
from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from daskstack.protocol.cron import parse_cron

BOUNDS = [(0, 59), (0, 23), (1, 31), (1, 12), (0, 6)]
# Each shortly before a change of its clocks: at 02:00, at midnight, by half an hour, at 02:45, and none.
EVES = [
    ("Europe/Paris", "2027-03-27"),
    ("Europe/Paris", "2027-10-30"),
    ("America/Santiago", "2027-09-04"),
    ("America/Santiago", "2027-04-03"),
    ("Australia/Lord_Howe", "2027-10-02"),
    ("Pacific/Chatham", "2027-09-25"),
    ("Asia/Kathmandu", "2028-02-27"),
]


def times(line, after, count, zone="UTC"):
    zone, found = ZoneInfo(zone), []
    at = datetime.fromisoformat(after).replace(tzinfo=zone).timestamp()
    for _ in range(count):
        at = parse_cron(line).next_after(at, zone)
        found.append(datetime.fromtimestamp(at, zone).isoformat(" ", "minutes").removesuffix("+00:00"))
    return found


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("0 2 * * *", ["2027-01-01 02:00", "2027-01-02 02:00"]),
        ("@weekly", ["2027-01-03 00:00", "2027-01-10 00:00"]),
        ("@annually", ["2028-01-01 00:00", "2029-01-01 00:00"]),
        ("@every 1.5h", ["2027-01-01 01:30", "2027-01-01 03:00"]),
        ("50/5 09 ? FEB mon-Tue", ["2027-02-01 09:50", "2027-02-01 09:55", "2027-02-02 09:50"]),
        ("0 0 29 2 *", ["2028-02-29 00:00", "2032-02-29 00:00"]),
        # The 13th, and every Friday.
        ("0 0 13 * fri", ["2027-01-08 00:00", "2027-01-13 00:00", "2027-01-15 00:00"]),
        # To Debian's cron, these would be only the Mondays with an odd date.
        ("0 0 */2 * mon", ["2027-01-03 00:00", "2027-01-04 00:00", "2027-01-05 00:00"]),
        ("0 0 5,*/1 * mon", ["2027-01-04 00:00", "2027-01-11 00:00"]),
        ("0 0 31 2 mon", ["2027-02-01 00:00", "2027-02-08 00:00"]),
    ],
)
def test_a_line_gives_kubernetes_times(line, expected):
    assert times(line, "2027-01-01 00:00", len(expected)) == expected


def test_a_time_that_the_clocks_skip_is_skipped_and_one_that_they_repeat_comes_twice():
    assert times("30 2 * * *", "2027-03-27 12:00", 1, "Europe/Paris") == ["2027-03-29 02:30+02:00"]
    assert times("30 2 * * *", "2027-10-30 12:00", 2, "Europe/Paris") == [
        "2027-10-31 02:30+02:00",
        "2027-10-31 02:30+01:00",
    ]


@pytest.mark.parametrize(
    ("line", "advice"),
    [
        ("", "has 0. Give all five"),
        ("0 0 2 * * *", "has 6. Leave out seconds"),
        ("60 * * * *", "'60' is not a valid minute. Give 0 to 59."),
        ("0 0 0 * *", "'0' is not a valid day of the month. Give 1 to 31."),
        ("0 0 * * 5-7", "Write 0 or sun"),
        ("0 0 * * monday", "0 to 6 or sun to sat"),
        ("0 0 L * *", "Kubernetes has no L, W or #"),
        ("0 0 * * 1#2", "Kubernetes has no L, W or #"),
        ("0 22-2 * * *", "Write 22-23,0-2."),
        ("*/0 * * * *", "step is not a number above 0"),
        ("\N{ARABIC-INDIC DIGIT ONE} * * * *", "not a valid minute"),
        ("CRON_TZ=UTC 0 2 * * *", "the key timezone"),
        ("0 0 30 2 *", "never comes"),
        (", * * * *", "never comes"),
        ("@reboot", "Choose from @yearly"),
        ("@every 1d", "hours and minutes"),
        ("@every 9999999h", "not an interval"),
        ("1," * 600 + " * * * *", "1,024 characters at most"),
    ],
    ids=lambda value: value[:20],
)
def test_a_bad_line_is_refused_with_the_fix(line, advice):
    with pytest.raises(ValueError) as error:
        parse_cron(line)
    assert advice in str(error.value)


def random_field(rng, low, high, near):
    """Its text, its values, and whether it is a star. They are made together, without parsing."""
    first = max(low, min(high, near + rng.randint(-1, 2)))
    last, step = rng.randint(first, high), rng.randint(2, 7)
    return rng.choice(
        [
            (rng.choice("*?"), range(low, high + 1), True),
            ("*", range(low, high + 1), True),
            (f"*/{step}", range(low, high + 1, step), False),
            (f"{first},{last}", [first, last], False),
            (f"{first}-{last}", range(first, last + 1), False),
            (f"{first}/{step}", range(first, high + 1, step), False),
            (f"{first}-{last}/{step}", range(first, last + 1, step), False),
        ]
    )


@pytest.mark.parametrize(("zone", "eve"), EVES)
def test_the_next_times_are_those_that_reading_every_minute_finds(zone, eve):
    rng, zone, compared = random.Random(f"{zone} {eve}"), ZoneInfo(zone), 0
    start = datetime.fromisoformat(eve).replace(tzinfo=zone)
    begin, end = int(start.timestamp()), int(start.timestamp()) + 3 * 86400
    clock = [(at, datetime.fromtimestamp(at, zone)) for at in range(begin + 60, end, 60)]
    for _ in range(25):
        near = (rng.randint(0, 59), rng.choice([0, 2, 22]), start.day, start.month - 1, rng.randint(0, 6))
        fields = [random_field(rng, *bounds, one) for bounds, one in zip(BOUNDS, near, strict=True)]
        minutes, hours, days, months, weekdays = (values for _, values, _ in fields)
        combine = all if fields[2][2] or fields[4][2] else any
        expected = [
            at
            for at, time in clock
            if time.minute in minutes
            and time.hour in hours
            and time.month in months
            and combine([time.day in days, int(time.strftime("%w")) in weekdays])
        ]
        line = " ".join(text for text, _, _ in fields)
        for before, due in zip([begin, *expected], expected, strict=False):
            assert parse_cron(line).next_after(rng.uniform(before, due - 1), zone) == due, line
            assert parse_cron(line).next_after(before, zone) == due, line
        compared += len(expected)
    assert compared > 100
