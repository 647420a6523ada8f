"""Bounds on what one peer can ask of the controller. Schedulers run users' code, and may run amok."""

import asyncio
import contextlib
import time
from collections import Counter
from collections.abc import Iterator

LONGEST_REQUEST = 256 * 2**10
# For each certificate. All jobs share one, and each holds a connection while it wakes a model.
MOST_CONNECTIONS = {"client": 1000, "model": 100}
MESSAGES_PER_SECOND = 100
_BURST_SECONDS = 2


class Limits:
    def __init__(self) -> None:
        self._connections: Counter[tuple[str, str]] = Counter()
        self._booked_until: dict[tuple[str, str], float] = {}

    @contextlib.contextmanager
    def connection(self, peer: tuple[str, str]) -> Iterator[None]:
        if self._connections[peer] >= MOST_CONNECTIONS.get(peer[0], 0):
            raise ConnectionRefusedError(f"too many connections from {peer}")
        self._connections[peer] += 1
        try:
            yield
        finally:
            self._connections[peer] -= 1

    def delay(self, peer: tuple[str, str], now: float) -> float:
        """Books one message, and returns how long it must wait. A flood slows only its own sender."""
        self._booked_until[peer] = max(self._booked_until.get(peer, now), now) + 1 / MESSAGES_PER_SECOND
        return max(self._booked_until[peer] - now - _BURST_SECONDS, 0)

    async def pace(self, peer: tuple[str, str]) -> None:
        await asyncio.sleep(self.delay(peer, time.monotonic()))
