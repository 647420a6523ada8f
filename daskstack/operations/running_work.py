"""Finding what runs in an environment, and ending it on purpose."""

import asyncio
import contextlib
from collections.abc import Callable

from daskstack.errors import DaskStackError, StackNotUpError
from daskstack.protocol.client_controller import StatusReport
from daskstack.protocol.outputs import Outputs
from daskstack.runtime.transport.controller_client import ControllerClient
from daskstack.runtime.transport.discovery import find_stacks

# An `up` may be what mends the controller, so it does not wait long for one.
_STATUS_SECONDS = 15


def statuses(env: str, tell: Callable[[str], None]) -> dict[str, StatusReport]:
    """By the name of the DaskStack. One that is not up, or does not answer, is left out."""

    async def ask(outputs: Outputs) -> StatusReport:
        async with contextlib.aclosing(ControllerClient(outputs, is_patient=False)) as controller:
            return await asyncio.wait_for(controller.status(), _STATUS_SECONDS)

    found = {}
    # Whatever keeps the outputs from being read, Pulumi says it best in a moment.
    with contextlib.suppress(DaskStackError):
        for outputs in find_stacks(env, from_pulumi=True):
            try:
                found[outputs.name] = asyncio.run(ask(outputs))
            except StackNotUpError:
                pass
            except (DaskStackError, asyncio.TimeoutError):
                tell(f"The controller of {outputs.name} does not answer, so its busy models cannot be named.")
    return found


def restart(outputs: Outputs, model: str | None) -> list[str]:
    """End all of a model's work, or with None all that runs on old versions. Returns the models."""

    async def ask() -> list[str]:
        async with contextlib.aclosing(ControllerClient(outputs)) as controller:
            return await controller.restart(model)

    return asyncio.run(ask())
