"""`daskstack status`: every model and group at a glance."""

import asyncio
import contextlib
import time
from typing import Annotated

import typer
from rich.console import Group
from rich.live import Live

from daskstack.cli.status_view import crop, render
from daskstack.cli.terminal import Env, Json, StackName, out, print_json
from daskstack.operations.status import RECENT_SECONDS, Prices, StackStatus, prices_of
from daskstack.protocol.messages import WITH_JOBS
from daskstack.protocol.outputs import Outputs
from daskstack.runtime.jobs.client import JobClient
from daskstack.runtime.transport.controller_client import ControllerClient
from daskstack.runtime.transport.discovery import choose_stack, find_stacks

_WATCH_SECONDS = 2


def status(
    env: Env,
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it current until Ctrl-C.")] = False,
    everything: Annotated[bool, typer.Option("--all", "-a", help="Also list the groups not in use.")] = False,
    stack: StackName = None,
) -> None:
    """Show every model, its workers, why any work waits, and the current jobs. Wakes none."""
    found = choose_stack(find_stacks(env), None, stack)
    asyncio.run(_show(found, as_json=as_json, watch=watch, everything=everything))


async def _show(found: Outputs, *, as_json: bool, watch: bool, everything: bool) -> None:
    prices = prices_of(found)
    live = Live(console=out, auto_refresh=False) if watch and not as_json and out.is_terminal else None
    async with contextlib.aclosing(ControllerClient(found)) as controller:
        with live or contextlib.nullcontext():
            while True:
                report = await _ask(controller, prices)
                lines = render(report, out.width, everything=everything)
                if as_json:
                    print_json(report.document(), one_line=watch)
                elif live:
                    live.update(Group(*crop(lines, out.height - 1)), refresh=True)
                else:
                    out.print(Group(*lines), soft_wrap=False)
                if not watch:
                    return
                await asyncio.sleep(_WATCH_SECONDS)


async def _ask(controller: ControllerClient, prices: Prices) -> StackStatus:
    report, jobs = await controller.status(), []
    if report.version >= WITH_JOBS:
        jobs = (await JobClient(controller).list(time.time() - RECENT_SECONDS)).jobs
    return StackStatus.of(controller.outputs, report, prices, jobs)
