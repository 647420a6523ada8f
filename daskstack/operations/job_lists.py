"""The jobs and the schedules of an environment's stacks, as one list."""

import asyncio
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from daskstack.protocol.job_records import JobRecord, Schedule
from daskstack.protocol.job_requests import JobList
from daskstack.protocol.outputs import Outputs
from daskstack.protocol.schedules import missed_run, next_run
from daskstack.runtime.jobs import records
from daskstack.runtime.jobs.client import NoJobsError, clients_of


@dataclass(frozen=True)
class JobFilter:
    model: str | None = None
    states: frozenset[str] = frozenset()
    name: str | None = None
    user: str | None = None
    # Leaves out those that ended before this.
    since: float = 0

    def takes(self, job: JobRecord) -> bool:
        return (
            self.model in (None, job.spec.model)
            and self.user in (None, job.spec.user)
            and (not self.states or job.state in self.states)
            and (self.name is None or self.name in (records.name_of(job), job.spec.schedule))
        )


class ListedJob(NamedTuple):
    stack: str
    record: JobRecord


class ListedSchedule(NamedTuple):
    stack: str
    schedule: Schedule
    # None while it is suspended.
    next_run: float | None
    last_run: JobRecord | None
    # The first time since then that has passed without a run.
    missed_run: float | None = None


@dataclass(frozen=True)
class Listing:
    # The latest first.
    jobs: list[ListedJob]
    schedules: list[ListedSchedule]

    @classmethod
    def of(cls, lists: dict[str, JobList], wanted: JobFilter, now: float) -> "Listing":
        jobs, schedules = [], []
        for stack, listed in lists.items():
            jobs += [ListedJob(stack, job) for job in reversed(listed.jobs) if wanted.takes(job)]
            last = {job.spec.schedule: job for job in listed.jobs}
            schedules += [
                ListedSchedule(stack, one, next_run(one, now), last.get(one.name), missed_run(one, now))
                for one in listed.schedules
                if wanted.model in (None, one.job.model) and wanted.name in (None, one.name)
            ]
        jobs.sort(key=lambda job: -job.record.created)
        return cls(jobs, sorted(schedules, key=lambda one: (one.next_run is None, one.next_run)))

    def latest(self, limit: int | None) -> list[ListedJob]:
        return self.jobs[:limit]

    def overview(self, rows: int) -> list[ListedJob]:
        """The latest, and any earlier job that has not ended."""
        return [job for index, job in enumerate(self.jobs) if index < rows or not job.record.is_finished]

    def documents(self, limit: int | None) -> list[dict[str, Any]]:
        due = {(one.stack, one.schedule.name): records.iso(one.next_run) for one in self.schedules}
        return [
            records.document(job, stack) | {"next_run": due.get((stack, job.spec.schedule))}
            for stack, job in self.latest(limit)
        ]

    def schedule_documents(self) -> list[dict[str, Any]]:
        return [
            {
                "name": schedule.name,
                "model": schedule.job.model,
                "cron": schedule.cron,
                "timezone": schedule.timezone,
                "suspended": schedule.suspend,
                "next_run": records.iso(due),
                "last_run": last and records.document(last, stack),
                "missed_run": records.iso(missed),
                "script": schedule.job.script,
                "arguments": schedule.job.arguments,
                "stack": stack,
            }
            for stack, schedule, due, last, missed in self.schedules
        ]


async def list_jobs(stacks: Sequence[Outputs], wanted: JobFilter, tell: Callable[[str], None]) -> Listing:
    """A stack of an earlier release is left out with a word, unless there is no other."""
    async with clients_of(stacks) as clients:
        asked = (client.list(wanted.since) for client in clients)
        answers = await asyncio.gather(*asked, return_exceptions=True)
    lists = {one.name: got for one, got in zip(stacks, answers, strict=True) if isinstance(got, JobList)}
    for outputs, answer in zip(stacks, answers, strict=True):
        if isinstance(answer, NoJobsError) and lists:
            tell(f"{outputs.name} is left out. {answer}")
        elif isinstance(answer, BaseException):
            raise answer
    return Listing.of(lists, wanted, time.time())
