"""`daskstack job show|wait|cancel|retry|start`."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Annotated, TypeVar

import typer

from daskstack.cli import TIMED_OUT
from daskstack.cli.jobs_view import describe
from daskstack.cli.terminal import (
    Env,
    Json,
    StackName,
    Yes,
    confirm,
    out,
    print_json,
    progress,
    read_flag,
    require_consent,
    tell,
)
from daskstack.errors import JobTimeoutError, printable
from daskstack.protocol.job_records import JobRecord
from daskstack.protocol.outputs import Outputs
from daskstack.runtime.jobs import following, options, records
from daskstack.runtime.jobs.client import JobClient, clients_of, locate, owner_of
from daskstack.runtime.transport.discovery import find_stacks, named_stacks

T = TypeVar("T")
Id = Annotated[str, typer.Argument(metavar="ID", help="As `daskstack jobs` lists it.")]

app = typer.Typer(
    help="Show, wait for, cancel or retry one job, or start a schedule's.", no_args_is_help=True
)


def _with_job(stacks: list[Outputs], job: str, act: Callable[[JobClient, JobRecord], Awaitable[T]]) -> T:
    async def find_and_act() -> T:
        async with clients_of(stacks) as clients:
            return await act(*await locate(clients, job))

    return asyncio.run(find_and_act())


async def _look(client: JobClient, job: JobRecord) -> tuple[Outputs, JobRecord]:
    return client.outputs, job


@app.command()
def show(env: Env, job: Id, as_json: Json = False, stack: StackName = None) -> None:
    """Show a job's record, with its attempts and the end of its log."""
    found, record = _with_job(named_stacks(find_stacks(env), stack), job, _look)
    if as_json:
        print_json(records.document(record, found.name, with_log=True))
    else:
        for line in describe(record, time.time()):
            out.print(line)


@app.command()
def wait(
    env: Env,
    job: Id,
    timeout: Annotated[str | None, typer.Option(help="Give up after this long, with status 124.")] = None,
    stack: StackName = None,
) -> None:
    """Wait for a job's end, and exit with its status. Ctrl-C leaves the job running."""
    seconds = read_flag("--timeout", options.read_wait, timeout)
    stacks = named_stacks(find_stacks(env), stack)
    try:
        record = _with_job(stacks, job, lambda client, one: following.wait(client, one, seconds, tell))
    except JobTimeoutError as error:
        progress.print(str(error))
        raise typer.Exit(TIMED_OUT) from None
    except KeyboardInterrupt:
        progress.print(printable(f"The job goes on. `daskstack job cancel {env} {job}` ends it."))
        raise
    progress.print(printable(records.outcome(record)))
    raise typer.Exit(records.exit_status(record))


@app.command()
def cancel(env: Env, job: Id, yes: Yes = False, stack: StackName = None) -> None:
    """End a job, with no further attempt. Returns once it has ended."""
    found, record = _with_job(named_stacks(find_stacks(env), stack), job, _look)
    if not record.is_finished:
        records.refuse_client(record, records.NO_CANCEL)
        require_consent(yes, "job cancel")
        if not yes:
            about = f"{records.name_of(record)} on {record.spec.model}, by {record.spec.user or 'a schedule'}"
            confirm(printable(f"Cancel {record.id} ({about})?"))
        record = _with_job([found], job, lambda client, one: client.cancel(one.id))
        if record.state == "cancelled":
            out.print(f"{record.id} is cancelled.")
            return
    out.print(printable(f"There is nothing to cancel: {records.outcome(record)}"))


@app.command()
def retry(env: Env, job: Id, as_json: Json = False, stack: StackName = None) -> None:
    """Start a new job with the same script, arguments and code, whatever has been edited since."""
    from daskstack.runtime.jobs.submission import repeat_job

    async def repeat(client: JobClient, record: JobRecord) -> JobRecord:
        records.check_retry(record)
        return await following.start(client, repeat_job(client.outputs, record.id), tell)

    _announce(env, _with_job(named_stacks(find_stacks(env), stack), job, repeat), as_json)


@app.command()
def start(
    env: Env,
    schedule: Annotated[str, typer.Argument(metavar="SCHEDULE", help="Its name in the stack file.")],
    as_json: Json = False,
    stack: StackName = None,
) -> None:
    """Start a run of a schedule now, with the code of the last `up`. Its other runs keep their times."""
    from daskstack.runtime.jobs.submission import scheduled_job

    async def begin() -> JobRecord:
        async with clients_of(named_stacks(find_stacks(env), stack)) as clients:
            return await following.start(await owner_of(clients, schedule), scheduled_job(schedule), tell)

    _announce(env, asyncio.run(begin()), as_json)


def _announce(env: str, new: JobRecord, as_json: bool) -> None:
    if as_json:
        print_json({"id": new.id}, one_line=True)
    else:
        print(new.id, flush=True)
    progress.print(f"Started {new.id}. Follow it with `daskstack logs {env} --job {new.id} -f`.")
