"""Reaching a stack from wherever this process runs, and asking its controller."""

import asyncio
import contextlib
import contextvars
import itertools
import logging
import os
import ssl
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING

from daskstack.errors import ConnectError, StackNotUpError, printable
from daskstack.protocol.channel import CONNECT_SECONDS, Channel, Message, dial_controller, split_address
from daskstack.runtime.transport.discovery import Outputs, unknown_model

if TYPE_CHECKING:
    from daskstack.runtime.transport.tunnel import Tunnels

logger = logging.getLogger("daskstack")

TUNNEL_VARIABLE = "DASKSTACK_TUNNEL"
# Long enough for a new node and a large image.
WAKE_SECONDS = 20 * 60
_RESOLVE_SECONDS = 1
_MOST_HANG_UPS = 5
_QUIET_SECONDS = 3
_REMINDER_SECONDS = 30
# A controller that is being restarted is back within these.
_CONTROLLER_SECONDS = {"local": 5, "kubernetes": 60, "gke": 60}


def say(news: str) -> None:
    """A warning, so that it shows with no logging set up."""
    # In a client's own context, Jupyter would print it under the cell that connected, not the one that waits.
    contextvars.Context().run(logger.warning, "daskstack: %s", printable(news))


class Access:
    """Owns the tunnels that it opens. Use it on one event loop."""

    def __init__(self, outputs: Outputs) -> None:
        self.outputs = outputs
        try:
            self.context = outputs.credentials.context()
        except (ssl.SSLError, ValueError):
            raise StackNotUpError(
                "The certificates in the stack's outputs are damaged. Fetch them again."
            ) from None
        self._tunnels: Tunnels | None = None
        self._is_direct: bool | None = None

    async def reach(self, address: str) -> str:
        """An address that leads from here to a Service of the stack."""
        if self._is_direct is None:
            self._is_direct = await self._can_dial(address)
        if self._is_direct:
            return address
        if self._tunnels is None:
            from daskstack.runtime.transport.tunnel import Tunnels

            self._tunnels = await Tunnels.open(self.outputs)
        return await self._tunnels.forward(address)

    async def aclose(self) -> None:
        if self._tunnels:
            await self._tunnels.close()

    async def ask(self, message: Message) -> Message:
        channel = await self._dial()
        assert channel is not None
        with contextlib.closing(channel):
            try:
                await channel.send(message)
                return await asyncio.wait_for(channel.receive(), 3 * CONNECT_SECONDS)
            except (OSError, asyncio.TimeoutError) as error:
                raise self._unreachable(error) from None

    @contextlib.asynccontextmanager
    async def awake(self, model: str, timeout: float) -> AsyncIterator[str]:
        """Wake a model, and keep it awake during the block. Yields its scheduler's address."""
        began = time.monotonic()
        for attempt in itertools.count(1):
            channel = await self._dial(unless_serving=self.outputs.models.get(model))
            if channel is None:
                yield await self.reach(self.outputs.models[model])
                return
            with contextlib.closing(channel):
                try:
                    await channel.send({"op": "wake", "model": model})
                    address = await self._follow_wake(channel, model, began, timeout)
                except OSError as error:
                    # Once is a restart. Time after time, the controller does not accept our certificate.
                    if attempt == _MOST_HANG_UPS:
                        raise self._unreachable(error, was_turned_away=True) from None
                    continue
                yield await self.reach(address)
                return

    async def _follow_wake(self, channel: Channel, model: str, began: float, timeout: float) -> str:
        reason, told, told_at = "starting", "", 0.0
        while (waited := time.monotonic() - began) < timeout:
            if waited >= _QUIET_SECONDS and (reason != told or waited - told_at >= _REMINDER_SECONDS):
                say(f"waking {model}: {reason}")
                told, told_at = reason, waited
            try:
                message = await asyncio.wait_for(channel.receive(), min(1, timeout - waited))
            except asyncio.TimeoutError:
                continue
            if "error" in message:
                raise unknown_model(self.outputs.env, model, message.get("known", []))
            if message["ready"]:
                return str(message["address"])
            reason = message["reason"] or "starting"
            if message["fatal"]:
                raise ConnectError(f"The scheduler of {model!r} cannot start. {printable(reason)}")
        raise ConnectError(f"The scheduler of {model!r} did not start in {timeout:g} s: {printable(reason)}")

    async def _dial(self, unless_serving: str | None = None) -> Channel | None:
        """None if the controller is away but the scheduler at `unless_serving` answers."""
        began, has_complained = time.monotonic(), False
        while True:
            try:
                return await dial_controller(await self.reach(self.outputs.controller), self.context)
            except ssl.SSLCertVerificationError as error:
                raise self._unreachable(error) from None
            except OSError as error:
                if unless_serving and await self._is_serving(unless_serving):
                    return None
                waited = time.monotonic() - began
                if waited > _CONTROLLER_SECONDS[self.outputs.target]:
                    raise self._unreachable(error) from None
                if waited > _QUIET_SECONDS and not has_complained:
                    say(f"waiting for the controller of {self.outputs.env}: {self._tunnel_error or error}")
                    has_complained = True
            await asyncio.sleep(0.2)

    async def _is_serving(self, address: str) -> bool:
        try:
            opening = asyncio.open_connection(*split_address(await self.reach(address)), ssl=self.context)
            _, writer = await asyncio.wait_for(opening, CONNECT_SECONDS)
        except (OSError, asyncio.TimeoutError):
            return False
        writer.close()
        return True

    async def _can_dial(self, address: str) -> bool:
        choice = os.environ.get(TUNNEL_VARIABLE)
        if self.outputs.kubernetes is None or choice in ("always", "never"):
            return self.outputs.kubernetes is None or choice == "never"
        # In a pod, slow DNS is no reason to go round by the API server.
        if "KUBERNETES_SERVICE_HOST" in os.environ:
            return True
        try:
            lookup = asyncio.get_running_loop().getaddrinfo(*split_address(address))
            await asyncio.wait_for(lookup, _RESOLVE_SECONDS)
        except (OSError, asyncio.TimeoutError):
            return False
        return True

    @property
    def _tunnel_error(self) -> str:
        return self._tunnels.last_error if self._tunnels else ""

    def _unreachable(self, error: Exception, *, was_turned_away: bool = False) -> Exception:
        env = self.outputs.env
        if isinstance(error, ssl.SSLError) or was_turned_away:
            return ConnectError(
                f"The stack {env!r} and these outputs do not trust each other ({error}). "
                f"If the certificates have expired, run `daskstack up {env}`; then fetch the outputs again."
            )
        if self.outputs.target == "local":
            return StackNotUpError(
                f"The stack {env!r} is not running, as after a reboot. Run `daskstack up {env}`."
            )
        failure = f"Cannot reach the controller of {env!r} at {self.outputs.controller}"
        if self._tunnel_error:
            return ConnectError(f"{failure}. {self._tunnel_error}")
        return ConnectError(
            f"{failure}: {str(error) or 'no answer'}. "
            "Check that the stack is up in this cluster and, in a pod, its allow_namespaces."
        )
