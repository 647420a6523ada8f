"""How long each kind of task takes, and how long a worker takes to start. Pure.

Dask's own average gives half its weight to the latest task. One pause for garbage collection would make
ten thousand tiny tasks look like an hour of work.
"""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

_RECENT_TASKS = 15
_MOST_KINDS = 10_000
# What a start is taken to last until one has been seen.
ASSUMED_START_SECONDS = 5
_WEIGHT_OF_LATEST_START = 0.3


@dataclass(frozen=True)
class Timing:
    # None until a task of the kind has been seen to run.
    seconds: float | None = None
    # How many seconds of running this rests on.
    evidence: float = 0


@dataclass
class _Record:
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_TASKS))
    total: float = 0


class Timings:
    def __init__(self) -> None:
        self._records: dict[str, _Record] = {}

    def finished(self, kind: str, seconds: float) -> None:
        if kind not in self._records:
            if len(self._records) == _MOST_KINDS:
                del self._records[next(iter(self._records))]
            self._records[kind] = _Record()
        record = self._records[kind]
        record.recent.append(seconds)
        record.total += seconds

    def estimate(self, kind: str, running: Sequence[float]) -> Timing:
        """`running` has the seconds for which each running task of the kind has run."""
        record = self._records.get(kind)
        usual = statistics.median(record.recent) if record else None
        elapsed = (statistics.median_low(running) if record else max(running)) if running else 0
        if elapsed > (usual or 0):
            # The running tasks have outlasted the estimate, so assume that they are half done.
            return Timing(2 * elapsed, elapsed)
        return Timing(usual, record.total if record else 0)


class StartTimer:
    """Learns how long a group takes from wanting a worker to having it."""

    def __init__(self) -> None:
        self.seconds: float = ASSUMED_START_SECONDS
        self.starts = 0
        self._asked: deque[float] = deque()
        self._serving = 0

    def update(self, target: int, serving: int, now: float) -> None:
        for _ in range(min(serving - self._serving, len(self._asked))):
            took = now - self._asked.popleft()
            self.seconds += (_WEIGHT_OF_LATEST_START if self.starts else 1) * (took - self.seconds)
            self.starts += 1
        self._serving = serving
        missing = max(target - serving, 0)
        while len(self._asked) > missing:
            self._asked.pop()
        self._asked.extend([now] * (missing - len(self._asked)))

    def waited(self, now: float) -> float:
        """How long the oldest missing worker has been wanted."""
        return now - self._asked[0] if self._asked else 0

    def next_arrival(self, now: float) -> float:
        """Seconds until the next worker. If it is overdue by t, assume t more."""
        return abs(self.seconds - self.waited(now))
