"""The commands that look at a running stack, or scale it."""

import asyncio
import json
import time
from pathlib import Path
from typing import Annotated, Any

import typer
from rich import box
from rich.table import Table

from daskstack.cli.terminal import Env, Json, StackName, Yes, count, out, print_json, progress
from daskstack.errors import DaskStackError, ScaleError, printable
from daskstack.files import write_private
from daskstack.runtime.access import Access
from daskstack.runtime.outputs import Outputs, choose_stack, find_stacks

_FIGURES = {
    "wanted": "wanted",
    "starting": "starting",
    "running": "running",
    "draining": "draining",
    "waiting_tasks": "tasks waiting",
}
_OPERATOR = "daskstack scale"


def outputs(
    env: Env,
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write them here, keys included.")
    ] = None,
    as_json: Json = False,
    stack: StackName = None,
) -> None:
    """Show the stack's outputs, or write the file that a job needs."""
    found = choose_stack(find_stacks(env), None, stack)
    if output:
        try:
            write_private(output, json.dumps(found.document, indent=2).encode())
        except OSError as error:
            raise DaskStackError(f"Cannot write {output}: {error.strerror}.") from None
        progress.print(f"Wrote {output}. It holds a key to the stack, so keep it secret.")
    elif as_json:
        print_json(found.redacted())
    else:
        table = Table("model", "scheduler", "groups", box=box.SIMPLE_HEAD, pad_edge=False)
        for name, model in found.document["models"].items():
            table.add_row(name, model["address"], ", ".join(model["groups"]))
        out.print(f"{found.env} on {found.target}, controller at {found.controller}", table)


def status(env: Env, as_json: Json = False, stack: StackName = None) -> None:
    """Show every model and its workers. Wakes none."""
    found = choose_stack(find_stacks(env), None, stack)
    models = asyncio.run(_ask_status(found))
    if as_json:
        print_json({"env": found.env, "target": found.target, "models": models})
        return
    table = Table("model", "state", "group", box=box.SIMPLE_HEAD, pad_edge=False)
    for title in _FIGURES.values():
        table.add_column(title, justify="right")
    table.add_column("reason")
    for name, model in models.items():
        lead = [name, model["state"]]
        for group, state in model["groups"].items():
            figures = (str(state[key]) for key in _FIGURES)
            table.add_row(*lead, group, *figures, printable(state["reason"] or model["reason"]))
            lead = ["", ""]
    out.print(table)


async def _ask_status(found: Outputs) -> dict[str, Any]:
    access = Access(found)
    try:
        return dict((await access.ask({"op": "status"}))["models"])
    finally:
        await access.close()


def scale(
    env: Env,
    model: Annotated[str, typer.Argument(metavar="MODEL")],
    workers: Annotated[int | None, typer.Argument(metavar="[WORKERS]", min=0)] = None,
    group: Annotated[
        str | None, typer.Option("--group", "-g", help="By default, the model's default group.")
    ] = None,
    cores: Annotated[float | None, typer.Option(help="Enough workers for this many cores.")] = None,
    memory: Annotated[str | None, typer.Option(help="Enough workers for this much memory.")] = None,
    gpus: Annotated[int | None, typer.Option(help="Enough workers for this many GPUs.")] = None,
    duration: Annotated[str, typer.Option("--for", help="How long it holds; 0 ends it now.")] = "1h",
    yes: Yes = False,
    stack: StackName = None,
) -> None:
    """Hold a group at a size for a while. After that it follows its demand again."""
    from daskstack.runtime import sizing
    from daskstack.runtime.control import control
    from daskstack.spec.units import parse_seconds

    try:
        seconds = parse_seconds(duration)
    except ValueError as error:
        raise ScaleError(f"--for: {error}") from None
    if seconds == float("inf"):
        raise ScaleError(
            "--for needs an end. To keep workers for good, set the group's min in the stack file."
        )
    if seconds and all(amount is None for amount in (workers, cores, memory, gpus)):
        raise ScaleError("Say how much: a number of workers, or --cores, --memory or --gpus.")

    async def hold() -> tuple[str, int]:
        async with control(choose_stack(find_stacks(env), model, stack), model) as scheduler:
            shapes = sizing.read_shapes(await scheduler.daskstack_groups())
            shape = sizing.pick_group(shapes, group, needs_gpus=gpus is not None)
            size = sizing.workers_for(shape, workers, cores, memory, gpus) or 0
            sizing.check_range(shape, size, size)
            await scheduler.daskstack_hold(
                owner=_OPERATOR, group=shape.name, floor=size, ceiling=size, seconds=seconds
            )
            return shape.name, size

    name, size = asyncio.run(hold())
    until = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(time.time() + seconds))
    outcome = f"is held at {count(size, 'worker')} until {until}" if seconds else "follows its demand again"
    out.print(f"{model}/{name} {outcome}.")
