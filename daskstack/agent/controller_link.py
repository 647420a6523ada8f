"""A scheduler's connection to the controller, reopened whenever it breaks."""

import contextlib
import logging
import ssl
import uuid
from collections.abc import Callable
from typing import NoReturn, Protocol

from daskstack.loops import Backoff
from daskstack.protocol.channel import Channel, dial_controller
from daskstack.protocol.client_controller import Refusal
from daskstack.protocol.scheduler_controller import Attach, Demand, Ping, Pong, Supply

logger = logging.getLogger("distributed.daskstack")


class Link(Protocol):
    """What the agent needs of the controller."""

    @property
    def is_up(self) -> bool: ...

    async def run(self, on_supply: Callable[[Supply], None]) -> NoReturn: ...

    async def tell(self, demand: Demand) -> None: ...


class ControllerLink:
    """Both sides send their whole state whenever it changes, so a lost message never matters."""

    def __init__(self, address: str, context: ssl.SSLContext, model: str, generation: str = "") -> None:
        self._generation = generation
        self._address, self._context, self._model = address, context, model
        self._process = uuid.uuid4().hex
        self.on_attach: Callable[[], None] = lambda: None
        self._channel: Channel | None = None
        self._told: Demand | None = None
        self._backoff = Backoff(0.05, 2)
        self._last_complaint: str | None = None

    @property
    def is_up(self) -> bool:
        return self._channel is not None

    async def tell(self, demand: Demand) -> None:
        if self._channel and demand != self._told:
            self._told = demand
            with contextlib.suppress(OSError):  # `run` notices a broken channel too, and reconnects
                await self._channel.send(demand)

    async def run(self, on_supply: Callable[[Supply], None]) -> NoReturn:
        while True:
            try:
                await self._attach(on_supply)
            except OSError as error:
                if str(error) != self._last_complaint:
                    logger.warning("No controller at %s, so no scaling for now: %s", self._address, error)
                self._last_complaint = str(error)
            finally:
                self._channel = self._told = None
            await self._backoff.wait()

    async def _attach(self, on_supply: Callable[[Supply], None]) -> NoReturn:
        with contextlib.closing(await dial_controller(self._address, self._context)) as channel:
            await channel.send(Attach(self._model, self._process, self._generation))
            while True:
                message = await channel.receive(Supply, Ping, Refusal)
                if isinstance(message, Refusal):
                    raise ConnectionError(message.error)
                if isinstance(message, Supply):
                    if self._channel is None:
                        self.on_attach()
                    self._channel, self._last_complaint = channel, None
                    self._backoff.reset()
                    on_supply(message)
                else:
                    await channel.send(Pong())
