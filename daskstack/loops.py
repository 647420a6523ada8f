"""Background loops: keeping them alive, pacing their retries, and running them together."""

import asyncio
import logging
import random
import time
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any

# Under Dask's logger, so that schedulers and workers print it with their own lines.
logger = logging.getLogger("distributed.daskstack")

_LONGEST_RESTART_SECONDS = 30
# Long enough for a cancelled task to clean up.
_CANCEL_AGAIN_SECONDS = 2
# asyncio keeps only weak references to tasks.
_running: set["asyncio.Task[None]"] = set()


class Backoff:
    """Delays that double up to a limit. Each is jittered, so that many peers do not retry in step."""

    def __init__(self, first: float, longest: float) -> None:
        self._first, self._longest, self._delay = first, longest, first

    def next_delay(self) -> float:
        delay, self._delay = self._delay, min(2 * self._delay, self._longest)
        return delay * random.uniform(0.5, 1)

    async def wait(self) -> None:
        await asyncio.sleep(self.next_delay())

    def reset(self) -> None:
        self._delay = self._first


def supervise(name: str, loop: Callable[[], Awaitable[object]]) -> "asyncio.Task[None]":
    """Run `loop` in the background until it returns or is cancelled. If it raises, log that and rerun it.

    asyncio reports a task's exception only when the task is collected, so a bare task would die unseen.
    """

    async def run() -> None:
        backoff = Backoff(0.1, _LONGEST_RESTART_SECONDS)
        while True:
            began = time.monotonic()
            try:
                await loop()
                return
            except Exception:
                logger.exception("%s failed; restarting it", name)
            if time.monotonic() - began > _LONGEST_RESTART_SECONDS:
                backoff.reset()
            await backoff.wait()

    task = asyncio.create_task(run(), name=name)
    _running.add(task)
    task.add_done_callback(_running.discard)
    return task


async def first_to_end(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Run them together, such as a connection's two directions, until one returns or fails."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        await cancel(*tasks)


async def cancel(*tasks: "asyncio.Task[Any]") -> None:
    """And wait for their end. Before Python 3.12, `wait_for` loses a cancellation that comes as it ends."""
    while running := [task for task in tasks if task.cancel()]:
        await asyncio.wait(running, timeout=_CANCEL_AGAIN_SECONDS)
    await asyncio.gather(*tasks, return_exceptions=True)
