"""When schedules start their runs on `local`, through restarts, overlaps and a machine's sleep."""

import asyncio
import os
import random
from dataclasses import replace
from datetime import datetime

import pytest

from daskstack.controller.jobs.runner import RefusedError
from daskstack.controller.local.file_store import FileStore
from daskstack.controller.local.timetable import Timetable
from daskstack.protocol.job_records import JobRecord, JobSpec, Schedule
from daskstack.protocol.schedules import StartSchedule, missed_run, next_run, write_schedule

DIGEST = "0" * 64
JOB = JobSpec("ranker", "backtest.py", script_digest=DIGEST, schedule="nightly")
NOON = datetime.fromisoformat("2027-01-01T12:00+00:00").timestamp()
MINUTE, HOUR, DAY = 60, 3600, 86400


class Killed(BaseException):
    pass


class Jobs:
    """Stands for the jobs' desk. A job runs until a test ends it."""

    def __init__(self):
        self.known, self.files, self.failure, self.is_killed_next = {}, None, None, False

    def records(self):
        return list(self.known.values())

    async def submit(self, job, spec, files):
        if self.failure:
            raise self.failure
        assert job not in self.known
        self.known[job], self.files = JobRecord(job, spec, 0), files
        if self.is_killed_next:
            self.is_killed_next = False
            raise Killed
        return self.known[job]

    async def cancel(self, job, user):
        self.known[job] = replace(self.known[job], state="cancelled")

    def finish(self):
        self.known = {job: replace(one, state="succeeded") for job, one in self.known.items()}


class Stack:
    """Times are seconds after NOON, when the schedule is deployed."""

    def __init__(self, folder, loop):
        self._folder, self._run, self.jobs, self.now = folder, loop.run_until_complete, Jobs(), NOON
        (folder / DIGEST).write_text("print(1)")
        self.restart()

    def restart(self):
        self.timetable = Timetable(
            self._folder, FileStore(self._folder / "store"), self.jobs, lambda: self.now
        )
        self._run(self.timetable.start({}))

    def up(self, cron, file="dev-nightly-cron", **keys):
        path = self._folder / f"{file}.json"
        path.write_text(write_schedule(Schedule("nightly", JOB, cron, **keys)))
        os.utime(path, (self.now, self.now))

    def at(self, seconds):
        """The times of all the runs so far."""
        self.now = NOON + seconds
        self._run(self.timetable.step())
        return [int(job.rpartition("-")[2]) * 60 - NOON for job in self.jobs.known if job.startswith("dev")]

    def listed(self):
        (schedule,) = self.jobs.schedules()
        times = next_run(schedule, self.now), missed_run(schedule, self.now)
        return tuple(one and one - NOON for one in times)

    def start_now(self, job, name="nightly"):
        answers = []

        class Channel:
            async def send(self, message):
                answers.append(message)

        self._run(self.timetable.answer(Channel(), StartSchedule(job, name, "ada")))
        return answers[0]


@pytest.fixture
def stack(tmp_path):
    loop = asyncio.new_event_loop()
    yield Stack(tmp_path, loop)
    loop.close()


def test_a_run_starts_once_at_its_time_in_its_zone(stack):
    stack.up("0 21,22 * * *", timezone="Asia/Tokyo")
    assert stack.at(HOUR - 1) == [] and stack.listed() == (HOUR, None)
    assert stack.at(HOUR) == [HOUR]
    assert stack.jobs.files == {DIGEST: b"print(1)"}
    stack.jobs.finish()
    assert stack.at(HOUR + 30) == [HOUR] and stack.listed() == (DAY, None)


def test_of_the_times_that_a_sleep_passes_only_the_last_runs(stack):
    stack.up("*/10 * * * *")
    assert stack.at(45 * MINUTE) == [40 * MINUTE]


def test_a_run_past_its_deadline_is_skipped_and_told_of(stack, caplog):
    stack.up("0 13 * * *")
    assert stack.at(2 * HOUR + 1) == stack.at(3 * HOUR) == []
    assert stack.listed() == (DAY + HOUR, HOUR)
    assert caplog.messages == ["nightly has missed its run of 2027-01-01 13:00 UTC"]
    assert stack.at(DAY + HOUR) == [DAY + HOUR] and stack.listed() == (2 * DAY + HOUR, None)


@pytest.mark.parametrize(
    ("concurrency", "states"),
    [("Forbid", ["pending"]), ("Allow", ["pending", "pending"]), ("Replace", ["cancelled", "pending"])],
)
def test_an_overlap_follows_the_schedules_rule(stack, concurrency, states):
    stack.up("0 * * * *", concurrency=concurrency)
    stack.at(HOUR), stack.at(2 * HOUR)
    assert [one.state for one in stack.jobs.records()] == states


@pytest.mark.parametrize(("ends", "runs"), [(9, [HOUR, 2 * HOUR]), (11, [HOUR])])
def test_a_run_waits_for_the_last_until_its_deadline(stack, ends, runs):
    stack.up("0 * * * *", starting_deadline=10 * MINUTE)
    stack.at(HOUR), stack.at(2 * HOUR), stack.jobs.finish()
    assert stack.at(2 * HOUR + ends * MINUTE) == runs


def test_an_up_keeps_the_count_and_suspend_holds_it(stack):
    stack.up("@every 90m", suspend=True)
    assert stack.at(100 * MINUTE) == [] and stack.listed() == (None, None)
    stack.up("@every 90m")
    assert stack.at(101 * MINUTE) == [90 * MINUTE] and stack.listed() == (180 * MINUTE, None)


def test_a_short_interval_starts_one_run_in_a_minute(stack):
    stack.up("@every 20s", concurrency="Allow")
    assert [stack.at(seconds) for seconds in (19, 20, 40, 60)] == [[], [0], [0], [0, MINUTE]]


@pytest.mark.parametrize("failure", [RefusedError("It has too many jobs."), OSError("the disk is full")])
def test_a_run_that_cannot_start_is_tried_again_and_told_of_once(stack, failure, caplog):
    stack.up("0 13 * * *")
    stack.jobs.failure = failure
    assert stack.at(HOUR) == stack.at(HOUR + 1) == []
    assert caplog.messages == [f"Cannot start a run of nightly, will retry: {failure}"]
    stack.jobs.failure = None
    assert stack.at(HOUR + 2) == [HOUR]


def test_a_damaged_file_holds_up_no_other_schedule(stack, tmp_path, caplog):
    stack.up("0 13 * * *")
    stack.up("0 13 * * *", "a-zone", timezone="Mars/Olympus")
    (tmp_path / "a-later.json").write_text('{"version": 2}')
    assert stack.at(HOUR) == [HOUR] and len(caplog.messages) == 2


@pytest.mark.parametrize("concurrency", ["Forbid", "Allow", "Replace"])
def test_restarts_at_any_moment_neither_repeat_nor_lose_a_run(stack, concurrency):
    rng, seconds, kills = random.Random(concurrency), 0, 0
    stack.up("*/5 * * * *", concurrency=concurrency)
    while (seconds := seconds + rng.randint(1, 140)) < 2 * HOUR:
        stack.jobs.is_killed_next = rng.random() < 0.5
        try:
            stack.at(seconds)
        except Killed:
            kills += 1
            stack.restart()
            continue
        assert "cancelled" not in {one.state for one in stack.jobs.records()}
        stack.jobs.finish()
        if rng.random() < 0.3:
            stack.restart()
    stack.jobs.is_killed_next = False
    assert stack.at(2 * HOUR - 1) == list(range(5 * MINUTE, 2 * HOUR, 5 * MINUTE)) and kills > 3


def test_a_run_by_hand_overlaps_none_and_moves_no_time(stack):
    stack.up("0 13 * * *")
    first = stack.start_now("job-1").job
    assert (first.spec.user, first.spec.schedule) == ("ada", "nightly")
    assert stack.start_now("job-1").job == first
    assert "The run job-1 of 'nightly' is under way" in stack.start_now("job-2").error
    assert "no schedule 'nihgtly'" in stack.start_now("job-2", "nihgtly").error
    assert stack.at(HOUR) == [HOUR]
