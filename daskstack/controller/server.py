"""The controller's port: schedulers attach to it, and clients wake models and ask for status."""

import asyncio
import contextlib
import logging
import time
from collections.abc import Callable
from pathlib import Path
from typing import NoReturn

from daskstack.controller import metrics
from daskstack.controller.platform import Platform
from daskstack.controller.rate_limits import LONGEST_REQUEST, Limits
from daskstack.controller.reconciler import Reconciler
from daskstack.controller.replicas import Request
from daskstack.controller.status import model_status
from daskstack.protocol import constants
from daskstack.protocol.channel import CONNECT_SECONDS, Channel, Credentials, Message, first_to_end
from daskstack.protocol.tls import follow_certificate

logger = logging.getLogger(__name__)

_TICK_SECONDS = 1


class Controller:
    def __init__(self, platform: Platform) -> None:
        self._platform = platform
        self._models: dict[str, Reconciler] = {}
        self._limits = Limits()
        self._metrics_port = 0
        platform.on_change = self._model_changed

    async def serve(
        self, host: str | None, ports: tuple[int, int], tls_folder: Path, on_ready: Callable[[], object]
    ) -> None:
        """`ports` are those for control and for metrics."""
        await self._platform.start()
        context = Credentials.read(tls_folder).context(server=True)
        await asyncio.start_server(
            self._accept,
            host,
            ports[0],
            ssl=context,
            ssl_handshake_timeout=CONNECT_SECONDS,
            limit=LONGEST_REQUEST,
        )
        scraped = await metrics.serve(host, ports[1], self.status)
        self._metrics_port = scraped.sockets[0].getsockname()[1]
        logger.info("Serving %d models on port %d", len(self._models), ports[0])
        on_ready()
        await first_to_end(self._platform.watch(), self._tick(), follow_certificate(tls_folder, [context]))

    def status(self) -> dict[str, Message]:
        return {
            name: model_status(
                model.units, model.report, model.worker_seconds, attached=model.attention.request is not None
            )
            for name, model in sorted(self._models.items())
        }

    def _model_changed(self, name: str) -> None:
        if self._platform.units(name):
            if name not in self._models:
                self._models[name] = Reconciler(name, self._platform)
            self._models[name].changed()
        elif name in self._models:
            self._models.pop(name).close()

    async def _tick(self) -> NoReturn:
        while True:
            began = time.monotonic()
            await asyncio.sleep(_TICK_SECONDS)
            for model in self._models.values():
                model.tick(time.monotonic() - began)

    async def _accept(self, reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with contextlib.closing(writer):
            try:
                channel = Channel(reader, writer)
                with self._limits.connection(channel.peer):
                    await self._limits.pace(channel.peer)
                    await self._answer(channel, await asyncio.wait_for(channel.receive(), CONNECT_SECONDS))
            except (OSError, asyncio.TimeoutError):
                pass
            except (AttributeError, KeyError, OverflowError, TypeError, ValueError) as error:
                logger.warning("Dropped a peer for a malformed message: %r", error)

    async def _answer(self, channel: Channel, message: Message) -> None:
        self._platform.refresh()
        operation, name = message["op"], message.get("model")
        if operation == "status":
            await channel.send({"models": self.status(), "metrics_port": self._metrics_port})
        elif operation not in ("wake", "attach"):
            await channel.send({"error": f"The controller does not know {operation!r}. Run `daskstack up`."})
        elif name not in self._models:
            await channel.send({"error": "no such model", "known": sorted(self._models)})
        elif operation == "wake":
            with self._models[name].called():
                # The client hangs up once it has connected, or has given up.
                await first_to_end(self._tell_progress(channel, self._models[name]), channel.receive())
        elif channel.peer != (constants.MODEL, constants.certificate_name(name)):
            await channel.send({"error": f"only the scheduler of {name} may scale it"})
        else:
            model = self._models[name]
            with model.attached(channel):
                await first_to_end(self._tell_supply(channel, model), self._hear_demand(channel, model))

    async def _tell_progress(self, channel: Channel, model: Reconciler) -> None:
        told = None
        async for _ in model.changes():
            if (scheduler := model.scheduler) is None:
                await channel.send(
                    {"error": "no such model", "known": sorted(self._models.keys() - {model.model})}
                )
                return
            trouble = scheduler.trouble()
            progress = {
                "address": scheduler.declaration.address,
                # A scheduler that was just put to sleep stays attached until its pod ends.
                "ready": model.attention.request is not None
                and any(instance.name == model.report.get("instance") for instance in scheduler.live)
                and scheduler.replicas > 0,
                "reason": str(trouble or ""),
                "fatal": bool(trouble and trouble.outlook == "fatal"),
            }
            if progress != told:
                await channel.send(progress)
                told = progress

    async def _tell_supply(self, channel: Channel, model: Reconciler) -> None:
        told = None
        async for _ in model.changes():
            if not model.units:
                return
            supply = {"units": [unit.to_message() for unit in model.units]}
            if supply != told:
                await channel.send(supply)
                told = supply

    async def _hear_demand(self, channel: Channel, model: Reconciler) -> NoReturn:
        while True:
            await self._limits.pace(channel.peer)
            message = await channel.receive()
            workers = {str(group): int(count) for group, count in message["workers"].items()}
            request = Request(workers, frozenset(map(str, message["retire"])), bool(message["idle"]))
            model.hear(request, _checked_report(message["report"]))


def _checked_report(report: Message) -> Message:
    """Schedulers run users' code, so what one says must not be able to break the status of all."""
    groups = {
        name: {key: str(value) if key == "reason" else round(value, 3) for key, value in figures.items()}
        for name, figures in report["groups"].items()
    }
    return {"instance": str(report["instance"]), "clients": int(report["clients"]), "groups": groups}
