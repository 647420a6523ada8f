"""Divides one worker's time between the owners of its running tasks. Pure."""

import math
from collections.abc import Hashable

# A shorter pause between two tasks of one owner is Dask's own work for them, and not idle time.
LONGEST_PAUSE_SECONDS = 0.25


class Split:
    """While any task runs, the whole worker is charged, by the parts of it that the tasks take."""

    def __init__(self, now: float) -> None:
        self._at = now
        # By owner, its running tasks and the sum of their parts.
        self._running: dict[Hashable, tuple[int, float]] = {}
        self._seconds: dict[Hashable, float] = {}
        self._last_owner: Hashable = None
        self._idle_since = -math.inf

    @property
    def is_busy(self) -> bool:
        return bool(self._running)

    @property
    def has_news(self) -> bool:
        return bool(self._running or self._seconds)

    def start(self, owner: Hashable, part: float, now: float) -> None:
        pause = now - self._idle_since
        if not self._running and owner == self._last_owner and 0 < pause < LONGEST_PAUSE_SECONDS:
            self._seconds[owner] = self._seconds.get(owner, 0) + pause
        self._advance(now)
        tasks, parts = self._running.get(owner, (0, 0))
        self._running[owner] = tasks + 1, parts + part

    def stop(self, owner: Hashable, part: float, now: float) -> None:
        self._advance(now)
        tasks, parts = self._running.pop(owner)
        if tasks > 1:
            self._running[owner] = tasks - 1, parts - part
        self._last_owner, self._idle_since = owner, now

    def take(self, now: float) -> dict[Hashable, float]:
        """The seconds of each owner since the last call."""
        self._advance(now)
        seconds, self._seconds = self._seconds, {}
        return seconds

    def _advance(self, now: float) -> None:
        elapsed, self._at = max(now - self._at, 0), now
        if self._running:
            each = elapsed / sum(parts for _, parts in self._running.values())
            for owner, (_, parts) in self._running.items():
                self._seconds[owner] = self._seconds.get(owner, 0) + each * parts
