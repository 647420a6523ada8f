"""`daskstack scale`: holding a group at a size from a shell."""

import asyncio
import time
from typing import Annotated

import typer

from daskstack.cli.terminal import LARGEST_COUNT, Env, Model, StackName, Yes, out, read_flag
from daskstack.errors import ScaleError, count
from daskstack.protocol.client_scheduler import Scale
from daskstack.runtime.transport.discovery import choose_stack, find_stacks

_OPERATOR = "daskstack scale"
_MOST_BYTES = 2**64


def scale(
    env: Env,
    model: Model,
    workers: Annotated[int | None, typer.Argument(metavar="[WORKERS]", min=0, max=LARGEST_COUNT)] = None,
    group: Annotated[
        str | None, typer.Option("--group", "-g", help="By default, the model's default group.")
    ] = None,
    cores: Annotated[float | None, typer.Option(help="Enough workers for this many cores.")] = None,
    memory: Annotated[str | None, typer.Option(help="Enough workers for this much memory.")] = None,
    gpus: Annotated[
        int | None, typer.Option(min=0, max=LARGEST_COUNT, help="Enough workers for this many GPUs.")
    ] = None,
    duration: Annotated[str, typer.Option("--for", help="How long it holds; 0 ends it now.")] = "1h",
    yes: Yes = False,
    stack: StackName = None,
) -> None:
    """Hold a group at a size for a while. After that it follows its demand again."""
    from daskstack.runtime import worker_counts
    from daskstack.runtime.transport.scheduler_client import woken_scheduler

    seconds = read_flag("--for", _seconds, duration)
    cores = None if cores is None else read_flag("--cores", _cores, cores)
    size = None if memory is None else read_flag("--memory", _bytes, memory)
    if seconds and all(amount is None for amount in (workers, cores, memory, gpus)):
        raise ScaleError("Say how much: a number of workers, or --cores, --memory or --gpus.")

    async def request() -> tuple[str, int]:
        async with woken_scheduler(choose_stack(find_stacks(env), model, stack), model) as scheduler:
            shapes = {name: one.shape for name, one in (await scheduler.hello()).groups.items()}
            shape = worker_counts.pick_group(shapes, group, needs_gpus=gpus is not None)
            wanted = worker_counts.workers_for(shape, workers, cores, size, gpus) or 0
            worker_counts.check_range(shape, wanted, wanted)
            await scheduler.ask(Scale(_OPERATOR, shape.name, wanted, wanted, seconds))
            return shape.name, wanted

    name, held = asyncio.run(request())
    until = time.strftime("%Y-%m-%d %H:%M %Z", time.localtime(time.time() + seconds))
    outcome = f"is held at {count(held, 'worker')} until {until}" if seconds else "follows its demand again"
    out.print(f"{model}/{name} {outcome}.")


def _seconds(duration: str) -> float:
    from daskstack.protocol.quantities import parse_seconds

    if (seconds := parse_seconds(duration)) == float("inf"):
        raise ValueError("it needs an end. To keep workers for good, set the group's min in the stack file.")
    return seconds


def _cores(cores: float) -> float:
    # Typer's own ranges let NaN through.
    if not 0 <= cores <= LARGEST_COUNT:
        raise ValueError(f"{cores:g} is not a number of cores. Write it like 64.")
    return cores


def _bytes(memory: str) -> float:
    from daskstack.protocol.resources import read_size, shown

    if (size := read_size(memory)) is None or size > _MOST_BYTES:
        raise ValueError(f"{shown(memory)} is not an amount of memory. Write it like 1TB or 512Gi.")
    return size
