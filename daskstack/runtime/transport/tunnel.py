"""Loopback ports that lead to a stack's pods, through the Kubernetes API server."""

import asyncio
import contextlib
import functools
import struct
from http import HTTPStatus
from socket import SO_LINGER, SOL_SOCKET
from typing import Any

from daskstack.errors import ConnectError
from daskstack.loops import cancel, first_to_end
from daskstack.protocol.channel import split_address
from daskstack.protocol.constants import UNIT_LABEL
from daskstack.protocol.outputs import Outputs
from daskstack.runtime.transport.kube_api import KubeApi, RefusedError

_CHUNK = 2**20
_DATA, _ERRORS = 0, 1
_RIGHTS = "`list` on pods, and `get` and `create` on pods/portforward"


class Tunnels:
    """Each connection finds its pod anew, so a port outlives any pod and any cut."""

    def __init__(self, api: KubeApi) -> None:
        self._api = api
        self._servers: dict[str, asyncio.Server] = {}
        self._connections: set[asyncio.Task[Any]] = set()
        # Why the latest connection failed, if it did. Its caller sees only that it was closed.
        self.last_error = ""

    @classmethod
    async def open(cls, outputs: Outputs) -> "Tunnels":
        return cls(await KubeApi.open(outputs))

    async def forward(self, address: str, local_port: int = 0) -> str:
        if address not in self._servers:
            host, port = split_address(address)
            # A Service has the name of its unit.
            accept = functools.partial(self._accept, host.partition(".")[0], port)
            self._servers[address] = await asyncio.start_server(accept, "127.0.0.1", local_port, limit=_CHUNK)
        return f"tls://127.0.0.1:{self._servers[address].sockets[0].getsockname()[1]}"

    async def close(self) -> None:
        for server in self._servers.values():
            server.close()
        self._servers.clear()
        await cancel(*self._connections)
        await self._api.aclose()

    async def _accept(
        self, unit: str, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        task = asyncio.current_task()
        assert task is not None
        self._connections.add(task)
        # Until the pod answers. Dask tries again after a reset, but not after an orderly end of a handshake.
        _reset_on_close(writer, True)
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await self._relay(await self._find_pod(unit), port, reader, writer)
        except Exception as error:  # the caller sees a closed connection, and tries again
            self.last_error = self._explain(error)
        finally:
            writer.close()
            self._connections.discard(task)

    async def _find_pod(self, unit: str) -> str:
        # A pod that already serves can be "Pending" for another second.
        live = "spec.nodeName!=,status.phase!=Succeeded,status.phase!=Failed"
        query = {"labelSelector": f"{UNIT_LABEL}={unit}", "fieldSelector": live}
        async with self._api.request("GET", "pods", params=query) as response:
            pods = response.json()["items"]
        if not pods:
            raise ConnectError(
                f"No pod of {unit} is running in the namespace {self._api.namespace}. "
                "Check that the stack is up in this cluster."
            )
        return str(max(pods, key=_fitness)["metadata"]["name"])

    async def _relay(
        self, pod: str, port: int, reader: asyncio.StreamReader, writer: asyncio.StreamWriter
    ) -> None:
        async with self._api.websocket(
            f"pods/{pod}/portforward", params={"ports": str(port)}, max_message_size_bytes=_CHUNK
        ) as socket:
            self.last_error = ""
            try:
                await first_to_end(_send(reader, socket), _receive(socket, writer))
            finally:
                writer.close()

    def _explain(self, error: BaseException) -> str:
        while inner := getattr(error, "exceptions", None):
            error = inner[0]
        # A websocket that was turned down has the response.
        response = getattr(error, "response", None)
        status = error.status if isinstance(error, RefusedError) else getattr(response, "status_code", None)
        if status == HTTPStatus.FORBIDDEN:
            return f"A tunnel needs {_RIGHTS}. Ask for them in the namespace {self._api.namespace}."
        if isinstance(error, ConnectError):
            return str(error)
        return f"The tunnel through the API server failed: {str(error) or type(error).__name__}."


def _fitness(pod: dict[str, Any]) -> tuple[bool, bool]:
    return "deletionTimestamp" not in pod["metadata"], pod["status"]["phase"] == "Running"


def _reset_on_close(writer: asyncio.StreamWriter, reset: bool) -> None:
    with contextlib.suppress(OSError):  # the caller has hung up
        writer.get_extra_info("socket").setsockopt(SOL_SOCKET, SO_LINGER, struct.pack("ii", reset, 0))


async def _send(reader: asyncio.StreamReader, socket: Any) -> None:
    while data := await reader.read(_CHUNK):
        await socket.send_bytes(bytes([_DATA]) + data)


async def _receive(socket: Any, writer: asyncio.StreamWriter) -> None:
    opened, has_answered = set(), False
    while True:
        message = await socket.receive_bytes()
        if message[0] not in opened:
            opened.add(message[0])  # a channel's first message only repeats the port
        elif message[0] == _ERRORS:
            return
        else:
            if not has_answered:
                has_answered = True
                _reset_on_close(writer, False)
            writer.write(memoryview(message)[1:])
            await writer.drain()
