"""Putting the lines of several logs in order of time. Pure."""

import functools
import heapq
import re
import time
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from daskstack.protocol.stamped_lines import MICROSECONDS, read_line

# As Python's logging writes it, in this machine's time zone.
_STAMP = re.compile(r"(\d{4}-\d\d-\d\d \d\d:\d\d:\d\d),(\d{3}) ")
_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
# An indented line that comes later than this after the last is news of its own.
_LONGEST_ENTRY_SECONDS = 1


class Line(NamedTuple):
    # In seconds since the epoch.
    time: float
    source: str
    text: str


def in_order(logs: Iterable[Iterable[Line]]) -> Iterator[Line]:
    """Each log keeps its own order, and nothing comes between the lines of a traceback."""
    return heapq.merge(*map(_keep_together, logs), key=lambda line: line.time)


def _keep_together(log: Iterable[Line]) -> Iterator[Line]:
    """Gives a line that continues another the time of that one."""
    began, in_traceback = None, False
    for line in log:
        is_inner = not line.text[:1].strip() or line.text.startswith((_TRACEBACK, *_CHAINED))
        # The line after a traceback's frames names the exception.
        if began is None or not (is_inner or in_traceback):
            began = line.time if began is None else max(began, line.time)
        elif line.time - began > _LONGEST_ENTRY_SECONDS:
            began = line.time
        in_traceback = line.text.endswith(_TRACEBACK) or (in_traceback and is_inner)
        yield line._replace(time=began)


def stamped(lines: Iterable[bytes], source: str, since: float = 0) -> Iterator[Line]:
    """The lines of a local job's log, which each begin with their time."""
    moment = 0.0
    for line in lines:
        microseconds, text = read_line(line)
        moment = moment if microseconds is None else microseconds / MICROSECONDS
        if moment >= since:
            yield Line(moment, source, text)


def dated(texts: Iterable[str], source: str, modified: float, since: float = 0) -> Iterator[Line]:
    """The lines of a file, in which only those of Python's logging have a time.

    Any other gets that of the line before it. It is kept if it may have been written after `since`, which
    the next time in the file tells, or else the time at which the file was `modified`.
    """
    latest: float | None = None
    undated: list[str] = []

    def settle(until: float) -> Iterator[Line]:
        if until >= since:
            yield from (Line(until if latest is None else latest, source, text) for text in undated)
        undated.clear()

    for text in texts:
        if (moment := _time_of(text)) is None:
            undated.append(text)
            continue
        yield from settle(moment)
        latest = moment
        if moment >= since:
            yield Line(moment, source, text)
    yield from settle(modified)


def _time_of(text: str) -> float | None:
    if (stamp := _STAMP.match(text)) and (second := _read_second(stamp[1])) is not None:
        return second + int(stamp[2]) / 1000
    return None


@functools.lru_cache(maxsize=16)
def _read_second(text: str) -> float | None:
    try:
        return time.mktime(time.strptime(text, "%Y-%m-%d %H:%M:%S"))
    except (ValueError, OverflowError):
        return None
