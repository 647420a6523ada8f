"""Calls by name: a scheduler submits them as tasks, for callers on any Python and any Dask."""

import asyncio
import contextlib
import pkgutil
import traceback
import uuid
from collections.abc import Awaitable, Callable
from typing import Any

from distributed import Client, Future, Scheduler
from distributed.comm.core import Comm
from distributed.core import Status
from distributed.protocol.serialize import Serialized

from daskstack.errors import DaskStackError
from daskstack.marks import Mark, Marked
from daskstack.protocol import payload
from daskstack.protocol.channel import Message
from daskstack.protocol.constants import NEWS_TOPIC, from_fields

# Arguments that were sent ahead to a worker can be lost with it, and are then sent again.
_ATTEMPTS = 3


class _FailedError(Exception):
    """Holds text alone, so that the scheduler never unpickles a model's own exception."""


def invoke(name: str, arguments: bytes | memoryview) -> memoryview:
    """Runs on a worker. Dask sends a memoryview without the copy that it makes of bytes."""
    try:
        args, kwargs = payload.decode(arguments)
        return payload.encode(pkgutil.resolve_name(name)(*args, **kwargs))
    except (Exception, SystemExit) as error:
        inside = error.__traceback__.tb_next if error.__traceback__ else None
        summary = traceback.format_exception_only(error)[-1].strip()
        raise _FailedError(summary, "".join(traceback.format_exception(type(error), error, inside))) from None


class Caller:
    """One caller's connection. When it closes, its calls are cancelled."""

    def __init__(self, scheduler: Scheduler, comm: Comm, scatter: Callable[..., Awaitable[Any]]) -> None:
        self._scheduler, self._comm, self._scatter = scheduler, comm, scatter
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._writing = asyncio.Lock()

    async def serve(self) -> Status:
        client: Any
        async with Client(self._scheduler.address, asynchronous=True, set_as_default=False) as client:
            client.subscribe_topic(NEWS_TOPIC, lambda event: self._send({"news": event[1]}))
            try:
                with contextlib.suppress(OSError):
                    while True:
                        self._take(client, await self._comm.read())
            finally:
                for call in self._calls.values():
                    call.cancel()
        return Status.dont_reply

    def _take(self, client: Any, message: Message) -> None:
        number = message["call"]
        if "function" in message:
            self._calls[number] = asyncio.create_task(self._answer(client, message))
            self._calls[number].add_done_callback(lambda _: self._calls.pop(number))
        elif number in self._calls:
            self._calls[number].cancel()

    async def _answer(self, client: Any, message: Message) -> None:
        try:
            outcome = {"result": await self._run(client, message)}
        except _FailedError as error:
            outcome = {"error": "RemoteError", "message": error.args[0], "traceback": error.args[1]}
        except Exception as error:
            is_ours = isinstance(error, DaskStackError)
            kind = type(error).__name__
            outcome = {"error": kind, "message": str(error) if is_ours else f"{kind}: {error}"}
        await asyncio.shield(self._send({"call": message["call"], **outcome}))

    async def _run(self, client: Any, message: Message) -> Any:
        name, mark = message["function"], from_fields(Mark, message["mark"])
        for _ in range(_ATTEMPTS):
            arguments = await self._send_ahead(client, message["arguments"], mark)
            # Named for the function, so that Dask learns how long each kind of call takes.
            key = f"{name}-{uuid.uuid4().hex}"
            future = client.submit(Marked(invoke, mark), name, arguments, key=key)
            try:
                await future._state.wait()  # every public way to wait raises if the arguments were lost
                if future.status == "error":
                    raise await future.exception()
                # Gathered here and not through the client, so that it is passed on still serialised.
                gathered: Any = await self._scheduler.gather([key]) if future.status == "finished" else {}
                if gathered.get("status") == "OK":
                    return gathered["data"][key]
            finally:
                future.release()
        raise RuntimeError(f"its workers were lost {_ATTEMPTS} times")

    async def _send_ahead(self, client: Any, arguments: bytes | Serialized, mark: Mark) -> Any:
        """Large arguments go straight to a worker, and not into the scheduler's graph."""
        if isinstance(arguments, bytes):
            return arguments
        future: Future[bytes] = Future(f"arguments-{uuid.uuid4().hex}", client)
        data = {future.key: arguments}
        await self._scatter(self._comm, workers=list(mark.groups) or None, data=data, client=client.id)
        return future

    async def _send(self, message: Message) -> None:
        async with self._writing:
            with contextlib.suppress(OSError):
                await self._comm.write(message)
