"""Lets any number of loops follow something that changes."""

import asyncio
from collections.abc import AsyncIterator


class Changes:
    def __init__(self) -> None:
        self._listeners: set[asyncio.Event] = set()

    def announce(self) -> None:
        for listener in self._listeners:
            listener.set()

    async def follow(self) -> AsyncIterator[None]:
        """Yields now, and after every change. Changes that come while the caller is busy count as one."""
        event = asyncio.Event()
        self._listeners.add(event)
        try:
            while True:
                event.clear()
                yield
                await event.wait()
        finally:
            self._listeners.discard(event)
