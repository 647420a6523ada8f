"""`daskstack scale`: holding a group at a size from a shell."""

import asyncio
import time
from typing import Annotated

import typer

from daskstack.cli.terminal import Env, Model, StackName, Yes, out
from daskstack.errors import ScaleError, count
from daskstack.protocol.client_scheduler import Scale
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
    from daskstack.runtime.transport.scheduler_client import woken_scheduler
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

    async def request() -> tuple[str, int]:
        async with woken_scheduler(choose_stack(find_stacks(env), model, stack), model) as scheduler:
            shapes = {name: one.shape for name, one in (await scheduler.hello()).groups.items()}
            shape = worker_counts.pick_group(shapes, group, needs_gpus=gpus is not None)
            size = worker_counts.workers_for(shape, workers, cores, memory, gpus) or 0
            worker_counts.check_range(shape, size, size)
            await scheduler.ask(Scale(_OPERATOR, shape.name, size, size, seconds))
            return shape.name, size

    name, size = asyncio.run(request())
    until = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(time.time() + seconds))
    outcome = f"is held at {count(size, 'worker')} until {until}" if seconds else "follows its demand again"
    out.print(f"{model}/{name} {outcome}.")
