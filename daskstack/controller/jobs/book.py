"""The records of jobs: keeping each in step with its runner, and letting old ones go."""

import asyncio
import contextlib
import functools
import logging
import time
from collections.abc import AsyncIterator, Iterable
from dataclasses import dataclass, field, replace
from typing import NoReturn

from daskstack.controller.jobs import lines, outcomes
from daskstack.controller.jobs.files import Files, UnavailableError, digests_of
from daskstack.controller.jobs.runner import RefusedError, Runner
from daskstack.controller.journal import Journal
from daskstack.controller.store import Store
from daskstack.loops import cancel, supervise
from daskstack.protocol.job_records import (
    MOST_RECORDS,
    MOST_WHOLE_LOGS,
    RECORD_SECONDS,
    WHOLE_LOG_SECONDS,
    JobRecord,
)

logger = logging.getLogger(__name__)

SHELF = "job-records"
# The largest entry has about 34 kB: its spec, the reasons of its attempts, and its tail.
PER_PAGE = 25
_TIDY_SECONDS = 60
_LEAST_BETWEEN_TIDYING_SECONDS = 2
_RETRY_SECONDS = 1


@dataclass(frozen=True)
class Entry:
    # Without its log, which is packed in `tail`.
    record: JobRecord
    tail: str = ""
    cancelled_by: str = ""
    # See `Runner.origins`.
    origins: list[str] = field(default_factory=list)
    # Whether its runner may still have something of it.
    has_remains: bool = False


def beyond(finished: Iterable[JobRecord], most: int, seconds: float, now: float) -> list[JobRecord]:
    """Those that ended too long ago, or are not among the `most` that ended last."""
    latest_first = sorted(finished, key=lambda one: one.ended or one.created)[::-1]
    return [
        one
        for rank, one in enumerate(latest_first)
        if rank >= most or now - (one.ended or one.created) > seconds
    ]


class Book:
    def __init__(self, store: Store, runner: Runner) -> None:
        self._runner = runner
        self.entries = Journal(store, SHELF, Entry, PER_PAGE)
        self.files = Files(store, self._files_in_use)
        # For each unfinished job, the task that keeps its record, and what wakes that task.
        self._keepers: dict[str, tuple[asyncio.Task[None], asyncio.Event]] = {}
        self._listeners: dict[str, set[asyncio.Event]] = {}
        self._needs_tidying = asyncio.Event()

    @property
    def unfinished(self) -> int:
        return len(self._keepers)

    async def open(self) -> None:
        await self.entries.load()
        await self.files.index.load()
        await self._runner.start()
        for job, entry in self.entries.items():
            if not entry.record.is_finished:
                self._keep(job)
        for job in self._runner.jobs():
            self.notice(job)
        self._runner.on_change = self.notice

    async def close(self) -> None:
        await cancel(*(task for task, _ in self._keepers.values()))
        await self.save()

    async def save(self) -> None:
        await self.entries.save()
        await self.files.index.save()

    def notice(self, job: str) -> None:
        """Look at a job again, or record it for the first time."""
        if job in self._keepers:
            self._keepers[job][1].set()
        elif job not in self.entries and (record := self._runner.describe(job)):
            self.entries[job] = Entry(record, origins=self._runner.origins(job), has_remains=True)
            self._keep(job)

    async def cancel(self, job: str, user: str) -> None:
        entry = self.entries[job]
        if not (entry.record.is_finished or entry.cancelled_by):
            self.entries[job] = replace(entry, cancelled_by=outcomes.clipped(user) or "somebody")
            self.notice(job)

    async def changed(self, job: str, seen: JobRecord, seconds: float | None = None) -> JobRecord:
        """The job's record once it is no longer the one `seen`, or after that many seconds."""
        if (entry := self.entries.get(job)) and entry.record == seen:
            event, listeners = asyncio.Event(), self._listeners.setdefault(job, set())
            listeners.add(event)
            try:
                await _wait(event, seconds)
            finally:
                listeners.discard(event)
                if not listeners:
                    del self._listeners[job]
        return self.entries[job].record if job in self.entries else seen

    async def with_log(self, record: JobRecord) -> JobRecord:
        entry = self.entries.get(record.id)
        tail = lines.unpack_tail(entry.tail if entry else "")
        for position, attempt in enumerate(record.attempts):
            if attempt.started is not None and attempt.ended is None:
                with contextlib.suppress(OSError):
                    tail[position] = await self._runner.end_of_log(record.id, attempt)
                    tail = lines.unpack_tail(lines.pack_tail(tail))
        return replace(record, log=lines.for_users(line for batch in tail.values() for line in batch.lines))

    async def borrow(self, entry: Entry, digest: str) -> AsyncIterator[bytes]:
        """A file of a job that somebody else made, such as a CronJob."""
        is_script = digest == entry.record.spec.script_digest
        for origin in (entry.origins[:1] if is_script else entry.origins[1:]) or [""]:
            if not origin or (content := await self._runner.read_origin(origin)) is None:
                raise UnavailableError(f"The files of {entry.record.id} have gone.")
            yield content

    async def keep_tidy(self) -> NoReturn:
        while True:
            self._needs_tidying.clear()
            try:
                await self.tidy(time.time())
            except OSError as error:
                logger.warning("Cannot remove what old jobs have left, will retry: %s", error)
            await asyncio.sleep(_LEAST_BETWEEN_TIDYING_SECONDS)
            await _wait(self._needs_tidying, _TIDY_SECONDS)

    async def tidy(self, now: float) -> None:
        finished = [one.record for one in self.entries.values() if one.record.is_finished]
        # First, since a runner is the only other place that knows how a job ended.
        await self.entries.save()
        old = {one.id for one in beyond(finished, MOST_WHOLE_LOGS, WHOLE_LOG_SECONDS, now)}
        for record in finished:
            if not self.entries[record.id].has_remains:
                continue
            if record.id in old:
                await self._runner.discard(record)
                self.entries[record.id] = replace(self.entries[record.id], has_remains=False)
            else:
                await self._runner.release(record.id)
        # One that its runner still lists would be recorded anew.
        listed = set(self._runner.jobs())
        for record in beyond(finished, MOST_RECORDS, RECORD_SECONDS, now):
            if record.id not in listed:
                del self.entries[record.id]
        await self.files.keep_only(
            {one for entry in self.entries.values() for one in digests_of(entry.record.spec)}
        )
        await self.save()

    def _files_in_use(self) -> set[str]:
        return {digest for job in self._keepers for digest in digests_of(self.entries[job].record.spec)}

    def _keep(self, job: str) -> None:
        woken = asyncio.Event()
        self._keepers[job] = supervise(f"The record of {job}", lambda: self._follow(job, woken)), woken

    async def _follow(self, job: str, woken: asyncio.Event) -> None:
        is_stopped = False
        if (entry := self.entries[job]).origins:
            # For a retry after an `up` has replaced them. If this fails, a retry tries again.
            with contextlib.suppress(OSError, RefusedError):
                await self.files.ensure(entry.record.spec, functools.partial(self.borrow, entry))
        while True:
            woken.clear()
            try:
                if self.entries[job].cancelled_by and not is_stopped:
                    # Stored first, so that a new controller knows why the job went.
                    await self.entries.save()
                    await self._runner.stop(job)
                    is_stopped = True
                if not self.entries[job].record.is_finished:
                    await self._update(job, is_stopped=is_stopped)
                if self.entries[job].record.is_finished:
                    await self.entries.save()
                    await self._runner.release(job)
                    break
            except OSError as error:
                logger.warning("Cannot keep up with the job %s, will retry: %s", job, error)
                await asyncio.sleep(_RETRY_SECONDS)
            else:
                await _wait(woken, self._runner.POLL_SECONDS)
        del self._keepers[job]
        self._needs_tidying.set()

    async def _update(self, job: str, *, is_stopped: bool) -> None:
        entry = self.entries[job]
        before, tail = entry.record, entry.tail
        record = self._runner.observe(before, time.time())
        if is_stopped:
            record = outcomes.with_cancel(before, record, entry.cancelled_by)
        if record == before:
            return
        over = {position for position, one in enumerate(before.attempts) if one.ended is not None}
        for position, attempt in enumerate(record.attempts):
            if attempt.ended is not None and position not in over:
                end = await self._runner.end_of_log(job, attempt)
                tail = lines.pack_tail(lines.unpack_tail(tail) | {position: end})
        self.entries[job] = replace(self.entries[job], record=record, tail=tail)
        for listener in self._listeners.get(job, ()):
            listener.set()
        if record.is_finished:
            logger.info("The job %s has ended: %s", job, record.state)


async def _wait(event: asyncio.Event, seconds: float | None) -> None:
    """Not with `wait_for`, which before Python 3.12 can lose a cancellation."""
    timer = None if seconds is None else asyncio.get_running_loop().call_later(seconds, event.set)
    try:
        await event.wait()
    finally:
        if timer:
            timer.cancel()
