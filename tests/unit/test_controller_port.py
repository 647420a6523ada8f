"""The controller's port, with real TLS and a platform that only records."""

import asyncio
import contextlib
import socket
import time

import pytest

from daskstack.components import pki
from daskstack.controller import rate_limits
from daskstack.controller.platform import Platform
from daskstack.controller.server import Controller
from daskstack.protocol.channel import dial_controller
from daskstack.protocol.constants import Declaration, Shape
from daskstack.protocol.units import Unit

DEMAND = {"retire": [], "idle": False, "report": {"instance": "x", "clients": 0, "groups": {}}}


class Recording(Platform):
    def __init__(self):
        super().__init__()
        self.models = {
            model: [
                Unit(f"{model}-scheduler", Declaration(model), 1),
                Unit(f"{model}-cpu", Declaration(model, Shape("cpu", max=3))),
            ]
            for model in ("mine", "theirs")
        }
        self.resized = asyncio.Queue()

    async def start(self):
        for model in self.models:
            self.on_change(model)

    async def watch(self):
        await asyncio.Event().wait()

    def units(self, model):
        return self.models.get(model, [])

    async def resize(self, unit, replicas, retire):
        unit.replicas = replicas
        self.resized.put_nowait((unit.name, replicas))


def identity(role, name):
    return pki.issue("seed", role, name, time.time(), 3600)


@contextlib.asynccontextmanager
async def serving(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    for name, pem in identity("controller", "controller").files().items():
        (tmp_path / name).write_text(pem)
    platform, ready = Recording(), asyncio.Event()
    server = asyncio.create_task(Controller(platform).serve("127.0.0.1", (port, 0), tmp_path, ready.set))
    await ready.wait()

    async def send(role, name, *messages):
        channel = await dial_controller(f"tls://127.0.0.1:{port}", identity(role, name).context())
        for message in messages:
            await channel.send(message)
        return channel

    yield platform, send
    server.cancel()


def test_a_scheduler_can_change_only_its_own_groups_and_only_within_their_limits(tmp_path):
    async def attempt():
        async with serving(tmp_path) as (platform, send):
            for role, name in (("model", "mine"), ("client", "theirs")):
                channel = await send(role, name, {"op": "attach", "model": "theirs"})
                assert "only the scheduler of theirs" in (await channel.receive())["error"]
            wanted = DEMAND | {"workers": {"cpu": 99, "theirs-cpu": 2}}
            channel = await send("model", "mine", {"op": "attach", "model": "mine"}, wanted)
            assert await platform.resized.get() == ("mine-cpu", 3)
            assert platform.resized.empty()

    asyncio.run(attempt())


@pytest.mark.parametrize(
    "messages",
    [
        [{"op": "status", "padding": "x" * rate_limits.LONGEST_REQUEST}],
        [{"no": "operation"}],
        [{"op": "attach", "model": "mine"}, DEMAND | {"workers": {"cpu": float("inf")}}],
        [
            {"op": "attach", "model": "mine"},
            DEMAND | {"workers": {}, "report": {"groups": {"cpu": {"running": []}}}},
        ],
    ],
)
def test_an_oversized_or_malformed_message_ends_only_its_own_connection(tmp_path, messages):
    async def attempt():
        async with serving(tmp_path) as (_, send):
            with pytest.raises(OSError):
                channel = await send("model", "mine", *messages)
                while "units" in await channel.receive():
                    pass
            channel = await send("client", "client", {"op": "status"})
            assert set((await channel.receive())["models"]) == {"mine", "theirs"}

    asyncio.run(attempt())


def test_a_flood_slows_only_its_sender():
    bounds = rate_limits.Limits()
    delays = [bounds.delay(("model", "noisy"), now=0) for _ in range(10 * rate_limits.MESSAGES_PER_SECOND)]
    assert delays[0] == 0 and delays[-1] == pytest.approx(8)
    assert bounds.delay(("model", "quiet"), now=0) == 0
