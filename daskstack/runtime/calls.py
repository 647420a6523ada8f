"""`model`: calling a model's functions by name, whatever this process's Python and Dask."""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import os
import re
import threading
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from dask.utils import parse_timedelta
from distributed.comm.core import Comm, connect
from distributed.protocol.serialize import to_serialize

from daskstack import errors
from daskstack.protocol import payload
from daskstack.protocol.channel import Message, first_to_end
from daskstack.protocol.constants import OUTPUTS_VARIABLE
from daskstack.runtime.transport.controller_client import WAKE_SECONDS, Access, say
from daskstack.runtime.transport.discovery import Outputs, Source, choose_stack, find_stacks

Future = concurrent.futures.Future[Any]

_NAME = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
_LARGE_BYTES = 2**20
# An open connection keeps a model awake, so one with no calls is closed after this.
_LINGER_SECONDS = 5
_OUTPUTS_CACHE_SECONDS = 30


def model(
    env: str,
    name: str,
    *,
    outputs: Source | None = None,
    stack: str | None = None,
    timeout: float | str = WAKE_SECONDS,
) -> "Model":
    """A handle for calling functions in a model's image. The arguments are those of `connect`."""
    if outputs is None and OUTPUTS_VARIABLE not in os.environ:
        stacks = _recent_stacks(env, Path.cwd(), int(time.monotonic() // _OUTPUTS_CACHE_SECONDS))
    else:
        stacks = find_stacks(env, outputs)
    return Model(choose_stack(stacks, name, stack), name, parse_timedelta(timeout))


@functools.lru_cache(maxsize=8)
def _recent_stacks(env: str, folder: Path, period: int) -> list[Outputs]:
    """A script that fans out over sixty models asks Pulumi once."""
    return find_stacks(env)


@functools.cache
def _loop() -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="daskstack calls", daemon=True).start()
    return loop


class Model:
    """Returns `concurrent.futures.Future`s. A call ends with this process, or with `close`."""

    def __init__(self, outputs: Outputs, name: str, wake_seconds: float) -> None:
        self.name, self._outputs, self._wake_seconds = name, outputs, wake_seconds
        self._numbers = itertools.count()
        self._loop = _loop()
        # Touched only on the loop's thread.
        self._pending: dict[int, Future] = {}
        self._outbox: asyncio.Queue[Message] | None = None
        self._session: asyncio.Task[None] | None = None

    def submit(
        self,
        function: str,
        /,
        *args: Any,
        group: str | None = None,
        resources: Mapping[str, float] | None = None,
        **kwargs: Any,
    ) -> Future:
        """Call `module:function` on a worker of `group`, or of the group that has the `resources`."""
        if not isinstance(function, str) or not _NAME.fullmatch(function):
            raise errors.PayloadError(
                f"{function!r:.80} does not name a function. Write 'package.module:name'."
            )
        arguments = payload.encode([args, kwargs])
        is_large = len(arguments) > _LARGE_BYTES
        message = {
            "call": next(self._numbers),
            "function": function,
            "arguments": to_serialize(arguments) if is_large else bytes(arguments),
            "mark": {"groups": [group] if group else [], "resources": sorted((resources or {}).items())},
        }
        future = Future()
        self._loop.call_soon_threadsafe(self._begin, message, future)
        return future

    def map(self, function: str, /, *iterables: Iterable[Any], **options: Any) -> list[Future]:
        return [self.submit(function, *args, **options) for args in zip(*iterables, strict=False)]

    def close(self) -> None:
        """Cancel the calls that have not finished."""

        async def cancel_all() -> None:
            for future in list(self._pending.values()):
                future.cancel()
            if session := self._session:
                self._session = self._outbox = None
                session.cancel()
                await asyncio.wait([session])

        asyncio.run_coroutine_threadsafe(cancel_all(), self._loop).result()

    def __enter__(self) -> "Model":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<Model {self._outputs.env}/{self.name}>"

    def _begin(self, message: Message, future: Future) -> None:
        if self._outbox is None:
            self._outbox = asyncio.Queue()
            self._session = asyncio.create_task(self._converse(self._outbox))
        self._pending[message["call"]] = future
        self._outbox.put_nowait(message)
        future.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._end, message["call"]))

    def _end(self, number: int) -> None:
        future = self._pending.pop(number)
        if future.cancelled():
            # Wakes whoever is in `concurrent.futures.wait`.
            future.set_running_or_notify_cancel()
            if self._outbox:
                self._outbox.put_nowait({"call": number})

    async def _converse(self, outbox: "asyncio.Queue[Message]") -> None:
        try:
            access = Access(self._outputs)
            async with contextlib.aclosing(access), access.awake(self.name, self._wake_seconds) as address:
                comm = await connect(address, ssl_context=access.context, require_encryption=True)
                await comm.write({"op": "daskstack_calls", "reply": False})
                await self._exchange(comm, outbox)
        except Exception as error:
            if not isinstance(error, errors.DaskStackError):
                error = errors.ConnectError(f"Lost the scheduler of {self.name!r} ({error}). Call again.")
            if self._outbox is outbox:
                self._session = self._outbox = None
                for future in self._pending.values():
                    _settle(future.set_exception, error)

    async def _exchange(self, comm: Comm, outbox: "asyncio.Queue[Message]") -> None:
        try:
            await first_to_end(self._send(comm, outbox), self._receive(comm))
        finally:
            comm.abort()

    async def _send(self, comm: Comm, outbox: "asyncio.Queue[Message]") -> None:
        while True:
            try:
                message = await asyncio.wait_for(outbox.get(), _LINGER_SECONDS)
            except asyncio.TimeoutError:
                if not self._pending and outbox.empty():
                    self._outbox = None
                    return
            else:
                await comm.write(message)

    async def _receive(self, comm: Comm) -> None:
        while True:
            message = await comm.read(deserializers=["dask", "msgpack"])
            if "news" in message:
                say(f"{self.name}/{message['news']}")
            elif future := self._pending.get(message["call"]):
                try:
                    _settle(future.set_result, _outcome(message))
                except Exception as error:
                    _settle(future.set_exception, error)


def _outcome(message: Message) -> Any:
    if "error" not in message:
        return payload.decode(message["result"])
    kind = getattr(errors, message["error"], errors.RemoteError)
    if kind is errors.RemoteError or not issubclass(kind, errors.DaskStackError):
        raise errors.RemoteError(message["message"], message.get("traceback", ""))
    raise kind(message["message"])


def _settle(setter: Any, value: Any) -> None:
    with contextlib.suppress(concurrent.futures.InvalidStateError):  # cancelled meanwhile
        setter(value)
