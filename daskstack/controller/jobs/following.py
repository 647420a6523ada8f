"""Sends one client a job's log, attempt after attempt, with its record as that changes."""

import asyncio
import contextlib
import re
from typing import NoReturn

from daskstack.controller.jobs import lines
from daskstack.controller.jobs.book import Book
from daskstack.controller.jobs.runner import RefusedError, Runner
from daskstack.loops import first_to_end
from daskstack.protocol.channel import Channel
from daskstack.protocol.job_records import JobRecord
from daskstack.protocol.job_requests import FollowJob, JobOutput, JobReport
from daskstack.protocol.stamped_lines import MICROSECONDS

# A client takes a longer silence for a frozen controller.
REMINDER_SECONDS = 20
_REOPEN_SECONDS = 0.5
# A node's clock stamps the lines, and Kubernetes rounds an attempt's end down.
_SLACK_SECONDS = 5
_LATEST_SECONDS = 10**11


class Follower:
    """Its cursor is the position of an attempt, and the stamp of the last line that was sent of it."""

    def __init__(self, book: Book, runner: Runner, channel: Channel, request: FollowJob) -> None:
        if not (cursor := re.fullmatch(r"([0-9]{1,6}):([0-9]{1,17})", request.cursor or "0:0")):
            raise RefusedError(f"{request.cursor!r:.60} is no place in a job's log.")
        self._book, self._runner, self._channel, self._job = book, runner, channel, request.id
        self._follow, self._since = request.follow, min(max(request.since, 0), _LATEST_SECONDS)
        self._position, self._stamp = int(cursor[1]), int(cursor[2])
        self._record = book.entries[request.id].record
        self._told: JobRecord | None = None

    async def run(self) -> None:
        await first_to_end(self._send_log(), self._remind())
        await self._channel.send(JobReport(await self._book.with_log(self._record)))

    async def _remind(self) -> NoReturn:
        while True:
            await asyncio.sleep(REMINDER_SECONDS)
            await self._channel.send(JobOutput([], f"{self._position}:{self._stamp}"))

    async def _report(self, record: JobRecord) -> None:
        """Only where the log has caught up, so that news of a retry follows the failed attempt's output."""
        if not record.is_finished and record != self._told:
            self._told = record
            await self._channel.send(JobReport(record))

    async def _send_log(self) -> None:
        while True:
            entry = self._book.entries.get(self._job)
            self._record = record = entry.record if entry else self._record
            if self._position >= len(record.attempts):
                if record.is_finished or not self._follow:
                    return
                await self._report(record)
                await self._book.changed(self._job, record)
            elif self._follow and record.attempts[self._position].ended is None:
                await first_to_end(self._send_live(record), self._until_attempt_changes(record))
            else:
                await self._send_rest(record)
                self._position, self._stamp = self._position + 1, 0

    async def _until_attempt_changes(self, record: JobRecord) -> None:
        attempt = record.attempts[self._position]
        while record.attempts[self._position] == attempt:
            await self._report(record)
            record = await self._book.changed(self._job, record)

    async def _send_live(self, record: JobRecord) -> NoReturn:
        while True:
            if record.attempts[self._position].started is not None:
                # What a broken stream has missed comes with the next, or with the rest.
                with contextlib.suppress(OSError):
                    await self._send_from_runner(record, follow=True)
            await asyncio.sleep(_REOPEN_SECONDS)

    async def _send_rest(self, record: JobRecord) -> None:
        attempt = record.attempts[self._position]
        if attempt.ended is not None and attempt.ended + _SLACK_SECONDS < self._since:
            return
        if attempt.started is None or await self._send_from_runner(record, follow=False):
            return
        if attempt.ended is not None and (entry := self._book.entries.get(self._job)):
            kept = lines.unpack_tail(entry.tail).get(self._position, lines.Batch([], is_cut=True))
            await self._send(kept.after(self._after))

    async def _send_from_runner(self, record: JobRecord, *, follow: bool) -> bool:
        """Whether the runner still has the log."""
        is_kept = False
        log = self._runner.log(self._job, record.attempts[self._position], self._after, follow=follow)
        async with contextlib.aclosing(log):
            async for batch in log:
                is_kept = True
                await self._send(batch)
        return is_kept

    @property
    def _after(self) -> int:
        return max(self._stamp, round(self._since * MICROSECONDS) - 1)

    async def _send(self, batch: lines.Batch) -> None:
        if batch.lines:
            # Before the send, which has written all by the time that it can be cancelled.
            self._stamp = batch.lines[-1].stamp
        if batch.lines or batch.is_cut:
            cursor = f"{self._position}:{self._stamp}"
            await self._channel.send(JobOutput(lines.for_users(batch.lines), cursor, batch.is_cut))
