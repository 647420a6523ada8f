"""`daskstack scale`: holding a group at a size from a shell."""

import asyncio
import time
from typing import Annotated

import typer

from daskstack.cli.terminal import Env, Model, StackName, Yes, count, out
from daskstack.errors import ScaleError
from daskstack.runtime.transport.discovery import choose_stack, find_stacks

_OPERATOR = "daskstack scale"


def scale(
    env: Env,
    model: Model,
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
    from daskstack.runtime import worker_counts
    from daskstack.runtime.transport.scheduler_client import control
    from daskstack.spec.quantities import parse_seconds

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
            shapes = worker_counts.read_shapes(await scheduler.daskstack_groups())
            shape = worker_counts.pick_group(shapes, group, needs_gpus=gpus is not None)
            size = worker_counts.workers_for(shape, workers, cores, memory, gpus) or 0
            worker_counts.check_range(shape, size, size)
            await scheduler.daskstack_hold(
                owner=_OPERATOR, group=shape.name, floor=size, ceiling=size, seconds=seconds
            )
            return shape.name, size

    name, size = asyncio.run(hold())
    until = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(time.time() + seconds))
    outcome = f"is held at {count(size, 'worker')} until {until}" if seconds else "follows its demand again"
    out.print(f"{model}/{name} {outcome}.")
