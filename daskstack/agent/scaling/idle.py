"""When a scheduler has been unused for long enough to be put to sleep. Pure."""

import math
from collections.abc import Iterable

# A scheduler that no client has used since it started, as after `daskstack check`, sleeps after this.
_UNUSED_SECONDS = 15
# Dask lists these among its clients, though no user's process is behind them.
_INTERNAL_CLIENTS = ("fire-and-forget", "published-", "Client-worker-", "queue-", "variable-")


def users_clients(clients: Iterable[str]) -> list[str]:
    return [name for name in clients if not name.startswith(_INTERNAL_CLIENTS)]


class IdleTimer:
    def __init__(self, now: float) -> None:
        self.timeout = math.inf
        self._started, self._last_used = now, -math.inf

    def note_use(self, now: float) -> None:
        self._last_used = now

    def is_idle(self, now: float, *, is_used: bool) -> bool:
        if is_used:
            self.note_use(now)
            return False
        has_settled = now - self._started >= min(self.timeout, _UNUSED_SECONDS)
        return has_settled and now - self._last_used >= self.timeout
