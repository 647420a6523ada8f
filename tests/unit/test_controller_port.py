"""The controller's port, with real TLS and a platform that only records."""

import asyncio
import functools
import json
import math
import socket
import time
from dataclasses import replace

import pytest

from daskstack.agent.controller_link import ControllerLink
from daskstack.components import pki
from daskstack.controller import rate_limits, scheduler_health, server
from daskstack.controller.platform import Platform, Template
from daskstack.controller.server import ControllerServer
from daskstack.errors import ConnectError
from daskstack.loops import supervise
from daskstack.protocol.channel import Channel, split_address
from daskstack.protocol.client_controller import (
    TOO_MANY_CONNECTIONS,
    Fate,
    Refusal,
    StatusReport,
    Wake,
    WakeProgress,
)
from daskstack.protocol.messages import encode
from daskstack.protocol.outputs import Outputs
from daskstack.protocol.reports import UNRESPONSIVE, GroupReport, SchedulerReport
from daskstack.protocol.scheduler_controller import Attach, Demand, Ping, ScaleRequest, Supply
from daskstack.protocol.units import Declaration, Ending, Instance, Shape, Unit
from daskstack.runtime.transport.controller_client import ControllerClient
from daskstack.runtime.transport.wake_wait import WakeWait

DEMAND = Demand({}, frozenset(), False, SchedulerReport("scheduler", 0, {}))


class Recording(Platform):
    def __init__(self):
        super().__init__()
        self.models = {
            model: [
                Unit(f"{model}-scheduler", Declaration.of_scheduler(model, f"tls://{model}:8786", 60), 1),
                Unit(f"{model}-cpu", Declaration.of_group(model, Shape("cpu", max=3))),
            ]
            for model in ("mine", "theirs")
        }
        self.resized, self.memories = asyncio.Queue(), {}

    async def start(self):
        for model in self.models:
            self.on_change(model)

    async def watch(self):
        await asyncio.Event().wait()

    def units(self, model):
        return self.models.get(model, [])

    def templates(self, model):
        return [Template(unit.declaration, unit.revision, "model") for unit in self.units(model)]

    async def hold(self, unit):
        unit.is_held = True
        self.on_change(unit.declaration.model)

    async def release(self, unit):
        unit.is_held = False

    async def read_memories(self):
        return self.memories

    async def write_memory(self, model, text):
        self.memories[model] = text

    async def copy(self, model, generation):
        raise OSError("exceeded quota")

    async def resize(self, unit, replicas, retire):
        unit.replicas = replicas
        self.resized.put_nowait((unit.name, replicas))

    async def kill(self, unit, names):
        self.resized.put_nowait((unit.name, names))


def identity(role, name):
    return pki.issue("seed", role, name, time.time(), 3600)


class Port:
    def __init__(self, folder):
        with socket.create_server(("127.0.0.1", 0)) as probe:
            self._port = probe.getsockname()[1]
        for name, pem in identity("controller", "controller").files().items():
            (folder / name).write_text(pem)
        self._folder, self.address = folder, f"tls://127.0.0.1:{self._port}"

    async def start(self):
        self.platform, ready = Recording(), asyncio.Event()
        serving = ControllerServer(self.platform).serve("127.0.0.1", (self._port, 0), self._folder, ready.set)
        self._serving = asyncio.create_task(serving)
        await ready.wait()

    async def stop(self):
        self._serving.cancel()
        await asyncio.wait([self._serving])

    async def send(self, role, name, *messages):
        """A message may be plain data, as a peer of another version would send it."""
        reader, writer = await asyncio.open_connection(*split_address(self.address), ssl=context(role, name))
        for message in messages:
            writer.write(
                json.dumps(message if isinstance(message, dict) else encode(message)).encode() + b"\n"
            )
        return Channel(reader, writer)

    def client(self, role, name, **models):
        return ControllerClient(Outputs("dev", "dev", "local", self.address, models, identity(role, name)))

    async def attach(self, demand=DEMAND, process=""):
        """As the running scheduler of `mine`."""
        self.platform.models["mine"][0].instances = [Instance("scheduler", "running", ready=True)]
        return await self.send("model", "mine", Attach("mine", process), demand)


@functools.cache
def context(role, name):
    return identity(role, name).context()


@pytest.fixture
def run(tmp_path):
    async def serve(scenario):
        port = Port(tmp_path)
        await port.start()
        await asyncio.wait_for(scenario(port), 60)

    return lambda scenario: asyncio.run(serve(scenario))


async def eventually(condition):
    while not condition():
        await asyncio.sleep(0.01)


def test_a_scheduler_can_change_only_its_own_groups_and_only_within_their_limits(run):
    async def scenario(port):
        for role, name in (("model", "mine"), ("client", "theirs")):
            channel = await port.send(role, name, Attach("theirs"))
            assert "only the scheduler of theirs" in (await channel.receive(Refusal)).error
        channel = await port.attach(replace(DEMAND, workers={"cpu": 99, "theirs-cpu": 2}))
        assert await port.platform.resized.get() == ("mine-cpu", 3)
        assert port.platform.resized.empty()

    run(scenario)


@pytest.mark.parametrize(
    "messages",
    [
        [{"no": "operation"}],
        [Attach("mine"), encode(DEMAND) | {"workers": {"cpu": float("inf")}}],
        [Attach("mine"), encode(DEMAND) | {"report": {"groups": {"cpu": {"running": []}}}}],
    ],
)
def test_a_malformed_message_ends_only_its_own_connection(run, messages):
    async def scenario(port):
        with pytest.raises(OSError):
            channel = await port.send("model", "mine", *messages)
            while await channel.receive(Supply):
                pass
        assert set((await port.client("client", "client").status()).models) == {"mine", "theirs"}

    run(scenario)


@pytest.mark.parametrize(
    ("messages", "limit"),
    [
        ([{"op": "status", "padding": "x" * rate_limits.LONGEST_REQUEST}], "262,144"),
        ([Attach("mine"), {"op": "demand", "padding": "x" * rate_limits.LONGEST_DEMAND}], "2,097,152"),
    ],
    ids=["request", "demand"],
)
def test_an_oversized_message_is_refused_with_its_limit(run, caplog, messages, limit):
    async def scenario(port):
        channel = await port.send("model", "mine", *messages)
        await eventually(lambda: f"Dropped model mine: a message is longer than {limit} bytes" in caplog.text)
        channel.close()
        assert set((await port.client("client", "client").status()).models) == {"mine", "theirs"}

    run(scenario)


def test_a_demand_can_retire_and_kill_thousands_of_pods_with_the_longest_names(run):
    async def scenario(port):
        names = frozenset(f"{number:063}" for number in range(5000))
        port.platform.models["mine"][1].instances = list(map(Instance, names))
        scheduler = await port.attach(replace(DEMAND, retire=names, kill=names))
        assert await port.platform.resized.get() == ("mine-cpu", names)
        scheduler.close()

    run(scenario)


def test_a_large_groups_changes_reach_its_scheduler_together(run):
    assert rate_limits.rest_after_supply(10) <= 0.005 and rate_limits.rest_after_supply(2000) == 1

    async def scenario(port):
        group, scheduler = port.platform.models["mine"][1], await port.attach()
        await scheduler.receive(Supply)
        group.instances = [Instance(str(number)) for number in range(2000)]
        for _ in range(200):
            group.instances = [*group.instances, Instance(str(len(group.instances)))]
            port.platform.on_change("mine")
            await asyncio.sleep(0.001)
        supplies = [await scheduler.receive(Supply)]
        while len(supplies[-1].units[1].instances) < 2200:
            supplies.append(await scheduler.receive(Supply))
        assert len(supplies) <= 20

    run(scenario)


def test_a_silent_scheduler_shows_in_status_holds_up_wakes_and_is_killed_at_the_limit(run, monkeypatch):
    monkeypatch.setattr(server, "_TICK_SECONDS", 0.02)
    monkeypatch.setattr(scheduler_health, "SILENCE_LIMIT_SECONDS", math.inf)

    async def scenario(port):
        stale = SchedulerReport("scheduler", 1, {"cpu": GroupReport(running=3, waiting_tasks=9)})
        scheduler = await port.attach(replace(DEMAND, report=stale), process="first")
        while not isinstance(await scheduler.receive(Supply, Ping), Ping):
            pass
        job = port.client("client", "client")
        status = (await job.status()).models["mine"]
        assert (status.state, status.groups["cpu"].running, status.groups["cpu"].waiting_tasks) == (
            "unresponsive",
            0,
            0,
        )
        assert (
            status.reason
            == "the scheduler does not answer. It is busy or frozen, and is restarted after 10 minutes."
        )
        of_version_1 = await port.send("client", "client", {"op": "status"})
        assert (await of_version_1.receive(StatusReport)).models["mine"].state == "waking"
        with pytest.raises(ConnectError, match=r"did not answer in 0\.5 s: the scheduler does not answer"):
            async with job.awake("mine", 0.5):
                pass
        assert await job.fate("mine", "first") == Fate("silent") and port.platform.resized.empty()

        monkeypatch.setattr(scheduler_health, "SILENCE_LIMIT_SECONDS", 1)
        assert await port.platform.resized.get() == ("mine-scheduler", ["scheduler"])
        port.platform.models["mine"][0].instances = []
        port.platform.on_change("mine")
        assert await job.fate("mine", "first") == Fate("ended", Ending("scheduler", UNRESPONSIVE))

    run(scenario)


def test_a_scheduler_of_version_1_is_never_pinged_and_never_blamed(run, monkeypatch):
    monkeypatch.setattr(server, "_TICK_SECONDS", 0)
    monkeypatch.setattr(scheduler_health, "SILENCE_LIMIT_SECONDS", 1)

    async def scenario(port):
        scheduler = await port.attach(replace(DEMAND, report=SchedulerReport("scheduler", 1, {})))
        job = port.client("client", "client")
        async with job.woken(Wake("mine"), WakeWait("dev", "mine", 60)) as woken:
            assert woken.process == "" and (await job.status()).models["mine"].state == "awake"
        assert port.platform.resized.empty()
        await port.stop()
        with pytest.raises(OSError):
            while await scheduler.receive(Supply):
                pass

    run(scenario)


def test_a_newer_peers_fields_are_ignored_and_its_requests_refused_in_words(run):
    async def scenario(port):
        report = {"instance": "scheduler", "clients": 1, "groups": {"cpu": {"running": 2, "pool": "text"}}}
        scheduler = await port.attach(
            encode(DEMAND) | {"version": 99, "workers": {"cpu": 2}, "report": report}
        )
        await port.platform.resized.get()
        assert (await port.client("client", "client").status()).models["mine"].groups["cpu"].running == 2
        channel = await port.send("client", "client", {"op": "reserve", "version": 99})
        assert "Run `daskstack up`" in (await channel.receive(Refusal)).error
        scheduler.close()

    run(scenario)


def test_a_models_own_jobs_cannot_lock_its_scheduler_out(run, caplog):
    async def scenario(port):
        jobs = [
            await port.send("model", "mine", Wake("mine"))
            for _ in range(rate_limits.MOST_CONNECTIONS["model"])
        ]
        assert not any([(await job.receive(WakeProgress)).ready for job in jobs])
        refused = await port.send("model", "mine", Wake("mine"))
        assert (await refused.receive(Refusal)).error == TOO_MANY_CONNECTIONS
        assert "Refusing model mine more than 100 connections for wake" in caplog.text
        of_version_1 = await port.send("model", "mine", {"op": "wake", "model": "mine"})
        assert "100 connections" in (await of_version_1.receive(WakeProgress)).reason

        scheduler = await port.attach()
        assert len((await scheduler.receive(Supply)).units) == 2
        assert all([(await job.receive(WakeProgress)).ready for job in jobs])

    run(scenario)


def test_a_job_over_the_limit_waits_its_turn_and_is_told_why_if_none_comes(run, monkeypatch):
    monkeypatch.setitem(rate_limits.MOST_CONNECTIONS, "model", 1)

    async def scenario(port):
        scheduler, job = await port.attach(), port.client("model", "mine")

        async def wake(timeout):
            async with job.awake("mine", timeout) as address:
                return address

        async with job.awake("mine", 60):
            with pytest.raises(ConnectError, match="too many connections with this certificate"):
                await wake(0.5)
            waiting = asyncio.create_task(wake(60))
        assert await waiting == "tls://mine:8786"
        scheduler.close()

    run(scenario)


def test_a_model_is_kept_awake_across_a_restart_of_the_controller(run):
    async def scenario(port):
        scheduler = await port.attach()
        async with port.client("client", "client").awake("mine", 60):
            await port.stop()
            await port.start()
            asleep = port.platform.models["mine"][0]
            asleep.replicas = 0
            port.platform.on_change("mine")
            await eventually(lambda: asleep.replicas == 1)
        scheduler.close()

    run(scenario)


def test_a_scheduler_can_have_its_own_workers_killed_even_while_they_stop_and_nothing_else(run):
    async def scenario(port):
        port.platform.models["mine"][1].instances = [Instance("frozen", "stopping"), Instance("other")]
        port.platform.models["theirs"][1].instances = [Instance("foreign")]
        named = frozenset({"frozen", "foreign", "scheduler"})
        scheduler = await port.attach(replace(DEMAND, retire=named, kill=named))
        assert await port.platform.resized.get() == ("mine-cpu", {"frozen"})
        assert port.platform.resized.empty()
        scheduler.close()

    run(scenario)


def test_timed_scale_requests_reach_the_next_scheduler(run):
    async def scenario(port):
        requests = [ScaleRequest("shell", "cpu", 2, 2, until=1e10)]
        first = await port.attach(replace(DEMAND, workers={"cpu": 2}, scale_requests=requests))
        await port.platform.resized.get()
        first.close()
        second = await port.send("model", "mine", Attach("mine"))
        assert (await second.receive(Supply)).scale_requests == requests

    run(scenario)


def test_a_link_whose_reader_raises_is_logged_is_down_and_comes_back(run, caplog):
    async def scenario(port):
        link, supplies = ControllerLink(port.address, context("model", "mine"), "mine"), []

        def take(supply):
            supplies.append(supply)
            if len(supplies) == 1:
                raise AttributeError("Dask has changed")

        running = supervise("The link", lambda: link.run(take))
        await eventually(lambda: "Dask has changed" in caplog.text)
        assert link.is_up == (len(supplies) > 1)
        await eventually(lambda: len(supplies) == 2)
        await link.tell(replace(DEMAND, workers={"cpu": 1}))
        assert await port.platform.resized.get() == ("mine-cpu", 1)
        running.cancel()

    run(scenario)


def test_a_reconciler_that_raises_is_logged_and_goes_on(run, caplog):
    async def scenario(port):
        resize, failures = port.platform.resize, [KeyError("a bug")]

        async def failing_once(*arguments):
            if failures:
                raise failures.pop()
            await resize(*arguments)

        port.platform.resize = failing_once
        scheduler = await port.attach(replace(DEMAND, workers={"cpu": 1}))
        assert await port.platform.resized.get() == ("mine-cpu", 1)
        assert "The scaling of mine failed; restarting it" in caplog.text
        scheduler.close()

    run(scenario)


def test_a_flood_slows_only_its_sender():
    limits, noisy = rate_limits.Limits(), rate_limits.Account("model", "noisy", "wake")
    delays = [limits.delay(noisy, now=0) for _ in range(10 * rate_limits.MESSAGES_PER_SECOND)]
    assert delays[0] == 0 and delays[-1] == pytest.approx(8)
    assert (
        limits.delay(noisy._replace(name="quiet"), now=0)
        == limits.delay(noisy._replace(op="attach"), now=0)
        == 0
    )
