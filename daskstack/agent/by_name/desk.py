"""In a scheduler: takes callers, says where results lie, and relays large values without keeping them."""

import asyncio
import contextlib
import random
import uuid
from collections import Counter
from typing import Any

from distributed import Scheduler
from distributed.comm.core import Comm

from daskstack.agent.by_name.caller import Caller
from daskstack.agent.by_name.recovery import Recovery
from daskstack.agent.by_name.shared import NO_ARGUMENTS, Shared
from daskstack.agent.by_name.tasks import FINISHED_OP
from daskstack.agent.dask_internals import inner_client
from daskstack.errors import RefError
from daskstack.protocol import rpc, transfers
from daskstack.protocol.calls import CallFailure, OpenBatches
from daskstack.protocol.messages import encode
from daskstack.protocol.transfers import Contents, Locate, Place, ReadArguments, ReadResult, Upload

_RELEASED = CallFailure.from_error(0, RefError("Its Ref has been released."))


class CallDesk:
    def __init__(self, scheduler: Scheduler, host: str, held_back: Counter[str]) -> None:
        """`host` is that of the scheduler's Service. `held_back` is kept up to date, by kind of task."""
        self._scheduler, self._host = scheduler, host
        self._shared = Shared(Recovery(scheduler), held_back)

    def register(self) -> None:
        scheduler = self._scheduler
        transfers.serve(scheduler, OpenBatches, self._open)
        transfers.serve(scheduler, ReadResult, self._relay_result)
        transfers.serve(scheduler, ReadArguments, self._ask_for_arguments)
        transfers.serve(scheduler, Upload, self._relay_arguments)
        rpc.register(scheduler, Locate, self._locate)
        inner_client.hear_workers(scheduler, FINISHED_OP, self._hear_result)

    async def _open(self, request: OpenBatches, comm: Comm) -> None:
        address = f"{self._host}:{self._scheduler.port}"
        await Caller(self._scheduler, comm, address, request.name, self._shared).serve()
        comm.abort()

    def _hear_result(self, key: str, result: bytes | None, took_window: bool, **others: Any) -> None:
        if caller := self._shared.callers.get(key):
            caller.hear_result(key, result, took_window)

    async def _locate(self, request: Locate, comm: Comm) -> Place:
        task = self._scheduler.tasks.get(request.key)
        if task and task.who_has:
            return Place([worker.address for worker in task.who_has])
        if not task or not task.who_wants:
            return Place(failure=self._shared.failures.get(request.key, _RELEASED))
        return Place()

    async def _relay_result(self, request: ReadResult, comm: Comm) -> None:
        place = await self._locate(Locate(request.key), comm)
        if not place.holders:
            await comm.write(encode(Contents(failure=place.failure, absence="it is being computed again")))
            return
        async with transfers.asking(self._scheduler.rpc, random.choice(place.holders), request) as worker:
            contents = await transfers.announced(worker)
            await comm.write(encode(contents))
            await transfers.relay(worker, comm, contents.size)

    async def _ask_for_arguments(self, request: ReadArguments, comm: Comm) -> None:
        ticket, tickets = uuid.uuid4().hex, self._shared.tickets
        tickets[ticket] = comm, (outcome := asyncio.get_running_loop().create_future())
        try:
            if caller := self._shared.callers.get(request.key):
                refusal = await caller.want_arguments(request.key, ticket, outcome)
            else:
                refusal = NO_ARGUMENTS
            if refusal:
                await comm.write(encode(refusal))
        finally:
            tickets.pop(ticket, None)

    async def _relay_arguments(self, request: Upload, comm: Comm) -> None:
        if request.ticket not in self._shared.tickets:
            raise ConnectionError("nobody waits for these arguments")
        worker, outcome = self._shared.tickets.pop(request.ticket)
        try:
            await worker.write(encode(Contents(request.size)))
            await transfers.relay(comm, worker, request.size)
        except BaseException:
            worker.abort()
            raise
        finally:
            with contextlib.suppress(asyncio.InvalidStateError):
                outcome.set_result(None)
        await comm.write(encode(Contents()))
