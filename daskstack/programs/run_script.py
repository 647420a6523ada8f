"""What `daskstack run` starts in a model's image: wakes the model, and runs a script beside it."""

import asyncio
import os
import signal
import sys

from daskstack.errors import DaskStackError
from daskstack.protocol.constants import CODE_VARIABLE, MODEL_VARIABLE
from daskstack.runtime.transport.controller_client import WAKE_SECONDS, ControllerClient
from daskstack.runtime.transport.discovery import own_stack


def main(*script_and_arguments: str) -> None:
    try:
        sys.exit(asyncio.run(_run(*script_and_arguments)))
    except DaskStackError as error:
        sys.exit(str(error))


async def _run(*script_and_arguments: str) -> int:
    # First on the path, since the image's own daskstack may not match the stack's.
    path = os.pathsep.join(filter(None, (os.environ[CODE_VARIABLE], os.environ.get("PYTHONPATH"))))
    # Awake throughout, because a plain `Client()` would not wake it.
    async with ControllerClient(own_stack()).awake(os.environ[MODEL_VARIABLE], WAKE_SECONDS):
        variables = os.environ | {"PYTHONPATH": path}
        script = await asyncio.create_subprocess_exec(sys.executable, *script_and_arguments, env=variables)
        for number in (signal.SIGTERM, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(number, script.send_signal, number)
        status = await script.wait()
    return status if status >= 0 else 128 - status
