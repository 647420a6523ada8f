"""Dask's own connections through a tunnel that fails at first."""

import asyncio
import contextlib
import time
from types import SimpleNamespace

import pytest
from distributed import comm

from daskstack.components import pki
from daskstack.protocol.channel import split_address
from daskstack.runtime.client import security_for
from daskstack.runtime.transport.tunnel import Tunnels

SECURITY = security_for(pki.issue("seed", "model", "prophet", time.time(), 3600))
FAILURES = 3


class Api:
    """Its pod is a Dask listener. A failure comes once the caller waits in its TLS handshake."""

    namespace = "dask"

    def __init__(self, address, failure):
        self.address, self.failure, self.attempts = address, failure, 0

    async def aclose(self):
        pass

    def fails_with(self, failure):
        return self.failure == failure and self.attempts <= FAILURES

    @contextlib.asynccontextmanager
    async def request(self, method, path, params):
        self.attempts += 1
        await asyncio.sleep(0.05)  # the API server's latency
        if self.fails_with("outage"):
            raise OSError("no route")
        pod = {"metadata": {"name": "pod"}, "status": {"phase": "Running"}}
        yield SimpleNamespace(json=lambda: {"items": [] if self.fails_with("no pod") else [pod]})

    @contextlib.asynccontextmanager
    async def websocket(self, path, **options):
        reader, writer = await asyncio.open_connection(*split_address(self.address))
        first = [b"\0port", b"\1port", *([b"\1connection refused"] * self.fails_with("closed port"))]

        async def send_bytes(message):
            writer.write(message[1:])

        async def receive_bytes():
            return first.pop(0) if first else b"\0" + (await reader.readexactly(1))

        with contextlib.closing(writer):
            yield SimpleNamespace(send_bytes=send_bytes, receive_bytes=receive_bytes)


@pytest.mark.parametrize("failure", ["no pod", "outage", "closed port"])
def test_dask_tries_again_until_the_pod_answers(failure):
    async def greet(connection):
        await connection.write("hello")
        await connection.close()

    async def scenario():
        async with comm.listen("tls://127.0.0.1:0", greet, **SECURITY.get_listen_args("client")) as pod:
            api = Api(pod.contact_address, failure)
            tunnels = Tunnels(api)
            try:
                address = await tunnels.forward("tls://prophet-scheduler.dask.svc:8786")
                connection = await comm.connect(address, **SECURITY.get_connection_args("client"))
                assert await connection.read() == "hello"
                await connection.close()
            finally:
                await tunnels.close()
        assert api.attempts == FAILURES + 1

    asyncio.run(scenario())
