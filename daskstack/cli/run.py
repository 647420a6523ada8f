"""`daskstack run`: a script, in a model's own image."""

import asyncio
import signal
from pathlib import Path
from typing import Annotated

import typer

from daskstack.cli import INTERRUPTED
from daskstack.cli.status import ask_models
from daskstack.cli.terminal import Env, Model, StackName, progress
from daskstack.errors import DaskStackError
from daskstack.operations import jobs
from daskstack.runtime.transport.discovery import Outputs, choose_stack, find_stacks, unknown_model

# Everything after the script's name is the script's own.
SETTINGS = {"allow_interspersed_args": False}


def run(
    env: Env,
    model: Model,
    script: Annotated[Path, typer.Argument(metavar="SCRIPT", exists=True, dir_okay=False)],
    arguments: Annotated[list[str] | None, typer.Argument(metavar="[ARGS]...")] = None,
    detach: Annotated[bool, typer.Option("--detach", "-d", help="Return once it has started.")] = False,
    cpu: Annotated[str, typer.Option(help="What the job's own pod requests.")] = "500m",
    memory: Annotated[str, typer.Option(help="The job's own memory.")] = "2Gi",
    stack: StackName = None,
) -> None:
    """Run a script in a model's image, where `daskstack.connect()` needs no arguments."""
    from daskstack.spec.quantities import parse_cores, parse_memory

    try:
        job = jobs.Job(
            model, script.resolve(), arguments or [], parse_cores(cpu), parse_memory(memory), detach
        )
    except ValueError as error:
        raise DaskStackError(f"--cpu or --memory: {error}") from None
    found = choose_stack(find_stacks(env), model, stack)
    raise typer.Exit(asyncio.run(_run(found, job)))


async def _run(found: Outputs, job: jobs.Job) -> int:
    if job.model not in found.models and job.model not in (known := await ask_models(found)):
        raise unknown_model(found.env, job.model, list(known))
    running = asyncio.create_task(jobs.run(found, job, progress.print))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    try:
        return await running
    except asyncio.CancelledError:
        return INTERRUPTED
