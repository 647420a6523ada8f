"""In a scheduler: one caller's connection. Its calls become tasks, which are released when it closes."""

import asyncio
import functools
import logging
import uuid
import zlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any, NoReturn

from dask.utils import key_split
from distributed import Scheduler
from distributed.comm.core import Comm, CommClosedError

from daskstack.agent.by_name import tasks, values
from daskstack.agent.by_name.shared import NO_ARGUMENTS, Shared
from daskstack.agent.calls import failure_for
from daskstack.agent.dask_internals.inner_client import InnerClient, NewTask, failure_of
from daskstack.loops import first_to_end
from daskstack.marks import Mark, Marked
from daskstack.protocol import transfers
from daskstack.protocol.calls import (
    Call,
    CallFailure,
    CallResult,
    CallRoute,
    Cancel,
    HeldBack,
    News,
    NoArguments,
    Source,
    WantArguments,
)
from daskstack.protocol.client_scheduler import NEWS_TOPIC
from daskstack.protocol.jobs import OUTPUT_TOPIC, Output
from daskstack.protocol.messages import Message, decode, encode, from_data
from daskstack.protocol.progress import PROGRESS_TOPIC
from daskstack.protocol.transfers import Contents

logger = logging.getLogger("distributed.daskstack")

# Past this many bytes that a slow caller has yet to read, it fetches small results as it does large ones.
UNREAD_BYTES = 2 * 2**20


@dataclass(slots=True)
class _Open:
    number: int
    keeps: bool
    result: bytes | None = None
    took_window: bool = False
    is_answered: bool = False


class Caller:
    def __init__(self, scheduler: Scheduler, comm: Comm, address: str, name: str, shared: Shared) -> None:
        self._scheduler, self._comm, self._address, self._shared = scheduler, comm, address, shared
        self._id = uuid.uuid4()
        self.client = InnerClient(scheduler, f"Client-{name}-{self._id}", self._hear)
        self._open: dict[str, _Open] = {}
        self._keys: dict[int, str] = {}
        self._held_back: Counter[str] = Counter()
        self._tickets: set[str] = set()
        self._unread = 0

    async def serve(self) -> None:
        try:
            await first_to_end(self.client.run(), self._read())
        finally:
            self._forget(list(self._open))
            self._shared.held_back -= self._held_back
            for ticket in self._tickets:
                self._shared.refuse(ticket, NO_ARGUMENTS)

    def hear_result(self, key: str, result: bytes | None, took_window: bool) -> None:
        call = self._open[key]
        call.took_window = took_window
        if result and not call.result and not call.is_answered and self._unread < UNREAD_BYTES:
            call.result = result
            self._unread += len(result)

    async def want_arguments(
        self, key: str, ticket: str, outcome: "asyncio.Future[Contents | None]"
    ) -> Contents | None:
        self._tickets.add(ticket)
        try:
            self._post(WantArguments(self._open[key].number, ticket))
            return await outcome
        finally:
            self._tickets.discard(ticket)

    async def _read(self) -> NoReturn:
        self.client.subscribe([NEWS_TOPIC, OUTPUT_TOPIC, PROGRESS_TOPIC])
        while True:
            self._take(decode(one, Call, Cancel, HeldBack, NoArguments) for one in await self._comm.read())
            await asyncio.sleep(0)

    def _take(self, messages: Iterable[Message]) -> None:
        new: dict[str, NewTask] = {}
        wanted, unwanted = [], []
        for message in messages:
            if isinstance(message, Call):
                wanted.append(self._plan(message, new))
            elif isinstance(message, Cancel) and message.call in self._keys:
                unwanted.append(self._keys[message.call])
            elif isinstance(message, HeldBack):
                kind = key_split(message.function)
                self._shared.held_back[kind] += message.calls - self._held_back[kind]
                self._held_back[kind] = message.calls
            elif isinstance(message, NoArguments):
                self._shared.refuse(
                    message.ticket, NO_ARGUMENTS if message.are_gone else Contents(absence=message.reason)
                )
        if new:
            self.client.submit(list(new.values()), wanted)
        self._forget(unwanted)

    def _plan(self, call: Call, new: dict[str, NewTask]) -> str:
        inputs = [self._input(source, call.mark, new) for source in call.inputs]
        # The key begins with the function's name, so that each function's calls are timed apart.
        key = f"{call.function}-{self._id.hex[:20]}{call.call:012}"
        arguments = (key, call.function, call.arguments, call.keeps, call.offers_window)
        new[key] = NewTask(key, _routed(tasks.run, call.mark), arguments, inputs)
        self._open[key], self._keys[call.call] = _Open(call.call, call.keeps), key
        self._shared.callers[key] = self
        return key

    def _input(self, source: Source, route: CallRoute, new: dict[str, NewTask]) -> str:
        known = self._scheduler.tasks
        if source.key in known:
            return source.key
        # One fetch for all the calls that need it on the same workers. One that failed has only its own.
        key = f"fetch:{source.key}-{zlib.crc32(repr(route).encode())}"
        while key in known and known[key].state == "erred":
            key += "0"
        if key not in known:
            new.setdefault(key, NewTask(key, _routed(tasks.fetch, route), (source,)))
        return key

    def _forget(self, keys: Iterable[str]) -> None:
        known = []
        for key in keys:
            if call := self._open.pop(key, None):
                del self._keys[call.number], self._shared.callers[key]
                self._unread -= len(call.result or b"")
                known.append(key)
        self.client.release(known)

    def _post(self, message: Message) -> None:
        self.client.post({"op": "ours", "message": message})

    async def _hear(self, batch: list[dict[str, Any]]) -> None:
        try:
            ended: list[str] = []
            answers = [answer for message in batch for answer in self._translate(message, ended)]
            self._forget(ended)
            if answers:
                await self._comm.write(answers)
                await transfers.flushed(self._comm)
        except Exception as error:
            if not isinstance(error, OSError):
                logger.exception("A caller could not be answered")
            self._comm.abort()
            raise CommClosedError("the caller has left") from None

    def _translate(self, message: dict[str, Any], ended: list[str]) -> Iterator[dict[str, Any]]:
        op = message["op"]
        if op == "event":
            topic, (_, event) = message["topic"], message["event"]
            if topic == OUTPUT_TOPIC:
                output = from_data(Output, event)
                yield from (encode(News(f"{output.group}: {text}")) for _, text in output.lines)
            elif topic in (NEWS_TOPIC, PROGRESS_TOPIC):
                yield encode(News(event)) if topic == NEWS_TOPIC else event
        elif op == "ours":
            yield encode(message["message"])
        elif op in ("key-in-memory", "task-erred", "cancelled-keys", "restart"):
            for key in self._open if op == "restart" else message.get("keys") or [message.get("key")]:
                if key in self._open and (answer := self._answer(key)):
                    if isinstance(answer, CallFailure) or answer.result:
                        ended.append(key)
                    yield encode(answer)

    def _answer(self, key: str) -> CallResult | CallFailure | None:
        """Goes by the task's present state, which may be newer than Dask's message."""
        call, task = self._open[key], self._scheduler.tasks.get(key)
        if task is None or not task.who_wants:
            error: BaseException = RuntimeError("Another client cancelled it, or restarted the model.")
        elif task.state == "memory" and not call.is_answered:
            call.is_answered = True
            source = None if call.result else Source(key, self._address)
            return CallResult(call.number, call.result, source, task.nbytes, call.took_window)
        elif task.state == "erred":
            cause, error = failure_of(task)
            if isinstance(error, tasks.BrokenTransferError):
                recovery = self._shared.recovery.begin(cause, error)
                recovery.add_done_callback(functools.partial(self._recovered, key))
                return None
            if isinstance(error, values.StrandedError) and self._shared.recovery.remake(cause, error):
                return None
        else:
            return None
        return self._noted(key, failure_for(call.number, error))

    def _recovered(self, key: str, recovery: "asyncio.Task[CallFailure | None]") -> None:
        if key in self._open and not recovery.cancelled():
            error = recovery.exception()
            if failure := failure_for(0, error) if error else recovery.result():
                self._post(self._noted(key, replace(failure, call=self._open[key].number)))
                self._forget([key])

    def _noted(self, key: str, failure: CallFailure) -> CallFailure:
        if self._open[key].is_answered:
            self._shared.note_failure(key, failure)
        return failure


@functools.lru_cache(maxsize=256)
def _routed(function: Callable[..., Any], route: CallRoute) -> Callable[..., Any]:
    return Marked(function, Mark(route.groups, route.resources)) if route != CallRoute() else function
