"""Asking a controller about jobs. Every request may be sent again, so none is lost to a restart."""

import asyncio
import base64
import contextlib
import time
from collections.abc import AsyncIterator, Callable, Sequence
from typing import TypeVar

from daskstack.errors import DaskStackError, JobError, UnknownJobError, suggest
from daskstack.host.user import current_user
from daskstack.protocol.channel import Channel
from daskstack.protocol.client_controller import NO_SUCH_MODEL, Refusal
from daskstack.protocol.job_records import JobRecord
from daskstack.protocol.job_requests import (
    NO_SUCH_JOB,
    PART_BYTES,
    CancelJob,
    FilePart,
    FollowJob,
    GetJob,
    JobList,
    JobOutput,
    JobReport,
    ListJobs,
    NeedFile,
)
from daskstack.protocol.messages import WITH_JOBS, Message
from daskstack.protocol.outputs import Outputs
from daskstack.runtime.jobs.submission import Submission
from daskstack.runtime.transport.controller_client import ControllerClient
from daskstack.runtime.transport.discovery import unknown_model

T = TypeVar("T")

# After this much silence a request is sent again, since a frozen controller keeps its connections open.
_SILENCE_SECONDS = 60
_LONGEST_ID = 200


class NoJobsError(JobError):
    """The stack is of an earlier release, whose controller keeps no jobs."""


class JobClient:
    """Use it on one event loop."""

    def __init__(self, controller: ControllerClient) -> None:
        self._controller, self.outputs = controller, controller.outputs

    async def start(self, submission: Submission) -> JobRecord:
        request = submission.request

        async def talk(channel: Channel) -> JobRecord | Refusal:
            submission.may_have_started = True
            await channel.send(request)
            while isinstance(answer := await _hear(channel, NeedFile, JobReport), NeedFile):
                await _upload(channel, submission, answer.digest)
            return _record_in(answer)

        return self._accept(await self._controller.converse(talk), request)

    async def get(self, job: str) -> JobRecord:
        return await self._ask(GetJob(job[:_LONGEST_ID]))

    async def cancel(self, job: str) -> JobRecord:
        """Returns once the job has ended."""
        return await self._ask(CancelJob(job, current_user()))

    async def list(self, since: float = 0) -> JobList:
        request = ListJobs(since)
        return self._accept(await self._controller.request(request, JobList, _SILENCE_SECONDS), request)

    async def wait(
        self,
        job: str,
        on_change: Callable[[JobRecord], None],
        until: Callable[[JobRecord], bool] = lambda record: record.is_finished,
    ) -> JobRecord:
        request = GetJob(job, follow=True)

        async def talk(channel: Channel) -> JobRecord | Refusal:
            await channel.send(request)
            while isinstance(answer := _record_in(await _hear(channel, JobReport)), JobRecord):
                on_change(answer)
                if until(answer):
                    break
            return answer

        return self._accept(await self._controller.converse(talk, is_long=True), request)

    async def read(
        self,
        job: str,
        on_output: Callable[[JobOutput], None],
        on_change: Callable[[JobRecord], None] = lambda _: None,
        *,
        follow: bool,
        since: float = 0,
        cursor: str = "",
    ) -> JobRecord:
        """Passes on each line once, however often the connection breaks."""

        async def talk(channel: Channel) -> JobRecord | Refusal:
            nonlocal cursor
            await channel.send(FollowJob(job, follow, since, cursor))
            while True:
                message = await _hear(channel, JobOutput, JobReport)
                if isinstance(message, JobOutput):
                    on_output(message)
                    cursor = message.cursor
                elif isinstance(answer := _record_in(message), Refusal):
                    return answer
                else:
                    on_change(answer)
                    if answer.is_finished or not follow:
                        return answer

        return self._accept(await self._controller.converse(talk, is_long=follow), GetJob(job))

    async def _ask(self, request: GetJob | CancelJob) -> JobRecord:
        return self._accept(await self._controller.request(request, JobReport, _SILENCE_SECONDS), request).job

    def _accept(self, answer: T | Refusal, request: Message) -> T:
        if not isinstance(answer, Refusal):
            return answer
        env = self.outputs.env
        if answer.version < WITH_JOBS:
            raise NoJobsError(
                f"The stack {env!r} was deployed by an earlier daskstack, which keeps no records of jobs. "
                f"Run `daskstack up {env}`."
            )
        if answer.error == NO_SUCH_JOB:
            raise unknown_job(env, getattr(request, "of", None) or getattr(request, "id", ""), answer.known)
        if answer.error == NO_SUCH_MODEL and (spec := getattr(request, "spec", None)):
            raise unknown_model(env, spec.model, answer.known)
        is_sentence = answer.error.endswith(".")
        raise JobError(answer.error if is_sentence else f"The controller of {env!r} refused: {answer.error}.")


async def _hear(channel: Channel, *kinds: type[Message]) -> Message:
    return await asyncio.wait_for(channel.receive(*kinds, Refusal), _SILENCE_SECONDS)


def _record_in(answer: Message) -> JobRecord | Refusal:
    assert isinstance(answer, JobReport | Refusal)
    return answer.job if isinstance(answer, JobReport) else answer


async def _upload(channel: Channel, submission: Submission, digest: str) -> None:
    if digest not in submission.files:
        raise JobError("The job's script and code are no longer kept. Start it anew with `daskstack run`.")
    content = submission.files[digest]
    for start in range(0, len(content) or 1, PART_BYTES):
        submission.may_have_started = is_last = start + PART_BYTES >= len(content)
        part = FilePart(base64.b64encode(content[start : start + PART_BYTES]).decode(), is_last)
        await asyncio.wait_for(channel.send(part), _SILENCE_SECONDS)


def unknown_job(env: str, job: str, similar: Sequence[str]) -> UnknownJobError:
    hint = f"{suggest(job, similar)} " if similar else ""
    return UnknownJobError(
        f"The stack {env!r} has no job {job!r:.80}. {hint}`daskstack jobs {env}` lists those that it keeps.",
        similar,
    )


@contextlib.asynccontextmanager
async def clients_of(stacks: Sequence[Outputs]) -> AsyncIterator[Sequence[JobClient]]:
    async with contextlib.AsyncExitStack() as opened:
        yield [
            JobClient(await opened.enter_async_context(contextlib.aclosing(ControllerClient(outputs))))
            for outputs in stacks
        ]


async def locate(clients: Sequence[JobClient], job: str) -> tuple[JobClient, JobRecord]:
    """Which of an environment's stacks has a job."""
    lacking: list[JobClient] = []
    similar: list[str] = []
    failures: list[DaskStackError] = []
    for client in clients:
        try:
            return client, await client.get(job)
        except UnknownJobError as error:
            lacking.append(client)
            similar += error.similar
        except DaskStackError as error:
            failures.append(error)
    # A stack that could not be asked may well have the job.
    if failure := next((one for one in failures if not (lacking and isinstance(one, NoJobsError))), None):
        raise failure
    env = clients[0].outputs.env
    named = [one for client in lacking for one in (await client.list()).jobs if one.spec.name == job]
    if named:
        latest = max(named, key=lambda one: one.created).id
        raise UnknownJobError(f"{job!r} is a name, and not an id. The latest job of that name is {latest}.")
    raise unknown_job(env, job, similar)


async def owner_of(clients: Sequence[JobClient], schedule: str) -> JobClient:
    """Which of an environment's stacks has a schedule."""
    env = clients[0].outputs.env
    names = {client: [one.name for one in (await client.list(time.time())).schedules] for client in clients}
    owners = [client for client in clients if schedule in names[client]]
    if len(owners) > 1:
        stacks = " and ".join(client.outputs.name for client in owners)
        raise JobError(f"The stacks {stacks} each have a schedule {schedule!r}. Choose one with --stack.")
    if not owners:
        known = [name for some in names.values() for name in some]
        raise JobError(
            f"The stack {env!r} has no schedule {schedule!r:.80}. {suggest(schedule, known)} "
            f"One that is new in the stack file needs `daskstack up {env}`."
        )
    return owners[0]
