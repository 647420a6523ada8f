"""The time that the agent's decisions go by. Tests put their own in its place."""

import time
from collections.abc import Callable

Clock = Callable[[], float]

_EPOCH_OFFSET = time.time() - time.monotonic()


def steady_clock() -> float:
    """Seconds since the epoch, so that another process can read a deadline, but never set back."""
    return time.monotonic() + _EPOCH_OFFSET
