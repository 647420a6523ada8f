"""`daskstack dashboard`."""

import asyncio
import contextlib
import webbrowser
from typing import Annotated

import typer

from daskstack.cli.terminal import Env, Model, StackName, out
from daskstack.errors import DaskStackError
from daskstack.protocol.channel import split_address
from daskstack.protocol.outputs import Outputs
from daskstack.runtime.transport.controller_client import WAKE_SECONDS, ControllerClient
from daskstack.runtime.transport.discovery import choose_stack, find_stacks


def dashboard(
    env: Env,
    model: Model,
    browser: Annotated[bool, typer.Option(help="Open it in a browser.")] = True,
    stack: StackName = None,
) -> None:
    """Open a model's Dask dashboard, and keep the model awake until Ctrl-C."""
    asyncio.run(_serve_dashboard(choose_stack(find_stacks(env), model, stack), model, browser=browser))


async def _serve_dashboard(found: Outputs, model: str, *, browser: bool) -> None:
    from daskstack.runtime.transport.scheduler_client import scheduler_at

    controller = ControllerClient(found)
    async with contextlib.aclosing(controller), controller.awake(model, WAKE_SECONDS) as address:
        async with scheduler_at(controller, address) as scheduler:
            hello = await scheduler.hello()
        if "bokeh" not in hello.environments.scheduler:
            place = "this environment, or to its `local.packages`" if found.target == "local" else "its image"
            raise DaskStackError(f"The dashboard of {model} needs bokeh. Add 'bokeh>=3.1' to {place}.")
        host, port = split_address(await controller.reach(hello.http))
        link = f"http://{host}:{port}/status"
        out.print(f"The dashboard of {model} is at {link} until Ctrl-C.")
        if browser:
            await asyncio.to_thread(webbrowser.open, link)
        await asyncio.Event().wait()
