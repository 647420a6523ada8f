"""`daskstack run`: a script, in a model's own image."""

import asyncio
import signal
from pathlib import Path
from typing import Annotated

import typer

from daskstack.cli import INTERRUPTED
from daskstack.cli.terminal import Env, Model, StackName, progress, read_flag
from daskstack.operations.backend import Job
from daskstack.operations.backends import backend_for
from daskstack.protocol.outputs import Outputs
from daskstack.runtime.transport.controller_client import ask_status
from daskstack.runtime.transport.discovery import choose_stack, find_stacks, unknown_model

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
    code: Annotated[
        list[Path] | None,
        typer.Option(help="Send just this package, module or folder, and not all your own. May be repeated."),
    ] = None,
    no_code: Annotated[bool, typer.Option("--no-code", help="Send only the script.")] = False,
    stack: StackName = None,
) -> None:
    """Run a script in a model's image, where `daskstack.connect()` needs no arguments."""
    from daskstack.runtime.job_code import code_for
    from daskstack.spec.quantities import parse_cores, parse_memory

    cores, size = read_flag("--cpu", parse_cores, cpu), read_flag("--memory", parse_memory, memory)
    if code and no_code:
        raise typer.BadParameter("it contradicts --no-code. Keep one.", param_hint="'--code'")
    found = choose_stack(find_stacks(env), model, stack)
    if model not in found.models and model not in (known := ask_status(found).models):
        raise unknown_model(found.env, model, list(known))
    sent = code_for(found, model, code or not no_code, script=script.resolve())
    job = Job(model, script.resolve(), arguments or [], cores, size, detach, sent)
    raise typer.Exit(asyncio.run(_run(found, job)))


async def _run(found: Outputs, job: Job) -> int:
    running = asyncio.create_task(backend_for(found).run_job(job, progress.print))
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        asyncio.get_running_loop().add_signal_handler(number, running.cancel)
    try:
        return await running
    except asyncio.CancelledError:
        return INTERRUPTED
