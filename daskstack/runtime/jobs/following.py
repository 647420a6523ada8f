"""Starting a job and waiting for it, with news on the way. `daskstack.run` and the commands share these."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator, Callable

from daskstack.errors import DaskStackError, JobTimeoutError
from daskstack.loops import cancel
from daskstack.protocol.job_records import JobRecord
from daskstack.runtime.jobs.client import JobClient
from daskstack.runtime.jobs.records import NO_WAIT, JobNews, outcome, refuse_client
from daskstack.runtime.jobs.submission import Submission
from daskstack.runtime.progress import QUIET_SECONDS
from daskstack.runtime.transport.wake_wait import REMINDER_SECONDS

Tell = Callable[[str], None]

# So that a wait of no time at all still hears of a job that has ended.
_ONE_ANSWER_SECONDS = 10


async def start(client: JobClient, submission: Submission, tell: Tell) -> JobRecord:
    """Cancelling this leaves no job behind, since the caller would never learn its id."""
    starting = asyncio.create_task(client.start(submission))
    try:
        return await asyncio.shield(starting)
    except asyncio.CancelledError:
        if submission.may_have_started:
            with contextlib.suppress(DaskStackError):
                await end(client, (await starting).id, tell)
        raise
    finally:
        await cancel(starting)


async def end(client: JobClient, job: str, tell: Tell) -> None:
    """Cancel a job after Ctrl-C, and say so if it may live on."""
    try:
        tell(outcome(await client.cancel(job)))
    except (DaskStackError, asyncio.CancelledError) as error:
        command = f"daskstack job cancel {client.outputs.env} {job}"
        tell(f"{error} The job may still run. End it with `{command}`.".lstrip())


async def wait(client: JobClient, job: JobRecord, seconds: float | None, tell: Tell) -> JobRecord:
    refuse_client(job, NO_WAIT)
    began, heard = time.monotonic(), asyncio.Event()
    async with telling(tell) as hear:

        def on_change(record: JobRecord) -> None:
            nonlocal job
            job = record
            heard.set()
            hear(record)

        waiting = asyncio.create_task(client.wait(job.id, on_change))
        try:
            await asyncio.wait([waiting], timeout=seconds)
            if not waiting.done():
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(heard.wait(), began + _ONE_ANSWER_SECONDS - time.monotonic())
            if waiting.done() or job.is_finished:
                return await waiting
        finally:
            await cancel(waiting)
    raise JobTimeoutError(f"{job.id} is still {job.state} after {seconds:g} s. It goes on.")


async def until_started(client: JobClient, job: JobRecord, tell: Tell) -> JobRecord:
    """Or until it has ended without a start. Cancelling this ends the job."""
    try:
        async with telling(tell) as hear:
            return await client.wait(job.id, hear, until=lambda one: one.state != "pending")
    except asyncio.CancelledError:
        await end(client, job.id, tell)
        raise


@contextlib.asynccontextmanager
async def telling(tell: Tell) -> AsyncIterator[Callable[[JobRecord], None]]:
    """Yields what takes a job's reports. A retry is told at once, and a wait once it has lasted a while."""
    news, latest = JobNews(), list[JobRecord]()

    def hear(job: JobRecord) -> None:
        latest[:] = [job]
        for line in news.retries(job):
            tell(line)

    async def remind() -> None:
        while True:
            await asyncio.sleep(1)
            if latest and (line := news.wait(latest[0], time.monotonic(), QUIET_SECONDS, REMINDER_SECONDS)):
                tell(line)

    reminding = asyncio.create_task(remind())
    try:
        yield hear
    finally:
        await cancel(reminding)
