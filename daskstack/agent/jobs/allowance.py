"""How much a task, and a job, may print."""

from daskstack.agent.clock import Clock

BURST_LINES, LINES_PER_SECOND = 1000, 100
LONGEST_LINE = 2000


class Allowance:
    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._left, self._at = float(BURST_LINES), clock()

    def take(self, lines: int) -> int:
        """How many of these may be shown."""
        now = self._clock()
        self._left, self._at = min(self._left + (now - self._at) * LINES_PER_SECOND, BURST_LINES), now
        granted = min(lines, int(self._left))
        self._left -= granted
        return granted
