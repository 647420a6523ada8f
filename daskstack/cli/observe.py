"""`daskstack logs` and `daskstack dashboard`."""

import asyncio
import contextlib
import webbrowser
from typing import Annotated

import typer

from daskstack.cli.status import ask_models
from daskstack.cli.terminal import Env, Model, StackName, out, progress
from daskstack.errors import DaskStackError, printable, suggest
from daskstack.operations import logs as log_sources
from daskstack.protocol.channel import split_address
from daskstack.runtime.transport.controller_client import WAKE_SECONDS, Access
from daskstack.runtime.transport.discovery import Outputs, choose_stack, find_stacks, unknown_model


def logs(
    env: Env,
    model: Annotated[
        str | None, typer.Argument(metavar="[MODEL]", help="By default, the controller.")
    ] = None,
    group: Annotated[str | None, typer.Option("--group", "-g", help="Only this group's workers.")] = None,
    follow: Annotated[bool, typer.Option("--follow", "-f", help="Go on, also with new workers.")] = False,
    tail: Annotated[int, typer.Option(min=0, help="Earlier lines to show of each.")] = 100,
    stack: StackName = None,
) -> None:
    """Show the logs of a model's scheduler and workers, crashed ones included. Wakes none."""
    found = choose_stack(find_stacks(env), model, stack)
    if model is not None:
        # From the outputs if they will do, since the controller may be what is broken.
        declared = found.document["models"].get(model)
        models = {model: declared} if declared else asyncio.run(ask_models(found))
        if model not in models:
            raise unknown_model(found.env, model, list(models))
        if group is not None and group not in models[model]["groups"]:
            raise DaskStackError(f"{model} has no group {group!r}. {suggest(group, models[model]['groups'])}")
    elif group is not None:
        raise DaskStackError("--group needs a model.")
    seen = set()

    def show(source: str, line: str) -> None:
        seen.add(source)
        print(printable(f"{source} | {line.expandtabs()}"), flush=True)

    asyncio.run(log_sources.read(found, log_sources.Query(model, group, tail, follow), show))
    if not seen:
        progress.print("There are no logs: nothing of it is running.")


def dashboard(
    env: Env,
    model: Model,
    browser: Annotated[bool, typer.Option(help="Open it in a browser.")] = True,
    stack: StackName = None,
) -> None:
    """Open a model's Dask dashboard, and keep the model awake until Ctrl-C."""
    asyncio.run(_serve_dashboard(choose_stack(find_stacks(env), model, stack), model, browser=browser))


async def _serve_dashboard(found: Outputs, model: str, *, browser: bool) -> None:
    from daskstack.runtime.transport.scheduler_client import plain_rpc

    access = Access(found)
    async with contextlib.aclosing(access), access.awake(model, WAKE_SECONDS) as address:
        async with plain_rpc(access, address) as scheduler:
            hello = await scheduler.daskstack_hello()
        if "bokeh" not in hello["environments"]["scheduler"]:
            place = "this environment, or to its `local.packages`" if found.target == "local" else "its image"
            raise DaskStackError(f"The dashboard of {model} needs bokeh. Add 'bokeh>=3.1' to {place}.")
        host, port = split_address(await access.reach(hello["http"]))
        link = f"http://{host}:{port}/status"
        out.print(f"The dashboard of {model} is at {link} until Ctrl-C.")
        if browser:
            await asyncio.to_thread(webbrowser.open, link)
        await asyncio.Event().wait()
