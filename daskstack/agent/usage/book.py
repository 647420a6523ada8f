"""A scheduler's totals by hour, group and job, and which of them the controller has yet to get. Pure."""

import itertools
import secrets
from collections import deque
from dataclasses import replace
from typing import Any, TypeVar

from daskstack.protocol.constants import MOST_WORKERS
from daskstack.protocol.identity import Identity
from daskstack.protocol.usage import DAY, HOUR, Charge, GroupPeak, Peak, Size, Stay, Tally, periods

K = TypeVar("K")

# Of a day. Any more count together, by user.
MOST_JOBS = 1000
# How many totals are kept for a controller that is away, the oldest going first.
_MOST_KEPT = 10_000
# Of each kind, so that a message stays far below the controller's limit.
_MOST_AT_ONCE = 500


class Book:
    def __init__(self) -> None:
        self._source = secrets.token_hex(4)
        self._charges: dict[tuple[int, Size, str], Charge] = {}
        self._peaks: dict[tuple[int, Size], Peak] = {}
        self._stays: deque[Stay] = deque(maxlen=MOST_WORKERS)
        self._day, self._jobs_of_day = 0, set[str]()
        # Dicts, for their order.
        self._untold_charges: dict[tuple[int, Size, str], None] = {}
        self._untold_peaks: dict[tuple[int, Size], None] = {}
        self._untold_stays: dict[Stay, None] = {}

    @property
    def has_backlog(self) -> bool:
        return len(self._untold_charges) + len(self._untold_peaks) + len(self._untold_stays) > _MOST_AT_ONCE

    def charge(
        self, who: Identity, size: Size, seconds: float, began: float, ended: float, memory: int = 0
    ) -> None:
        """The `seconds` were spent at some time between `began` and `ended`."""
        who, began = self._listed(who, ended), min(began, ended - 0.001)
        for hour, overlap in periods(began, ended, HOUR):
            key = hour, size, who.job
            before = self._charges.get(key) or Charge(hour, size, who, 0)
            total = before.seconds + seconds * overlap / (ended - began)
            self._charges[key] = replace(before, seconds=total, memory=max(before.memory, memory))
            self._untold_charges[key] = None
        _trim(self._charges, self._untold_charges)

    def note_peak(self, size: Size, peak: Peak, now: float) -> None:
        key = int(now // HOUR) * HOUR, size
        before = self._peaks.get(key, Peak())
        if (after := before | peak) != before:
            self._peaks[key], self._untold_peaks[key] = after, None
            _trim(self._peaks, self._untold_peaks)

    def note_stay(self, stay: Stay) -> None:
        """It is told only to a later controller, since the present one sees the instance end."""
        self._stays.append(stay)

    def tell_all_again(self) -> None:
        self._untold_charges, self._untold_peaks = dict.fromkeys(self._charges), dict.fromkeys(self._peaks)
        self._untold_stays = dict.fromkeys(self._stays)

    def take(self) -> Tally | None:
        charges = [self._charges[key] for key in _take_first(self._untold_charges)]
        peaks = [GroupPeak(*key, self._peaks[key]) for key in _take_first(self._untold_peaks)]
        stays = _take_first(self._untold_stays)
        return Tally(self._source, charges, peaks, stays) if charges or peaks or stays else None

    def _listed(self, who: Identity, now: float) -> Identity:
        if now // DAY != self._day:
            self._day, self._jobs_of_day = int(now // DAY), set()
        if len(self._jobs_of_day) < MOST_JOBS:
            self._jobs_of_day.add(who.job)
        return who if who.job in self._jobs_of_day else Identity.other_jobs(who.user)


def _trim(totals: dict[K, Any], untold: dict[K, None]) -> None:
    while len(totals) > _MOST_KEPT:
        del totals[oldest := next(iter(totals))]
        untold.pop(oldest, None)


def _take_first(untold: dict[K, None]) -> list[K]:
    first = list(itertools.islice(untold, _MOST_AT_ONCE))
    for key in first:
        del untold[key]
    return first
