"""How long each kind of task takes. Pure.

Dask's own average gives half its weight to the latest task. One pause for garbage collection would make
ten thousand tiny tasks look like an hour of work.
"""

import heapq
import statistics
from collections import deque
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from daskstack.protocol.memory import LONGEST_KIND, MOST_KINDS, Timing

_RECENT_TASKS = 15
_MOST_RECORDS = 10_000
# With this much evidence, a duration may start the largest group.
_AMPLE_EVIDENCE = 60
# If a run's first task differs from the estimate by this factor, the kind has changed.
_CHANGE = 5


@dataclass
class _Record:
    recent: deque[float] = field(default_factory=lambda: deque(maxlen=_RECENT_TASKS))
    total: float = 0
    # The run in which a task of the kind last ended.
    run: int = -1


class Timings:
    def __init__(self, declared: Mapping[str, float]) -> None:
        """`declared` are the seconds of kinds that nobody has measured."""
        self._declared = {kind: Timing(seconds, _AMPLE_EVIDENCE) for kind, seconds in declared.items()}
        # What earlier schedulers have measured.
        self.recalled: Mapping[str, Timing] = {}
        self._records: dict[str, _Record] = {}
        self._run = 0

    def end_run(self) -> None:
        """No task is unfinished. Those that come next may have other inputs, or other code."""
        self._run += 1

    def finished(self, kind: str, seconds: float) -> None:
        record = self._records.get(kind)
        if record is None or record.run != self._run:
            record = self._begin_run(kind, seconds)
        record.recent.append(seconds)
        record.total += seconds

    def estimate(self, kind: str, running: Sequence[float]) -> Timing:
        """`running` has the seconds for which each running task of the kind has run."""
        known = self._measured(kind) or self._declared.get(kind) or Timing()
        elapsed = (max if known.seconds is None else statistics.median_low)(running or [0.0])
        if elapsed > (known.seconds or 0):
            # The running tasks have outlasted the estimate, so assume that they are half done.
            return Timing(2 * elapsed, elapsed)
        return known

    def learnt(self) -> dict[str, Timing]:
        """The kinds that have taken the most time, which come last. Rounded, so that they seldom change."""
        kinds = (kind for kind in self._records if len(kind) <= LONGEST_KIND)
        learnt = {}
        for kind in reversed(heapq.nlargest(MOST_KINDS, kinds, key=lambda one: self._records[one].total)):
            record = self._records[kind]
            figures = statistics.median(record.recent), min(record.total, _AMPLE_EVIDENCE)
            learnt[kind] = Timing(*(float(f"{one:.3g}") for one in figures))
        return learnt

    def _measured(self, kind: str) -> Timing | None:
        record = self._records.get(kind)
        return Timing(statistics.median(record.recent), record.total) if record else self.recalled.get(kind)

    def _begin_run(self, kind: str, seconds: float) -> _Record:
        known, record = self._measured(kind) or Timing(), self._records.pop(kind, None)
        if known.seconds is None or not known.seconds / _CHANGE <= seconds <= known.seconds * _CHANGE:
            record = _Record()
        record = record or _Record(total=known.evidence)
        if len(self._records) == _MOST_RECORDS:
            del self._records[next(iter(self._records))]
        self._records[kind], record.run = record, self._run
        return record
