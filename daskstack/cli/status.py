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
from daskstack.errors import DaskStackError
from daskstack.host.project import Project
from daskstack.protocol.channel import Message
from daskstack.runtime.transport.controller_client import Access
from daskstack.runtime.transport.discovery import Outputs, choose_stack, find_stacks

# Dollars an hour for one instance, by model and group. A scheduler's group is None.
Prices = dict[tuple[str, str | None], float]

_WATCH_SECONDS = 2
_WARN_DAYS = 60


def status(
    env: Env,
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it current until Ctrl-C.")] = False,
    everything: Annotated[bool, typer.Option("--all", "-a", help="Also list the groups not in use.")] = False,
    stack: StackName = None,
) -> None:
    """Show every model, its workers and why any work waits. Wakes none."""
    found = choose_stack(find_stacks(env), None, stack)
    asyncio.run(_show(found, as_json=as_json, watch=watch, everything=everything))


async def ask_models(found: Outputs) -> dict[str, Message]:
    async with contextlib.aclosing(Access(found)) as access:
        return dict((await access.ask({"op": "status"}))["models"])


async def _show(found: Outputs, *, as_json: bool, watch: bool, everything: bool) -> None:
    prices = _prices(found)
    live = Live(console=out, auto_refresh=False) if watch and not as_json and out.is_terminal else None
    async with contextlib.aclosing(Access(found)) as access:
        with live or contextlib.nullcontext():
            while True:
                report = _report(found, await access.ask({"op": "status"}), prices)
                lines = render(report, out.width, everything=everything)
                if as_json:
                    print_json(report, one_line=watch)
                elif live:
                    live.update(Group(*crop(lines, out.height - 1)), refresh=True)
                else:
                    out.print(Group(*lines), soft_wrap=False)
                if not watch:
                    return
                await asyncio.sleep(_WATCH_SECONDS)


def _report(found: Outputs, answer: Message, prices: Prices) -> Message:
    for name, model in answer["models"].items():
        for group, state in model["groups"].items():
            if (name, group) in prices:
                state["usd_per_hour"] = round(prices[name, group] * (state["running"] + state["draining"]), 4)
        if (name, None) in prices:
            workers = sum(state.get("usd_per_hour", 0) for state in model["groups"].values())
            model["usd_per_hour"] = round(workers + prices[name, None] * (model["state"] != "asleep"), 4)
    days = (found.document["tls"]["expires"] - time.time()) / 86400
    renew = f"The certificates expire in {days:.0f} days. `daskstack up {found.env}` renews them."
    return {"env": found.env, "target": found.target, "warnings": [renew] * (days < _WARN_DAYS), **answer}


def _prices(found: Outputs) -> Prices:
    """From the stack file, where there is one and the stack is on GKE."""
    if found.target != "gke":
        return {}
    from daskstack.cli.deploy import load
    from daskstack.plan.gke.cost import instance_prices

    try:
        return instance_prices(load(Project.find(), found.env)[0])
    except DaskStackError:
        return {}
