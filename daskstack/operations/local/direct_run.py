"""`run` on a stack of an earlier release: a process with the Python and variables of a model's scheduler."""

import asyncio
import secrets
import shutil
import sys
from pathlib import Path

from daskstack.errors import StackNotUpError
from daskstack.host.processes import Process
from daskstack.host.stack_folder import Recipe, StackFolder, inherited_variables, read_recipes
from daskstack.operations.backend import DirectJob, Tell
from daskstack.protocol import constants
from daskstack.protocol.job_records import GRACE_SECONDS
from daskstack.protocol.units import Declaration, UnitKind

_POLL_SECONDS = 0.05


async def run(folder: StackFolder, job: DirectJob, tell: Tell) -> int:
    (unit, recipe), name = _scheduler_of(folder, job.model), f"job-{secrets.token_hex(3)}"
    log = folder.log(unit, name)
    command = [
        recipe.command[0],
        recipe.environment[constants.CODE_VARIABLE],
        "job",
        str(job.script),
        *job.arguments,
    ]
    variables, scratch = inherited_variables() | recipe.environment, folder.scratch / name
    if job.code.manifest.digest:
        scratch.mkdir(parents=True)
        (scratch / constants.JOB_CODE_PART).write_bytes(job.code.archive())
        variables[constants.JOB_CODE_VARIABLE] = str(scratch)
    # Recorded like the stack's other processes, so that `destroy` ends it too.
    process = Process.start(
        folder.run / name,
        command,
        variables,
        str(Path.cwd()),
        log,
        notes={},
    )
    if job.detach:
        tell(f"Started {name}. Its output is in {log}, and in `daskstack logs`.")
        return 0
    try:
        with log.open("rb") as output:
            while True:
                is_running = process.is_running()
                sys.stdout.buffer.write(output.read())
                sys.stdout.flush()
                if not is_running:
                    break
                await asyncio.sleep(_POLL_SECONDS)
    finally:
        process.stop(GRACE_SECONDS)
        log.unlink(missing_ok=True)
        shutil.rmtree(scratch, ignore_errors=True)
    assert process.child is not None
    return process.child.returncode


def _scheduler_of(folder: StackFolder, model: str) -> tuple[str, Recipe]:
    for name, recipe in read_recipes(folder.units).items():
        declaration = Declaration.from_json(recipe.declaration)
        if declaration.kind is UnitKind.SCHEDULER and declaration.model == model:
            return name, recipe
    raise StackNotUpError(f"The files of the model {model!r} are gone. Run `daskstack up`.")
