"""A caller's large values, each on a connection of its own, so that other calls do not wait for them."""

import asyncio
from collections.abc import Callable
from typing import TypeVar

from distributed.core import ConnectionPool

from daskstack.errors import ConnectError
from daskstack.loops import Backoff
from daskstack.protocol import transfers

T = TypeVar("T")

# For each direction and class of size. Each lane costs the scheduler one chunk.
LANES = 4
_HUGE_BYTES = 16 * 2**20
_LONGEST_POLL_SECONDS = 0.5


class Lanes:
    def __init__(self, pool: ConnectionPool, address: str) -> None:
        self._pool, self._address = pool, address
        self._up, self._down = ([asyncio.Semaphore(LANES) for _ in range(2)] for _ in range(2))

    async def upload(self, ticket: str, data: memoryview) -> None:
        async with (
            self._up[data.nbytes > _HUGE_BYTES],
            transfers.asking(self._pool, self._address, transfers.Upload(ticket, data.nbytes)) as comm,
        ):
            await transfers.write(comm, [data])
            await transfers.announced(comm)

    async def download(self, key: str, size: int) -> memoryview:
        """Waits for a result that is being computed again."""
        polls = Backoff(transfers.FIRST_RETRY_SECONDS, _LONGEST_POLL_SECONDS)
        retries, breaks = Backoff(transfers.FIRST_RETRY_SECONDS, transfers.LONGEST_RETRY_SECONDS), 0
        while True:
            try:
                async with self._down[size > _HUGE_BYTES]:
                    return await transfers.read(self._pool, self._address, transfers.ReadResult(key))
            except transfers.NotThereError:
                backoff = polls
            except OSError as error:
                backoff, breaks = retries, breaks + 1
                if breaks == transfers.ATTEMPTS:
                    raise ConnectError(f"The transfer of a result broke {breaks} times ({error}).") from None
            await backoff.wait()


async def off_loop(work: Callable[[], T]) -> T:
    try:
        running = asyncio.get_running_loop().run_in_executor(None, work)
    except RuntimeError:  # the main thread has ended, and another goes on
        return work()
    return await running
