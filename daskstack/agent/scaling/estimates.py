"""How long each kind of task takes. Pure.

Dask's own average gives half its weight to the latest task. One pause for garbage collection would make
ten thousand tiny tasks look like an hour of work.
"""

import statistics
from collections import deque
from collections.abc import Sequence
from dataclasses import dataclass, field

_RECENT_TASKS = 15
_MOST_KINDS = 10_000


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
            # Tasks that have outlasted all that is known are, at a guess, half done.
            return Timing(2 * elapsed, elapsed)
        return Timing(usual, record.total if record else 0)
