"""How many workers a group should have, given its need over time. Pure: the time is passed in."""

from collections import deque
from collections.abc import Iterable
from dataclasses import dataclass

from daskstack.protocol.constants import Shape

# What a start is taken to last until one has been seen.
ASSUMED_START_SECONDS = 5
_WEIGHT_OF_LATEST_START = 0.3


@dataclass(frozen=True)
class Bounds:
    floor: int
    ceiling: int


def agree(shape: Shape, asks: Iterable[Bounds]) -> Bounds:
    """One range from all that were asked for: the largest ask wins, within the declared limits."""
    asks = list(asks) or [Bounds(shape.min, shape.max)]
    floor = min(max(shape.min, *(ask.floor for ask in asks)), shape.max)
    return Bounds(floor, min(max(floor, *(ask.ceiling for ask in asks)), shape.max))


class Target:
    """Grows at once, and shrinks only to the greatest need of the last `idle_timeout`."""

    def __init__(self) -> None:
        # Falling needs, each with the time that it was last seen.
        self._peaks: deque[tuple[int, float]] = deque()
        self._latest = 0

    def note(self, need: int, now: float) -> None:
        while self._peaks and self._peaks[-1][0] <= need:
            self._peaks.pop()
        self._peaks.append((need, now))

    def update(self, need: int, bounds: Bounds, idle_timeout: float, now: float) -> int:
        # The need that held until now counts until now, however long ago it was noted.
        self.note(self._latest, now)
        self._latest = min(need, bounds.ceiling)
        self.note(self._latest, now)
        while self._peaks and now - self._peaks[0][1] >= idle_timeout:
            self._peaks.popleft()
        peak = self._peaks[0][0] if self._peaks else self._latest
        return max(bounds.floor, min(peak, bounds.ceiling))

    def forget(self) -> None:
        self._peaks.clear()
        self._latest = 0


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
        """Seconds until the next worker, were one asked for now. One that is late is as late again."""
        return abs(self.seconds - self.waited(now))
