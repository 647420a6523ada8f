"""Starting a job: checking the request, storing its files, and handing it to the runner."""

import asyncio
import base64
import functools
import logging
import weakref
from collections.abc import AsyncIterator, Mapping
from dataclasses import replace

from daskstack.controller.jobs.book import Book, Entry
from daskstack.controller.jobs.files import Source, UnavailableError, digests_of
from daskstack.controller.jobs.runner import RefusedError, Runner
from daskstack.controller.model import Model
from daskstack.protocol import job_requests as requests
from daskstack.protocol.channel import Channel
from daskstack.protocol.job_records import (
    MOST_UNFINISHED,
    JobRecord,
    JobSpec,
    is_job_id,
    spec_problem,
)

logger = logging.getLogger(__name__)

FILES_GONE = "The script and the code of {} are no longer kept. Start it anew with `daskstack run`."
_PART_SECONDS = 30


async def upload(channel: Channel, digest: str) -> AsyncIterator[bytes]:
    await channel.send(requests.NeedFile(digest))
    while True:
        part = await asyncio.wait_for(channel.receive(requests.FilePart), _PART_SECONDS)
        try:
            content = base64.b64decode(part.base64, validate=True)
        except ValueError:
            content = None
        if content is None or not (content or part.is_last):
            raise RefusedError("A part of the job's files is empty, or is not Base64.")
        yield content
        if part.is_last:
            return


class Starts:
    def __init__(self, book: Book, runner: Runner) -> None:
        self._book, self._runner = book, runner
        self.models: Mapping[str, Model] = {}
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._launching = 0

    async def retry(self, earlier: Entry, request: requests.RetryJob) -> JobRecord:
        # Not a run of its schedule, which would count against `concurrency`.
        spec = earlier.record.spec
        spec = replace(
            spec, name=spec.name or spec.schedule, user=request.user, schedule="", retry_of=request.of
        )
        try:
            record = await self.start(
                request.id, spec, functools.partial(self._book.borrow, earlier), request.local
            )
        except UnavailableError:
            raise RefusedError(FILES_GONE.format(request.of)) from None
        return record

    def has_model(self, spec: JobSpec) -> bool:
        return spec.model in self.models and self.models[spec.model].declared is not None

    async def start(
        self, job: str, spec: JobSpec, source: Source, local: requests.LocalSetting | None
    ) -> JobRecord:
        """The runner has the job before the book does, and a new controller records what its runner has."""
        async with self._locks.setdefault(job, asyncio.Lock()):
            if job not in self._book.entries:
                self._check(job, spec)
                self._launching += 1
                try:
                    await self._launch(job, spec, source, local)
                finally:
                    self._launching -= 1
            await self._book.save()
        return self._book.entries[job].record

    def _check(self, job: str, spec: JobSpec) -> None:
        if not is_job_id(job):
            raise RefusedError(
                f"{job!r:.80} cannot be a job's id. Use lower-case letters, digits and hyphens."
            )
        if problem := spec_problem(spec):
            raise RefusedError(problem)
        if not self.has_model(spec):
            raise RefusedError(f"The stack no longer has the model {spec.model!r}, so the job cannot run.")
        if self._book.unfinished + self._launching >= MOST_UNFINISHED:
            raise RefusedError(
                f"The stack has {MOST_UNFINISHED} unfinished jobs, which is its limit. "
                "Wait for some, or end some with `daskstack job cancel`."
            )

    async def _launch(
        self, job: str, spec: JobSpec, source: Source, local: requests.LocalSetting | None
    ) -> None:
        files = self._book.files
        with files.held(digests_of(spec)):
            await files.ensure(spec, source)
            try:
                await self._runner.launch(job, spec, files.items(spec), local)
            except OSError as error:
                logger.warning("Cannot start the job %s: %s", job, error)
                raise
            self._book.notice(job)
        if job not in self._book.entries:
            raise RefusedError(
                f"The id {job} is taken by something that is not this stack's. Start the job again."
            )
