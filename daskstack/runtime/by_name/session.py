"""The calls on one connection to a scheduler. It lasts while a call is pending or a Ref is alive."""

import asyncio
import functools
from collections.abc import Coroutine
from dataclasses import replace
from typing import Any, NoReturn, TypeVar

from distributed.comm.core import Comm
from distributed.protocol.serialize import to_serialize

from daskstack.errors import RefError
from daskstack.loops import cancel, first_to_end
from daskstack.protocol import payload
from daskstack.protocol.calls import (
    INLINE_BYTES,
    Call,
    CallFailure,
    CallResult,
    Cancel,
    HeldBack,
    News,
    NoArguments,
    OpenBatches,
    WantArguments,
)
from daskstack.protocol.client_scheduler import OpenCalls
from daskstack.protocol.messages import WITH_JOBS, Message, decode, encode
from daskstack.protocol.progress import ProgressReport
from daskstack.runtime.by_name.arguments import failure_of_input
from daskstack.runtime.by_name.budget import Budget, Charge
from daskstack.runtime.by_name.futures import Record, settle
from daskstack.runtime.by_name.lanes import Lanes, off_loop
from daskstack.runtime.by_name.windows import Windows
from daskstack.runtime.identity import client_name
from daskstack.runtime.progress import ProgressView

T = TypeVar("T")

# An open connection keeps a model awake, so one with no calls is closed after this.
LINGER_SECONDS = 5
# The arguments that rest in the scheduler, as parts of tasks. Past this, a worker asks for them.
SCHEDULER_BYTES = 8 * 2**20
# The arguments of ready Refs that stay in this process, so that a lost Ref can be computed again.
KEPT_BYTES = 64 * 2**20
# Arguments of this size are little beside their task.
_TINY_BYTES = 512
_FRAME_BYTES = 2**20
_BATCH_CALLS, _BATCH_SECONDS = 500, 0.002
_ANSWERS = (CallResult, CallFailure, News, ProgressReport, WantArguments)


class Session:
    def __init__(self, env: str, model: str) -> None:
        self._env, self._model = env, model
        self.records: dict[int, Record] = {}
        self.is_open = True
        self._windows, self._outbox, self._due = Windows(), list[Message](), asyncio.Event()
        # The calls that the scheduler knows.
        self._sent: set[int] = set()
        self._held_back: dict[str, int] = {}
        self._inline, self._kept = Budget(SCHEDULER_BYTES), Budget(KEPT_BYTES)
        self._charges: dict[int, Charge] = {}
        self._lanes: Lanes | None = None
        self._transfers: dict[int, set[asyncio.Task[Any]]] = {}
        self._has_batches = True

    def add(self, record: Record) -> None:
        self.records[record.number] = record
        self._windows.add(record.number, record.function, *record.window)
        self._due.set()

    def note_ready(self, record: Record) -> None:
        """A Ref's result is on its worker."""
        self._windows.remove(record.number)
        self._due.set()
        if record.arguments is not None:
            if charge := self._kept.charge(record.arguments.nbytes):
                charge.others += filter(None, [self._charges.get(record.number)])
                self._charges[record.number] = charge
            else:
                record.arguments = None

    def forget(self, record: Record) -> None:
        number = record.number
        del self.records[number]
        self._windows.remove(number)
        self._charges.pop(number, None)
        if number in self._sent:
            self._sent.remove(number)
            self._outbox.append(Cancel(number))
        for transfer in self._transfers.pop(number, ()):
            transfer.cancel()
        self._due.set()

    async def fetch(self, record: Record) -> memoryview:
        if self._lanes is None or record.source is None:
            raise asyncio.CancelledError
        return await self._spawn(record.number, self._lanes.download(record.source.key, record.size))

    async def exchange(self, comm: Comm, lanes: Lanes, version: int) -> None:
        """Returns when it has been idle for a while."""
        self._lanes, self._has_batches = lanes, version >= WITH_JOBS
        view = ProgressView(self._model, prefix=f"{self._model}/")
        try:
            opening = encode(OpenBatches(client_name(None))) if self._has_batches else {"op": OpenCalls.OP}
            await comm.write({**opening, "reply": False})
            await first_to_end(self._send(comm), self._receive(comm, view))
        finally:
            view.clear()
            comm.abort()
            self._lanes = None
            await cancel(*(one for tasks in self._transfers.values() for one in tasks))

    async def _send(self, comm: Comm) -> None:
        loop = asyncio.get_running_loop()
        while True:
            # Not `wait_for`, which can lose the cancellation of `close` before Python 3.12.
            linger = loop.call_later(LINGER_SECONDS, self._close_if_idle)
            try:
                await self._due.wait()
            finally:
                linger.cancel()
            if not self.is_open:
                return
            self._due.clear()
            if batch := list(map(encode, self._next_batch())):
                for message in [batch] if self._has_batches else batch:
                    await comm.write(message)
                del batch, message
                # Calls cost the scheduler less when they come together.
                await asyncio.sleep(_BATCH_SECONDS)

    def _close_if_idle(self) -> None:
        if not self.records:
            self.is_open = False
            self._due.set()

    def _next_batch(self) -> list[Message]:
        batch, self._outbox = self._outbox, []
        numbers = self._windows.take(_BATCH_CALLS)
        batch += filter(None, (self._call(self.records[number]) for number in numbers))
        if len(numbers) == _BATCH_CALLS:
            self._due.set()
        for function, calls in self._windows.waiting.items() if self._has_batches else ():
            if calls != self._held_back.get(function, 0):
                self._held_back[function] = calls
                batch.append(HeldBack(function, calls))
        return batch

    def _call(self, record: Record) -> Call | None:
        inputs = [hold.record for hold in record.holds]
        error = next(filter(None, (failure_of_input(one.future, one.ending) for one in inputs)), None)
        if not self._has_batches and (inputs or record.ending):
            error = error or RefError(
                f"{self._model!r} was deployed by an earlier daskstack, which has no Refs. "
                f"Run `daskstack up {self._env}`."
            )
        if error:
            record.fail(error)
        if record.future.done():
            return None
        self._sent.add(record.number)
        return Call(
            record.number,
            record.function,
            self._arguments(record),
            record.route,
            takes_progress=True,
            keeps=record.ending is not None,
            inputs=[one.source for one in inputs if one.source],
            offers_window=record.offers_window,
        )

    def _arguments(self, record: Record) -> Any:
        """None for those that stay here until a worker asks."""
        data = record.arguments
        assert data is not None
        if not self._has_batches:
            record.arguments = None
            return to_serialize(data) if data.nbytes > _FRAME_BYTES else bytes(data)
        is_tiny = data.nbytes <= _TINY_BYTES
        own = self._inline.charge(data.nbytes) if not is_tiny and data.nbytes <= INLINE_BYTES else None
        # A scheduler keeps a released input's task, to compute this one again.
        sources = (hold.record.number for hold in record.holds if hold.record.number in self.records)
        if (others := [*filter(None, map(self._charges.get, sources))]) or own:
            self._charges[record.number] = own or Charge(self._inline, 0)
            self._charges[record.number].others += others
        if not (is_tiny or own):
            return None
        record.arguments = None
        return bytes(data)

    async def _receive(self, comm: Comm, view: ProgressView) -> NoReturn:
        while True:
            read = await comm.read(deserializers=["dask", "msgpack"])
            for data in read if self._has_batches else [read]:
                self._hear(decode(data, *_ANSWERS), view)
            read = data = None  # or the last result would stay until the next
            await asyncio.sleep(0)

    def _hear(self, message: Message, view: ProgressView) -> None:
        if isinstance(message, News):
            view.tell(message.news)
        elif isinstance(message, ProgressReport):
            view.show(message.starts)
        elif isinstance(message, WantArguments):
            self._offer_arguments(message)
        elif isinstance(message, CallFailure) and (record := self.records.get(message.call)):
            self._sent.discard(record.number)
            record.fail(message.to_error())
        elif isinstance(message, CallResult) and (record := self.records.get(message.call)):
            self._take_result(record, message)

    def _take_result(self, record: Record, message: CallResult) -> None:
        if message.took_window:
            self._windows.lift(record.number)
        if message.source is None:
            self._sent.discard(record.number)
            try:
                settle(record.future.set_result, payload.decode(message.result))
            except Exception as error:
                record.fail(error)
            return
        record.source, record.size = replace(message.source, label=record.future.label), message.size
        if record.ending:
            settle(record.future.set_result, None)
        else:
            self._spawn(record.number, self._collect(record))

    async def _collect(self, record: Record) -> None:
        try:
            data = await self.fetch(record)
            settle(record.future.set_result, await off_loop(functools.partial(payload.decode, data)))
        except Exception as error:
            record.fail(error)

    def _offer_arguments(self, request: WantArguments) -> None:
        def end(upload: "asyncio.Task[None]") -> None:
            if upload.cancelled() or upload.exception():
                reason = "the call was cancelled" if upload.cancelled() else repr(upload.exception())
                self._post(NoArguments(request.ticket, False, reason))

        record = self.records.get(request.call)
        if record and record.arguments is not None and self._lanes:
            upload = self._lanes.upload(request.ticket, record.arguments)
            self._spawn(record.number, upload).add_done_callback(end)
        else:
            self._post(NoArguments(request.ticket, True))

    def _post(self, message: Message) -> None:
        self._outbox.append(message)
        self._due.set()

    def _spawn(self, number: int, work: Coroutine[Any, Any, T]) -> "asyncio.Task[T]":
        """It is cancelled when the call is forgotten, or the connection ends."""
        tasks = self._transfers.setdefault(number, set())
        tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(tasks.discard)
        return task
