"""A GET whose body is read at the reader's own pace. Tornado's client would buffer all that arrives."""

import asyncio
import ssl
from collections.abc import AsyncGenerator, Awaitable, Mapping
from typing import TypeVar
from urllib.parse import urlsplit

from daskstack.protocol.channel import keep_alive

T = TypeVar("T")

_CHUNK = 64 * 2**10


class StatusError(OSError):
    def __init__(self, status: int) -> None:
        super().__init__(f"the status is {status}")
        self.status = status


class _Chunks:
    """Undoes HTTP's chunked encoding, many chunks at a time: a kubelet sends one or two for each line."""

    def __init__(self) -> None:
        self._rest, self._left, self.is_whole = b"", 0, False

    def feed(self, data: bytes) -> bytes:
        """Raises ValueError."""
        data, place, parts = self._rest + data, 0, []
        while place < len(data) and not self.is_whole:
            if self._left:
                parts.append(part := data[place : place + self._left])
                place, self._left = place + len(part), self._left - len(part)
            # The size of a chunk, after the line break that ends the last.
            elif (end := data.find(b"\n", place + 2)) >= 0:
                place, self._left = end + 1, int(data[place:end].partition(b";")[0], 16)
                self.is_whole = self._left <= 0
            else:
                break
        self._rest = data[place:]
        return b"".join(parts)


async def get(
    url: str, headers: Mapping[str, str], context: ssl.SSLContext | None, seconds: float, *, is_slow: bool
) -> AsyncGenerator[bytes, None]:
    """Raises OSError unless the body came whole. Only a body that `is_slow` may pause for over `seconds`."""

    async def soon(step: Awaitable[T], *, is_patient: bool = False) -> T:
        try:
            return await (step if is_patient else asyncio.wait_for(step, seconds))
        except asyncio.TimeoutError:
            raise TimeoutError(f"no answer in {seconds} s") from None

    parts = urlsplit(url)
    tls = (context or True) if parts.scheme == "https" else None
    reader, writer = await soon(asyncio.open_connection(parts.hostname, parts.port or 443, ssl=tls))
    try:
        keep_alive(writer)
        fields = {"Host": parts.netloc, "Connection": "close", **headers}
        lines = [
            f"GET {parts.path}?{parts.query} HTTP/1.1",
            *(f"{key}: {one}" for key, one in fields.items()),
        ]
        writer.write("\r\n".join([*lines, "", ""]).encode())
        head = (await soon(reader.readuntil(b"\r\n\r\n"), is_patient=is_slow)).lower()
        if (status := int(head[9:12])) != 200:
            raise StatusError(status)
        chunks = _Chunks() if b"\r\ntransfer-encoding: chunked" in head else None
        while data := await soon(reader.read(_CHUNK), is_patient=is_slow):
            yield chunks.feed(data) if chunks else data
            if chunks and chunks.is_whole:
                return
            await asyncio.sleep(0)  # a reader that always has more would keep the loop to itself
        if chunks:
            raise EOFError
    except (EOFError, ValueError, asyncio.LimitOverrunError):
        raise ConnectionError("the answer broke off") from None
    finally:
        writer.transport.abort()
