"""A scheduler's connection to the controller, reopened whenever it breaks."""

import asyncio
import contextlib
import logging
import random
import ssl
from collections.abc import Callable
from typing import NoReturn

from daskstack.protocol.channel import Channel, Message, dial_controller
from daskstack.protocol.units import Unit

logger = logging.getLogger("distributed.daskstack")

_LONGEST_RETRY_SECONDS = 2


class Link:
    """Both sides send their whole state whenever it changes, so a lost message never matters."""

    def __init__(
        self, address: str, context: ssl.SSLContext, model: str, on_units: Callable[[list[Unit]], None]
    ):
        self._address, self._context, self._model, self._on_units = (
            address,
            context,
            model,
            on_units,
        )
        self._channel: Channel | None = None
        self._told: Message | None = None

    @property
    def is_up(self) -> bool:
        return self._channel is not None

    async def tell(self, message: Message) -> None:
        if self._channel and message != self._told:
            self._told = message
            with contextlib.suppress(OSError):  # the reading side notices too, and reconnects
                await self._channel.send(message)

    async def run(self) -> NoReturn:
        delay, last_complaint = 0.05, ""
        while True:
            try:
                await self._attach()
            except OSError as error:
                if self._channel:
                    delay, last_complaint = 0.05, ""
                if str(error) != last_complaint:
                    logger.warning("No controller at %s, so no scaling for now: %s", self._address, error)
                self._channel, self._told, last_complaint = None, None, str(error)
            await asyncio.sleep(delay * random.uniform(0.5, 1))
            delay = min(2 * delay, _LONGEST_RETRY_SECONDS)

    async def _attach(self) -> None:
        with contextlib.closing(await dial_controller(self._address, self._context)) as channel:
            await channel.send({"op": "attach", "model": self._model})
            while "units" in (message := await channel.receive()):
                self._channel = channel
                self._on_units([Unit.from_message(unit) for unit in message["units"]])
            raise ConnectionError(message.get("error"))
