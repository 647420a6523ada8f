"""What a worker runs for a call by name: the call, and before it a fetch for each Ref of another model."""

import asyncio
import concurrent.futures
import inspect
import pkgutil
import random
from collections.abc import Callable, Coroutine
from typing import Any

import dask.config
from dask.utils import parse_timedelta
from distributed import Worker, get_worker

from daskstack.agent.by_name import values
from daskstack.agent.calls import as_text
from daskstack.agent.dask_internals.inner_client import tell_scheduler
from daskstack.errors import DaskStackError, PayloadError
from daskstack.protocol import payload, rpc, transfers
from daskstack.protocol.calls import INLINE_BYTES, CallFailure, Source, is_window, put

# The message with which a worker hands a small result to its scheduler, which then need not ask for it.
FINISHED_OP = "daskstack-call-finished"
# A thread can be interrupted only between two waits.
_WAIT_SECONDS = 0.25


class BrokenTransferError(Exception):
    """The task gives up its worker, and its scheduler runs it again once the input can be had."""

    def __init__(self, source: Source | None, reason: str) -> None:
        """Without a `source`, it was the call's arguments."""
        super().__init__(source, reason)
        self.source, self.reason = source, reason


def run(key: str, name: str, arguments: bytes | None, keeps: bool, offers_window: bool, *inputs: Any) -> Any:
    worker = get_worker()
    data = arguments or _transfer(worker, None, _read_arguments(worker, key))
    given = [values.value_of(one) for one in inputs]
    try:
        filled = payload.decode(data)
        del data
        for path, index in filled[2] if given else ():
            put(filled, path, given[index])
        function = pkgutil.resolve_name(name)
        took_window = offers_window and _settle_window(function, filled[1])
        result = function(*filled[0], **filled[1])
        if keeps:
            return values.keep(result, (key, worker.address))
        pieces = _pack(name, result)
    except (Exception, SystemExit) as error:
        raise as_text(error) from None
    small = b"".join(map(payload.flat, pieces)) if transfers.size_of(pieces) <= INLINE_BYTES else None
    tell_scheduler(worker, {"op": FINISHED_OP, "key": key, "result": small, "took_window": took_window})
    return values.Packed([memoryview(small)] if small else pieces)


def fetch(source: Source) -> Any:
    worker = get_worker()
    try:
        data = _transfer(worker, source, _read_result(worker, source))
        return values.keep(payload.decode(data), (source.key, worker.address))
    except DaskStackError as error:
        raise CallFailure.from_error(0, error).of_input(source.label).to_error() from None
    except BrokenTransferError:
        raise
    except Exception as error:
        raise as_text(error) from None


def _pack(name: str, result: object) -> list[Any]:
    try:
        return payload.pieces(result)
    except PayloadError as error:
        advice = f"Or call {name} with `defer`, which keeps any object for other calls of the same model."
        raise PayloadError(f"{error} {advice}") from None


def _settle_window(function: Callable[..., Any], kwargs: dict[str, Any]) -> bool:
    """Whether the function takes `window`, as it could before `map` had one. If not, that is removed."""
    try:
        inspect.signature(function).bind_partial(window=None)
    except (TypeError, ValueError):
        if not is_window(window := kwargs.pop("window")):
            raise ValueError(f"window={window!r:.60} is not a number of calls. Give 1 or more.") from None
        return False
    return True


def _transfer(worker: Worker, source: Source | None, reading: Coroutine[Any, Any, memoryview]) -> memoryview:
    future = asyncio.run_coroutine_threadsafe(reading, worker.loop.asyncio_loop)  # type: ignore[attr-defined]
    try:
        while not concurrent.futures.wait([future], _WAIT_SECONDS).done:
            pass
        return future.result()
    except (OSError, asyncio.TimeoutError, concurrent.futures.CancelledError) as error:
        raise BrokenTransferError(source, str(error) or type(error).__name__) from None
    finally:
        future.cancel()


async def _read_arguments(worker: Worker, key: str) -> memoryview:
    return await transfers.read(worker.rpc, worker.scheduler.address, transfers.ReadArguments(key))


async def _read_result(worker: Worker, source: Source) -> memoryview:
    # Shorter than Dask's patience, since the scheduler can go on waiting without a worker's thread.
    seconds = parse_timedelta(dask.config.get("distributed.comm.timeouts.connect")) / 6
    locating = rpc.call(worker.rpc(source.scheduler), transfers.Locate(source.key))
    place = await asyncio.wait_for(locating, seconds)
    if place.failure:
        raise place.failure.to_error()
    if not place.holders:
        raise transfers.NotThereError("it is being computed again")
    holder = random.choice(place.holders)
    return await transfers.read(worker.rpc, holder, transfers.ReadResult(source.key), seconds)
