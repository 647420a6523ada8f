"""Paces the agent's steps, and lets handlers wait for one."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable
from typing import NoReturn

_BUSY_SECONDS = 0.25
IDLE_SECONDS = 1
# A step that took t is followed by a rest of this many t, so that steps take little of a large scheduler.
_REST_FACTOR = 50
# A job must learn within 5 s why it waits, however large its graph.
_LONGEST_REST_SECONDS = 1


class Steps:
    def __init__(self) -> None:
        self._due = asyncio.Event()
        self._stepped = asyncio.Condition()

    def request(self) -> None:
        """Take the next step as soon as the rest after the last one is over."""
        self._due.set()

    async def wait(self) -> None:
        async with self._stepped:
            await self._stepped.wait()

    async def take(self) -> None:
        """Have what was just changed take effect, and wait for that."""
        self.request()
        await self.wait()

    async def run(self, step: Callable[[], Awaitable[None]], is_busy: Callable[[], bool]) -> NoReturn:
        while True:
            self._due.clear()
            began = time.thread_time()
            try:
                await step()
            finally:
                async with self._stepped:
                    self._stepped.notify_all()
            await asyncio.sleep(min(_REST_FACTOR * (time.thread_time() - began), _LONGEST_REST_SECONDS))
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._due.wait(), _BUSY_SECONDS if is_busy() else IDLE_SECONDS)
