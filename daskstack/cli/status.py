"""`daskstack status`: every model and group at a glance."""

import asyncio
import contextlib
import time
from typing import Annotated, Any

import typer
from rich.console import Group, RenderableType
from rich.live import Live
from rich.table import Table
from rich.text import Text

from daskstack.cli.terminal import Env, Json, StackName, count, out, print_json
from daskstack.errors import DaskStackError, printable
from daskstack.runtime.access import Access
from daskstack.runtime.outputs import Outputs, choose_stack, find_stacks
from daskstack.runtime.project import Project
from daskstack.wire import Message

# Dollars an hour for one instance, by model and group. A scheduler's group is None.
Prices = dict[tuple[str, str | None], float]

_FIGURES = {
    "wanted": "want",
    "starting": "start",
    "running": "run",
    "draining": "drain",
    "waiting_tasks": "tasks",
}
_STYLES = {"awake": "green", "waking": "yellow"}
_WATCH_SECONDS = 2
_WARN_DAYS = 60


def status(
    env: Env,
    as_json: Json = False,
    watch: Annotated[bool, typer.Option("--watch", "-w", help="Keep it current until Ctrl-C.")] = False,
    stack: StackName = None,
) -> None:
    """Show every model, its workers and why any work waits. Wakes none."""
    asyncio.run(_show(choose_stack(find_stacks(env), None, stack), as_json=as_json, watch=watch))


async def ask_models(found: Outputs) -> dict[str, Message]:
    async with contextlib.aclosing(Access(found)) as access:
        return dict((await access.ask({"op": "status"}))["models"])


async def _show(found: Outputs, *, as_json: bool, watch: bool) -> None:
    prices = _prices(found)
    live = Live(console=out, auto_refresh=False) if watch and not as_json and out.is_terminal else None
    async with contextlib.aclosing(Access(found)) as access:
        with live or contextlib.nullcontext():
            while True:
                report = _report(found, await access.ask({"op": "status"}), prices)
                if as_json:
                    print_json(report, one_line=watch)
                elif live:
                    live.update(render(report), refresh=True)
                else:
                    out.print(render(report), soft_wrap=False)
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
    from daskstack.plan.cost import instance_prices

    try:
        return instance_prices(load(Project.find(), found.env)[0])
    except DaskStackError:
        return {}


def render(report: Message) -> RenderableType:
    """Sleeping models share one paragraph, so that those at work fit a screen."""
    models: dict[str, Any] = report["models"]
    active = {name: model for name, model in models.items() if model["state"] != "asleep"}
    costs = [model["usd_per_hour"] for model in models.values() if "usd_per_hour" in model]
    cost = f", ${sum(costs):.2f} an hour for their pods" if costs else ""
    title = (
        f"{report['env']} on {report['target']}: {len(active)} of {count(len(models), 'model')} awake{cost}"
    )
    parts: list[RenderableType] = [Text(title, "bold")]
    if active:
        parts += ["", _table(active, with_cost=bool(costs))]
    if asleep := [name for name in models if name not in active]:
        parts += ["", Text(f"asleep: {', '.join(asleep)}", "dim")]
    return Group(*parts, *(Text(f"\nwarning: {warning}", "yellow") for warning in report["warnings"]))


def _table(models: dict[str, Any], *, with_cost: bool) -> Table:
    table = Table(box=None, pad_edge=False, padding=(0, 1))
    for title in ("model", "group"):
        table.add_column(title, overflow="fold")
    for title in (*_FIGURES.values(), *["$/h"] * with_cost):
        table.add_column(title, justify="right", no_wrap=True)
    table.add_column("waiting for", overflow="fold")
    for name, model in models.items():
        lead = Text(name if model["state"] == "awake" else f"{name} (waking)", _STYLES[model["state"]])
        for group, state in model["groups"].items():
            figures = [Text(str(state[key]), "" if state[key] else "dim") for key in _FIGURES]
            figures += [Text(f"{state.get('usd_per_hour', 0):.2f}")] * with_cost
            reason = (model["reason"] if lead else "") or state["reason"]
            table.add_row(lead, Text(group), *figures, Text(printable(reason), "yellow"))
            lead = Text()
    return table
