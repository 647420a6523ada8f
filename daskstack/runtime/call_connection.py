"""One process's connection for calls by name. It opens with the first call, and closes when idle."""

import asyncio
import concurrent.futures
import contextlib
import functools
import itertools
import os
import selectors
import threading
from collections.abc import Callable
from typing import Any, NoReturn

from distributed.comm.core import Comm, connect
from distributed.protocol.serialize import to_serialize

from daskstack.errors import ConnectError, DaskStackError
from daskstack.loops import first_to_end
from daskstack.protocol import payload
from daskstack.protocol.calls import Call, CallFailure, CallResult, CallRoute, Cancel, News
from daskstack.protocol.client_scheduler import OpenCalls
from daskstack.protocol.messages import Message, decode, encode
from daskstack.protocol.outputs import Outputs
from daskstack.protocol.progress import ProgressReport
from daskstack.runtime.progress import ProgressView
from daskstack.runtime.transport.controller_client import ControllerClient
from daskstack.runtime.transport.membership import Membership
from daskstack.runtime.transport.scheduler_client import connection_pool
from daskstack.runtime.transport.scheduler_watch import SchedulerWatch
from daskstack.user_code.code import Code

Future = concurrent.futures.Future[Any]

_LARGE_BYTES = 2**20
# An open connection keeps a model awake, so one with no calls is closed after this.
LINGER_SECONDS = 5


@functools.cache
def _loop_of(pid: int) -> asyncio.AbstractEventLoop:
    # Not epoll, which a fork shares: a child that dropped an inherited socket would unregister its parent's.
    loop = asyncio.SelectorEventLoop(getattr(selectors, "PollSelector", selectors.SelectSelector)())
    threading.Thread(target=loop.run_forever, name="daskstack calls", daemon=True).start()
    return loop


class _CallFuture(Future):
    """Only the process that made a call gets its answer, so a forked child must not wait for one."""

    def __init__(self) -> None:
        super().__init__()
        self._pid = os.getpid()

    def result(self, timeout: float | None = None) -> Any:
        self._check_process()
        return super().result(timeout)

    def exception(self, timeout: float | None = None) -> BaseException | None:
        self._check_process()
        return super().exception(timeout)

    def _check_process(self) -> None:
        if self._pid != os.getpid() and not self.done():
            raise ConnectError(
                "This call was made before a fork, so only the parent gets its result. Call again."
            )


class CallConnection:
    def __init__(
        self, outputs: Outputs, model: str, wake_seconds: float, code: Code, must_send: bool
    ) -> None:
        self._outputs, self._model, self._wake_seconds = outputs, model, wake_seconds
        self._code, self._must_send = code, must_send
        self._numbers = itertools.count()
        self._pid = os.getpid()
        self._loop = _loop_of(self._pid)
        # These are touched only on the loop's thread.
        self._pending: dict[int, Future] = {}
        # The pending calls whose connection has ended, and whose error is still to be worded.
        self._lost: set[int] = set()
        self._outbox: asyncio.Queue[Message] | None = None
        self._session: asyncio.Task[None] | None = None
        # Outlives each session, since opening a tunnel runs the kubeconfig's credential plugin.
        self._controller: ControllerClient | None = None

    def call(self, function: str, arguments: memoryview, route: CallRoute) -> Future:
        data = to_serialize(arguments) if len(arguments) > _LARGE_BYTES else bytes(arguments)
        future = _CallFuture()
        call = Call(next(self._numbers), function, data, route, takes_progress=True)
        self._loop.call_soon_threadsafe(self._begin, call, future)
        return future

    def close(self) -> None:
        """Cancel the calls that have not finished."""

        async def cancel_all() -> None:
            for future in list(self._pending.values()):
                future.cancel()
            if self._session:
                self._outbox = None
                self._session.cancel()
            await self._close_after_session()

        asyncio.run_coroutine_threadsafe(cancel_all(), self._loop).result()

    def close_when_done(self) -> None:
        if self._pid == os.getpid():
            asyncio.run_coroutine_threadsafe(self._close_after_session(), self._loop)

    async def _close_after_session(self) -> None:
        if self._session:
            await asyncio.wait([self._session])
        if self._controller and self._outbox is None:
            await self._controller.aclose()

    def _begin(self, call: Call, future: Future) -> None:
        if self._outbox is None:
            self._outbox = asyncio.Queue()
            self._session = asyncio.create_task(self._converse(self._outbox))
        self._pending[call.call] = future
        self._outbox.put_nowait(call)
        number = call.call  # the callback must not keep the arguments alive
        future.add_done_callback(lambda _: self._loop.call_soon_threadsafe(self._end, number))

    def _end(self, number: int) -> None:
        future = self._pending.pop(number)
        self._lost.discard(number)
        if future.cancelled():
            # Wakes whoever is in `concurrent.futures.wait`.
            future.set_running_or_notify_cancel()
            if self._outbox:
                self._outbox.put_nowait(Cancel(number))

    async def _converse(self, outbox: "asyncio.Queue[Message]") -> None:
        watch = None
        try:
            controller = self._controller = self._controller or ControllerClient(self._outputs)
            membership = Membership(controller, self._model, self._code, must_be_sent=self._must_send)
            async with (
                connection_pool(controller) as pool,
                membership.joined(pool, self._wake_seconds) as scheduler,
            ):
                watch = SchedulerWatch(controller, self._model, scheduler)
                await first_to_end(self._exchange(controller, scheduler.address, outbox), watch.run())
            # The watch has given up, or else the connection was idle and has no calls to fail.
            await self._fail_calls(outbox, ConnectionError("no answer"), watch)
        except Exception as error:
            await self._fail_calls(outbox, error, watch)

    async def _exchange(
        self, controller: ControllerClient, address: str, outbox: "asyncio.Queue[Message]"
    ) -> None:
        comm = await connect(address, ssl_context=controller.context, require_encryption=True)
        # Dask would hand large messages to a thread of its own, which a forked child lacks.
        comm.allow_offload = False
        view = ProgressView(self._model, prefix=f"{self._model}/")
        try:
            await comm.write({"op": OpenCalls.OP, "reply": False})
            await first_to_end(self._send(comm, outbox), self._receive(comm, view))
        finally:
            view.clear()
            comm.abort()

    async def _fail_calls(
        self, outbox: "asyncio.Queue[Message]", error: Exception, watch: SchedulerWatch | None
    ) -> None:
        if self._outbox is not outbox:
            return
        # Calls that are made while the cause is sought open a connection of their own.
        self._outbox = None
        lost = [self._pending[number] for number in self._pending.keys() - self._lost]
        self._lost.update(self._pending)
        if lost and watch and isinstance(error, OSError):
            error = ConnectError(f"{await watch.explain_loss()} Call again.")
        elif not isinstance(error, DaskStackError):
            error = ConnectError(f"Lost the scheduler of {self._model!r} ({error}). Call again.")
        for future in lost:
            _settle(future.set_exception, error)

    async def _send(self, comm: Comm, outbox: "asyncio.Queue[Message]") -> None:
        while True:
            try:
                message = await asyncio.wait_for(outbox.get(), LINGER_SECONDS)
            except asyncio.TimeoutError:
                if not self._pending and outbox.empty():
                    self._outbox = None
                    return
            else:
                await comm.write(encode(message))

    async def _receive(self, comm: Comm, view: ProgressView) -> NoReturn:
        while True:
            kinds = (News, ProgressReport, CallResult, CallFailure)
            message = decode(await comm.read(deserializers=["dask", "msgpack"]), *kinds)
            if isinstance(message, News):
                view.tell(message.news)
            elif isinstance(message, ProgressReport):
                view.show(message.starts)
            elif isinstance(message, CallFailure) and message.call in self._pending:
                _settle(self._pending[message.call].set_exception, message.to_error())
            elif isinstance(message, CallResult) and (future := self._pending.get(message.call)):
                try:
                    _settle(future.set_result, payload.decode(message.result))
                except Exception as error:
                    _settle(future.set_exception, error)


def _settle(setter: Callable[[Any], None], value: Any) -> None:
    with contextlib.suppress(concurrent.futures.InvalidStateError):  # cancelled meanwhile
        setter(value)
