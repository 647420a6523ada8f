"""Large values of calls by name. Each travels on a connection of its own: a request, `Contents`, raw bytes.

Every sender waits for its socket after each chunk, so the window is TCP's and a relay holds one chunk.
"""

import asyncio
import contextlib
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

from distributed.comm.core import Comm, CommClosedError
from distributed.core import ConnectionPool, Status
from distributed.protocol.utils import host_array

from daskstack.protocol import payload
from daskstack.protocol.calls import CallFailure
from daskstack.protocol.messages import Message, decode, encode
from daskstack.protocol.rpc import Request

logger = logging.getLogger("distributed.daskstack")

M = TypeVar("M", bound=Message)

CHUNK_BYTES = 2**20
# A transfer that breaks is tried this often, over about a minute. Dask needs 30 s to notice a lost node.
ATTEMPTS = 10
FIRST_RETRY_SECONDS, LONGEST_RETRY_SECONDS = 0.1, 20
# Smaller pieces are joined, since each write costs a TLS record and a turn of the loop.
_SMALL_BYTES = 2**16


class NotThereError(OSError):
    """The value is being computed again, or has moved."""


@dataclass(frozen=True)
class Place:
    """With neither holders nor a failure, the result is being computed again."""

    holders: list[str] = field(default_factory=list)
    failure: CallFailure | None = None


@dataclass(frozen=True)
class Locate(Request[Place]):
    OP = "daskstack_locate"
    key: str


@dataclass(frozen=True)
class ReadResult(Message):
    """To a worker that holds the result, or to its scheduler, which relays it."""

    OP = "daskstack_read_result"
    key: str


@dataclass(frozen=True)
class ReadArguments(Message):
    """From a worker to its scheduler, which asks the caller for them."""

    OP = "daskstack_read_arguments"
    key: str


@dataclass(frozen=True)
class Upload(Message):
    """A caller's answer to `WantArguments`. The bytes follow, and an empty `Contents` acknowledges them."""

    OP = "daskstack_upload"
    ticket: str
    size: int


@dataclass(frozen=True)
class Contents(Message):
    """The bytes follow, unless there is a `failure`, which is final, or an `absence`, which may pass."""

    OP = "contents"
    size: int = 0
    failure: CallFailure | None = None
    absence: str = ""


def serve(server: Any, kind: type[M], answer: Callable[[M, Comm], Awaitable[None]]) -> None:
    """As `rpc.register`, for a handler that writes its own answer."""

    async def handle(comm: Comm, **fields: Any) -> Status:
        try:
            await answer(decode({"op": kind.OP, **fields}, kind), comm)
        except Exception as error:
            # The reader would take any further message for a part of the value.
            comm.abort()
            if not isinstance(error, OSError):
                logger.exception("%s failed", kind.OP)
        return Status.dont_reply

    server.handlers[kind.OP] = handle


@contextlib.asynccontextmanager
async def asking(
    pool: ConnectionPool, address: str, request: Message, dial_seconds: float | None = None
) -> AsyncIterator[Comm]:
    comm = await pool.connect(address, dial_seconds)
    try:
        await comm.write(encode(request))
        yield comm
    except BaseException:
        comm.abort()
        raise
    finally:
        pool.reuse(address, comm)


async def announced(comm: Comm) -> Contents:
    return decode(await comm.read() or {}, Contents)


async def read(
    pool: ConnectionPool, address: str, request: Message, dial_seconds: float | None = None
) -> memoryview:
    async with asking(pool, address, request, dial_seconds) as comm:
        contents = await announced(comm)
        data = host_array(contents.size)
        for start in range(0, contents.size, CHUNK_BYTES):
            await _fill(comm, data[start : start + CHUNK_BYTES])
    if contents.failure:
        raise contents.failure.to_error()
    if contents.absence:
        raise NotThereError(contents.absence)
    return data


async def write(comm: Comm, pieces: Sequence[Any]) -> None:
    for chunk in chunks(pieces):
        await _stream(comm).write(chunk)
        await asyncio.sleep(0)  # a socket that is never full would keep the loop from all else


async def relay(source: Comm, target: Comm, size: int) -> None:
    buffer = memoryview(bytearray(min(size, CHUNK_BYTES)))
    for start in range(0, size, CHUNK_BYTES):
        await _fill(source, chunk := buffer[: size - start])
        await _stream(target).write(chunk)


async def flushed(comm: Comm) -> None:
    """Dask's `write` returns at once, however much its peer has yet to read."""
    await _stream(comm).write(b"")


def size_of(pieces: Iterable[Any]) -> int:
    return sum(piece.nbytes for piece in pieces)


def chunks(pieces: Iterable[Any]) -> Iterator[memoryview]:
    """The bytes of a payload's pieces, about `CHUNK_BYTES` at a time, with no copy of a whole piece."""
    small = bytearray()
    for part in (part for piece in pieces for part in _cut(piece)):
        is_small = part.nbytes < _SMALL_BYTES
        if is_small:
            small += part
        if small and (not is_small or len(small) >= _SMALL_BYTES):
            yield memoryview(small)
            small = bytearray()
        if not is_small:
            yield part
    if small:
        yield memoryview(small)


def _cut(piece: Any) -> Iterator[memoryview]:
    if isinstance(piece, memoryview) or piece.flags.c_contiguous or piece.nbytes <= CHUNK_BYTES:
        data = payload.flat(piece)
        yield from (data[start : start + CHUNK_BYTES] for start in range(0, data.nbytes, CHUNK_BYTES))
    elif len(piece) == 1:
        yield from _cut(piece[0, ...])
    else:
        rows = max(CHUNK_BYTES * len(piece) // piece.nbytes, 1)
        for start in range(0, len(piece), rows):
            yield from _cut(piece[start : start + rows])


async def _fill(comm: Comm, chunk: memoryview) -> None:
    await _stream(comm).read_into(chunk)
    await asyncio.sleep(0)


def _stream(comm: Any) -> Any:
    if comm.stream is None:
        raise CommClosedError("the connection is closed")
    return comm.stream
