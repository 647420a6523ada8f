"""Runs a task again whose input broke off on the way, once that input can be had."""

import asyncio
from collections import OrderedDict
from typing import Any

from distributed import Scheduler

from daskstack.agent.by_name.tasks import BrokenTransferError
from daskstack.agent.by_name.values import StrandedError
from daskstack.agent.dask_internals import inner_client
from daskstack.errors import RefError
from daskstack.loops import Backoff
from daskstack.protocol import rpc, transfers
from daskstack.protocol.calls import CallFailure, Source

_MOST_REMEMBERED = 10_000
_LONGEST_POLL_SECONDS = 1


class Recovery:
    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._under_way: dict[Any, asyncio.Task[CallFailure | None]] = {}
        self._attempts: OrderedDict[Any, int] = OrderedDict()
        # Not the scheduler's own pool, which dials to a lost scheduler would fill.
        self._pool = inner_client.new_pool(scheduler)

    def begin(self, key: Any, broken: BrokenTransferError) -> "asyncio.Task[CallFailure | None]":
        """One for all the calls that failed with the task. It ends with None, or with why it gave up."""
        if key not in self._under_way or self._under_way[key].done():
            self._attempts[key] = attempts = self._attempts.pop(key, 0) + 1
            if len(self._attempts) > _MOST_REMEMBERED:
                self._attempts.popitem(last=False)
            self._under_way[key] = asyncio.create_task(self._recover(key, broken, attempts))
        return self._under_way[key]

    def remake(self, key: Any, stranded: StrandedError) -> bool:
        """A value that could not leave its worker was lost with it, whatever its copies say."""
        source, worker = stranded.origin
        if worker in self._scheduler.workers:
            return False
        inner_client.discard_result(self._scheduler, source)
        inner_client.retry(self._scheduler, key)
        return True

    async def _recover(self, key: Any, broken: BrokenTransferError, attempts: int) -> CallFailure | None:
        source = broken.source
        try:
            if attempts >= transfers.ATTEMPTS:
                self._attempts.pop(key, None)
                failure = _failure(f"The transfer broke {attempts} times ({broken.reason}).")
            else:
                delay = transfers.FIRST_RETRY_SECONDS * 2 ** (attempts - 1)
                await asyncio.sleep(min(delay, transfers.LONGEST_RETRY_SECONDS))
                if not source or not (found := await self._wait_for(source, key)):
                    inner_client.retry(self._scheduler, key)
                    return None
                failure = found
            return failure.of_input(source.label) if source else failure
        finally:
            del self._under_way[key]

    async def _wait_for(self, source: Source, key: Any) -> CallFailure | None:
        backoff = Backoff(transfers.FIRST_RETRY_SECONDS, _LONGEST_POLL_SECONDS)
        pool, was_cut = await self._pool, False
        while key in self._scheduler.tasks:
            try:
                place = await rpc.call(pool(source.scheduler), transfers.Locate(source.key))
            except OSError:
                # The first error may be that of a connection which was broken before.
                if was_cut:
                    return _failure("Its scheduler is gone: it was lost, or the Ref was released.")
                was_cut = True
                continue
            if place.holders or place.failure:
                return place.failure
            was_cut = False
            await backoff.wait()
        return None


def _failure(text: str) -> CallFailure:
    return CallFailure.from_error(0, RefError(text))
