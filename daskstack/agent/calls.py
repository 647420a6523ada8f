"""Calls by name for callers before version 5, which send and take each value whole. Others use `by_name`."""

import asyncio
import contextlib
import os
import pkgutil
import traceback
import uuid
from typing import Any

from distributed import Client, Future, Scheduler
from distributed.comm.core import Comm
from distributed.protocol.serialize import Serialized

from daskstack.agent import missing_modules
from daskstack.agent.dask_internals import scheduler_ops
from daskstack.errors import RemoteError
from daskstack.marks import Mark, Marked
from daskstack.protocol import payload
from daskstack.protocol.calls import Call, CallFailure, CallResult, Cancel, News
from daskstack.protocol.client_scheduler import NEWS_TOPIC
from daskstack.protocol.constants import GROUP_VARIABLE
from daskstack.protocol.jobs import OUTPUT_TOPIC, Output
from daskstack.protocol.messages import Message, decode, encode, from_data
from daskstack.protocol.progress import PROGRESS_TOPIC, ProgressReport

# How long large arguments wait for a worker that is paused for memory. It is Dask's default for `scatter`.
_SCATTER_SECONDS = 30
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
        raise as_text(error) from None


def as_text(error: BaseException) -> Exception:
    missing_modules.explain(error, os.environ.get(GROUP_VARIABLE), "model")
    inside = error.__traceback__.tb_next if error.__traceback__ else None
    summary = traceback.format_exception_only(error)[-1].strip()
    return _FailedError(summary, "".join(traceback.format_exception(type(error), error, inside)))


def failure_for(call: int, error: BaseException) -> CallFailure:
    return CallFailure.from_error(
        call, RemoteError(*error.args) if isinstance(error, _FailedError) else error
    )


class Caller:
    """One caller's connection. When it closes, its calls are cancelled."""

    def __init__(self, scheduler: Scheduler, comm: Comm) -> None:
        self._scheduler, self._comm = scheduler, comm
        self._calls: dict[int, asyncio.Task[None]] = {}
        self._writing = asyncio.Lock()
        self._sends_progress = False

    async def serve(self) -> None:
        scheduler = self._scheduler
        client: Any
        async with Client(
            scheduler.address, security=scheduler.security, asynchronous=True, set_as_default=False
        ) as client:
            client.subscribe_topic(NEWS_TOPIC, lambda event: self._send(News(event[1])))
            client.subscribe_topic(OUTPUT_TOPIC, lambda event: self._show(from_data(Output, event[1])))
            try:
                with contextlib.suppress(OSError):
                    while True:
                        self._take(client, decode(await self._comm.read(), Call, Cancel))
            finally:
                for call in self._calls.values():
                    call.cancel()

    def _take(self, client: Any, message: Message) -> None:
        if isinstance(message, Call):
            if message.takes_progress and not self._sends_progress:
                self._sends_progress = True
                client.subscribe_topic(
                    PROGRESS_TOPIC, lambda event: self._send(decode(event[1], ProgressReport))
                )
            self._calls[message.call] = asyncio.create_task(self._answer(client, message))
            self._calls[message.call].add_done_callback(lambda _: self._calls.pop(message.call))
        elif isinstance(message, Cancel) and message.call in self._calls:
            self._calls[message.call].cancel()

    async def _answer(self, client: Any, call: Call) -> None:
        answer: Message
        try:
            answer = CallResult(call.call, await self._run(client, call))
        except Exception as error:
            answer = failure_for(call.call, error)
        await asyncio.shield(self._send(answer))

    async def _run(self, client: Any, call: Call) -> Any:
        mark = Mark(call.mark.groups, call.mark.resources)
        for _ in range(_ATTEMPTS):
            arguments = await self._send_ahead(client, call.arguments, mark)
            # The key begins with the function's name, so that each function's calls are timed apart.
            key = f"{call.function}-{uuid.uuid4().hex}"
            future = client.submit(Marked(invoke, mark), call.function, arguments, key=key)
            try:
                await scheduler_ops.wait_quietly(future)
                if future.status == "error":
                    raise await future.exception()
                if future.status == "finished":
                    result = await scheduler_ops.serialized_result(self._scheduler, key)
                    if result is not None:
                        return result
            finally:
                future.release()
        raise RuntimeError(f"its workers were lost {_ATTEMPTS} times")

    async def _send_ahead(self, client: Any, arguments: bytes | Serialized, mark: Mark) -> Any:
        """Large arguments go straight to a worker, and not into the scheduler's graph."""
        if isinstance(arguments, bytes):
            return arguments
        future: Future[bytes] = Future(f"arguments-{uuid.uuid4().hex}", client)
        await self._scheduler.handlers["scatter"](
            self._comm,
            workers=list(mark.groups) or None,
            data={future.key: arguments},
            client=client.id,
            timeout=_SCATTER_SECONDS,
        )
        return future

    async def _show(self, output: Output) -> None:
        """The client awaits this before it hears of the task's result, so a call's lines come first."""
        for _, text in output.lines:
            await self._send(News(f"{output.group}: {text}"))

    async def _send(self, message: Message) -> None:
        async with self._writing:
            with contextlib.suppress(OSError):
                await self._comm.write(encode(message))
