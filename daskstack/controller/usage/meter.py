"""Counts instances' time and schedulers' charges into days. Whatever is given twice counts once. Pure."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, MutableMapping
from dataclasses import replace

from daskstack.controller.usage import days
from daskstack.controller.usage.days import Cell, Day, Share
from daskstack.controller.usage.lives import Life, Span
from daskstack.protocol.identity import UNKNOWN, Identity
from daskstack.protocol.usage import DAY, HOUR, Peak, Size, Tally, periods
from daskstack.protocol.usage_report import HOURLY_DAYS, KEPT_DAYS

# An instance is remembered for this long, in which a scheduler or the platform may yet tell of its end.
REMEMBERED_SECONDS = 600
# Each is a job's use of a group in one hour, or on one day. Past the first, old days are merged by user.
MOST_SHARES, MOST_SHARES_A_DAY = 30_000, 4000
MOST_JOBS_A_DAY = 1500
_MOST_CELLS_A_DAY = 5000
# Schedulers run users' code, and may report anything.
_LARGEST = 2**60


class Meter:
    def __init__(self, stored: MutableMapping[str, Day], now: float) -> None:
        self._stored, self._started = stored, now
        # Copies that are being changed, since the store sees a change only in a new record.
        self._drafts: dict[str, Day] = {}
        self._copied: set[tuple[str, int, str]] = set()
        # Up to when this meter has counted each running instance, so that it need not look at older days.
        self._counted: dict[str, float] = {}
        self._seconds: dict[str, dict[str, float]] = defaultdict(dict)
        for day in sorted(stored.values(), key=lambda one: one.start):
            self._seconds[day.model] |= day.counters
        # By model and group, the seconds that workers have ever existed. It never falls.
        self.counters = defaultdict(dict, {model: dict(one) for model, one in self._seconds.items()})

    def count(
        self, lives: Iterable[Life], now: float, is_unreported: Callable[[Life], bool] = lambda _: False
    ) -> None:
        for life in lives:
            self._count(life, life.job or (UNKNOWN if is_unreported(life) else None), now)
        self._commit(now)

    def take(self, model: str, tally: Tally, now: float, price_of: Callable[[Size], float | None]) -> None:
        """`price_of` is for instances that ended while no controller ran."""
        room: dict[int, int] = {}
        for charge in tally.charges:
            if _is_sound(charge.seconds, charge.memory) and (day := self._open(model, charge.hour, now)):
                who, cell = charge.who.tidied(), self._cell(day, charge.hour, charge.size)
                key, before = f"{who.job} {tally.source[:16]}", Share(who.job, 0)
                if day.start not in room:
                    room[day.start] = MOST_SHARES_A_DAY - day.share_count
                room[day.start] -= key not in cell.shares
                if key in cell.shares or room[day.start] >= 0:
                    before = cell.shares.get(key, before)
                    seconds = max(before.seconds, round(charge.seconds, 3))
                    cell.shares[key] = Share(who.job, seconds, max(before.memory, charge.memory))
                    day.jobs.setdefault(who.job, who)
        for one in tally.peaks:
            hour, size, peak = one.hour, one.size, one.peak
            if _is_sound(peak.memory, peak.cores, peak.asked_memory) and (
                day := self._open(model, hour, now)
            ):
                self._change(day, hour, size, peak=peak)
        for stay in tally.stays:
            is_missed = stay.began <= stay.ended < self._started and stay.instance not in self._counted
            if is_missed and (day := self._open(model, stay.ended, now)):
                ended = max(stay.ended, day.running.get(stay.instance, 0))
                if stay.instance not in day.ended and len(day.ended) < _MOST_CELLS_A_DAY:
                    # It may have left and joined again, so it is not known to have ended.
                    life = Life(stay.instance, model, stay.size, Span(stay.began), price_of(stay.size))
                    self._count(life, None, ended)
                    del self._counted[stay.instance]
        self._commit(now)

    def tidy(self, now: float) -> None:
        """Keeps the store within its bounds."""
        for key, day in list(self._stored.items()):
            if day.start + DAY <= now - KEPT_DAYS * DAY:
                del self._stored[key]
            elif day.grain == HOUR and day.start + DAY <= now - HOURLY_DAYS * DAY:
                self._stored[key] = days.by_day(day)
            elif (day.running or day.ended) and now - self._started > REMEMBERED_SECONDS:
                self._stored[key] = days.sealed(day, now - REMEMBERED_SECONDS)
        excess = sum(day.share_count for day in self._stored.values()) - MOST_SHARES
        for key, day in sorted(self._stored.items(), key=lambda item: item[1].start) if excess > 0 else ():
            if excess > 0 and day.start + DAY < now and not day.is_folded:
                self._stored[key] = folded = days.by_user(day)
                excess -= day.share_count - folded.share_count

    def _count(self, life: Life, owner: Identity | None, now: float) -> None:
        span, name = life.span, life.instance
        until = now if span.ended is None else min(max(span.ended, span.began), now)
        counted = self._counted.pop(name, span.began)
        first = max(min(counted, until), now - HOURLY_DAYS * DAY)
        # From the day of an end that comes late, through the last day that was counted beyond it.
        for start in range(int(first // DAY) * DAY, int(max(counted, until)) + 1, DAY):
            day = self._draft(life.model, start)
            mark = day.running.get(name, day.ended.get(name))
            since = max(span.began, start, day.sealed) if mark is None else mark
            to = max(min(until, start + DAY), start)
            if day.grain == HOUR and (to > since or mark is not None):
                # A time of its own may lie before the moment up to which it was counted as running.
                to = max(to, since) if span.ended is None else to
                sign = math.copysign(1, to - since)
                for hour, seconds in periods(min(since, to), max(since, to), HOUR):
                    self._add(day, hour, life, sign * seconds, owner)
                day.running.pop(name, None)
                day.ended.pop(name, None)
                (day.running if span.ended is None else day.ended)[name] = to
        if span.ended is None:
            self._counted[name] = until
        if span.ran_out_at and (hourly := self._open(life.model, span.ran_out_at, now)):
            self._change(hourly, span.ran_out_at, life.size, ran_out=True)

    def _add(self, day: Day, hour: int, life: Life, seconds: float, owner: Identity | None) -> None:
        cell, price = self._cell(day, hour, life.size), life.hourly_usd
        seconds = max(seconds, -cell.seconds)
        priced = 0 if price is None else max(seconds, -cell.priced_seconds)
        day.cells[days.cell_key(hour, life.size)] = replace(
            cell,
            seconds=cell.seconds + seconds,
            priced_seconds=cell.priced_seconds + priced,
            usd=max(cell.usd + priced * (price or 0) / HOUR, 0),
        )
        if owner:
            is_full = owner.job not in day.jobs and len(day.jobs) >= MOST_JOBS_A_DAY
            owner = Identity.other_jobs(owner.user) if is_full or day.is_folded else owner
            before = cell.shares.get(key := f"{owner.job} -") or Share(owner.job, 0)
            cell.shares[key] = replace(before, seconds=max(before.seconds + seconds, 0))
            day.jobs[owner.job] = owner
        totals = self._seconds[life.model]
        totals[life.size.group] = totals.get(life.size.group, 0) + seconds

    def _change(
        self, day: Day, at: float, size: Size, *, peak: Peak = days.NO_PEAK, ran_out: bool = False
    ) -> None:
        cell = self._cell(day, at, size)
        changed = replace(cell, peak=cell.peak | peak, ran_out=cell.ran_out or ran_out)
        day.cells[days.cell_key(cell.start, size)] = changed

    def _cell(self, day: Day, at: float, size: Size) -> Cell:
        hour = int(at // HOUR) * HOUR
        key = days.cell_key(hour, size)
        if (day.model, hour, key) not in self._copied:
            self._copied.add((day.model, hour, key))
            cell = day.cells.get(key) or Cell(hour, size)
            day.cells[key] = replace(cell, shares=dict(cell.shares))
        return day.cells[key]

    def _open(self, model: str, at: float, now: float) -> Day | None:
        """The day on which to enter what a scheduler has reported, if that can still be done."""
        if not now - HOURLY_DAYS * DAY <= at <= now + HOUR:
            return None
        day = self._draft(model, int(at // DAY) * DAY)
        return day if day.takes_charges and len(day.cells) < _MOST_CELLS_A_DAY else None

    def _draft(self, model: str, start: int) -> Day:
        if (key := f"{start // DAY} {model}") not in self._drafts:
            day = self._stored.get(key) or Day(model, start)
            self._drafts[key] = replace(
                day,
                cells=dict(day.cells),
                jobs=dict(day.jobs),
                running=dict(day.running),
                ended=dict(day.ended),
            )
        return self._drafts[key]

    def _commit(self, now: float) -> None:
        for model in {day.model for day in self._drafts.values()}:
            shown, today = self.counters[model], int(now // DAY) * DAY
            shown |= {group: max(one, shown.get(group, 0)) for group, one in self._seconds[model].items()}
            if shown:
                self._drafts[f"{today // DAY} {model}"] = replace(
                    self._draft(model, today), counters=dict(shown)
                )
        self._copied.clear()
        while self._drafts:
            key, day = self._drafts.popitem()
            if day.cells or day.counters:
                self._stored[key] = day


def _is_sound(*numbers: float) -> bool:
    return all(0 <= number < _LARGEST for number in numbers)
