"""How everything talks to the controller: lines of JSON over mutual TLS.

Not Dask's own protocol, because that unpickles: the controller holds the Kubernetes credentials,
and its peers run any Python and any Dask.
"""

import asyncio
import json
import socket
import ssl
import tempfile
from collections.abc import Coroutine
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from daskstack.protocol.constants import CA_FILE, CERT_FILE, CONTROLLER, KEY_FILE

Message = dict[str, Any]

CONNECT_SECONDS = 10
_LONGEST_REPLY = 64 * 2**20
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3, "TCP_USER_TIMEOUT": 25_000}


@dataclass(frozen=True)
class Credentials:
    """The stack's authority, and one certificate with its key, as PEM."""

    ca: str
    cert: str
    key: str = field(repr=False)

    @classmethod
    def read(cls, folder: Path) -> "Credentials":
        return cls(*((folder / name).read_text() for name in (CA_FILE, CERT_FILE, KEY_FILE)))

    def files(self) -> dict[str, str]:
        return {CA_FILE: self.ca, CERT_FILE: self.cert, KEY_FILE: self.key}

    def context(self, *, server: bool = False) -> ssl.SSLContext:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER if server else ssl.PROTOCOL_TLS_CLIENT)
        # Peers are known by the role in their certificate: a tunnel changes host names.
        context.check_hostname = False
        context.verify_mode = ssl.CERT_REQUIRED
        context.load_verify_locations(cadata=self.ca)
        with tempfile.TemporaryDirectory() as folder:  # ssl reads keys from files only
            Path(folder, KEY_FILE).write_text(self.cert + self.key)
            context.load_cert_chain(Path(folder, KEY_FILE))
        return context


class Channel:
    """One connection. Every failure to send or receive is an OSError."""

    def __init__(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        self._reader, self._writer = reader, writer
        certificate = writer.get_extra_info("peercert") or {}
        subject = dict(pair for names in certificate.get("subject", ()) for pair in names)
        # The role and the name in the peer's certificate.
        self.peer: tuple[str, str] = subject.get("organizationalUnitName", ""), subject.get("commonName", "")
        # A peer whose node vanished never says goodbye.
        connection = writer.get_extra_info("socket")
        if connection is None:
            return  # closed already, as the next call will find
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            if hasattr(socket, option):
                connection.setsockopt(socket.IPPROTO_TCP, getattr(socket, option), value)

    async def send(self, message: Message) -> None:
        if self._writer.is_closing():
            raise ConnectionError("the connection is closed")
        self._writer.write(json.dumps(message, separators=(",", ":")).encode() + b"\n")
        await self._writer.drain()

    async def receive(self) -> Message:
        try:
            line = await self._reader.readline()
            message = json.loads(line) if line else None
        except (ValueError, RecursionError) as error:
            raise ConnectionError("the peer's message is too long, or is not JSON") from error
        if not isinstance(message, dict):
            raise ConnectionError("the peer closed the connection")
        return message

    def close(self) -> None:
        self._writer.close()


async def first_to_end(*coroutines: Coroutine[Any, Any, object]) -> None:
    """Run them together, such as a connection's two directions, until one returns or fails."""
    tasks = [asyncio.create_task(coroutine) for coroutine in coroutines]
    try:
        done, _ = await asyncio.wait(tasks, return_when=asyncio.FIRST_COMPLETED)
        done.pop().result()
    finally:
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)


def split_address(address: str) -> tuple[str, int]:
    host, _, port = address.removeprefix("tls://").rpartition(":")
    return host, int(port)


async def dial_controller(address: str, context: ssl.SSLContext) -> Channel:
    opening = asyncio.open_connection(*split_address(address), ssl=context, limit=_LONGEST_REPLY)
    try:
        channel = Channel(*await asyncio.wait_for(opening, CONNECT_SECONDS))
    except asyncio.TimeoutError:
        raise TimeoutError(f"no answer in {CONNECT_SECONDS} s") from None
    if channel.peer[0] != CONTROLLER:
        channel.close()
        raise ConnectionError(f"{address} is not the stack's controller")
    return channel
