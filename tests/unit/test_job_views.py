"""What users are told of jobs: lists, tables, news and exit statuses."""

from dataclasses import replace
from datetime import datetime

import pytest

from daskstack.cli import jobs_view, status_view
from daskstack.operations.job_lists import JobFilter, Listing
from daskstack.operations.status import StackStatus
from daskstack.protocol.client_controller import StatusReport
from daskstack.protocol.job_records import Attempt, JobRecord, JobSpec, LogLine, Schedule
from daskstack.protocol.job_requests import JobList
from daskstack.protocol.outputs import Outputs
from daskstack.runtime.jobs import records

NOW = datetime.fromisoformat("2026-03-01T12:00:00+00:00").timestamp()
SPEC = JobSpec("ranker", "jobs/train.py", ["--full"], user="mina", retries=2)
NIGHTLY = Schedule("nightly", replace(SPEC, schedule="nightly", user=""), "0 2 * * *", "Europe/Paris")
EVICTED = Attempt("pod-a", NOW - 90, NOW - 60, None, "it was evicted")


def job(id, state="succeeded", ago=100, spec=SPEC, **fields):
    ended = None if state in ("pending", "running") else NOW - ago + 10
    return JobRecord(id, spec, NOW - ago, state, **{"ended": ended} | fields)


def listing(wanted=None):
    one = JobList([job("old", "running", 900), job("run", "failed", 500, NIGHTLY.job), job("new")], [NIGHTLY])
    other = JobList([job("theirs", ago=300, spec=replace(SPEC, model="prophet", user="omar"))])
    return Listing.of({"one": one, "other": other}, wanted or JobFilter(), NOW)


def ids(jobs):
    return [one.record.id for one in jobs]


def plain(lines):
    return [line.plain for line in lines]


@pytest.mark.parametrize(
    ("wanted", "expected"),
    [
        (JobFilter(), ["new", "theirs", "run", "old"]),
        (JobFilter(model="prophet"), ["theirs"]),
        (JobFilter(states=frozenset({"failed", "running"})), ["run", "old"]),
        (JobFilter(name="nightly"), ["run"]),
        (JobFilter(name="train", user="mina"), ["new", "old"]),
    ],
)
def test_the_jobs_of_all_stacks_are_listed_with_the_latest_first(wanted, expected):
    assert ids(listing(wanted).jobs) == expected


def test_an_old_job_that_still_runs_is_not_pushed_off_the_table():
    assert ids(listing().overview(1)) == ["new", "old"]


def test_a_schedules_next_run_stands_with_it_and_with_its_runs():
    due = "2026-03-02T01:00:00+00:00"
    assert [one["next_run"] for one in listing().documents(None)] == [None, None, due, None]
    (schedule,) = listing().schedule_documents()
    assert (schedule["next_run"], schedule["last_run"]["id"]) == (due, "run")
    assert plain(jobs_view.schedule_table(listing().schedules, NOW, None))[1].endswith("in 13h  failed")


def test_a_time_that_passed_without_a_run_stands_under_its_schedule():
    late = JobList([], [replace(NIGHTLY, counted_from=NOW - 86400)])
    listed = Listing.of({"one": late}, JobFilter(), NOW)
    assert listed.schedule_documents()[0]["missed_run"] == "2026-03-01T01:00:00+00:00"
    last = plain(jobs_view.schedule_table(listed.schedules, NOW, None))[-1]
    assert last.strip() == f"missed its run of {jobs_view.moment(NOW - 11 * 3600)}"


def test_the_table_says_why_a_job_waits_or_failed():
    jobs = [
        job("job-1", "pending", 48, reason="no node has a GPU"),
        job("job-2", "running", 100, attempts=[EVICTED, Attempt("pod-b", NOW - 30)]),
        job("job-3", "failed", 3900, exit_status=137, reason="out of\nmemory"),
        job("client-1", "running", 65, kind="client"),
    ]
    assert plain(jobs_view.job_table(jobs, NOW, 80)) == [
        "id        name   model   state            age    took   user",
        "job-1     train  ranker  pending          48s           mina",
        "    no node has a GPU",
        "job-2     train  ranker  running (try 2)  1m40s  1m30s  mina",
        "job-3     train  ranker  failed (137)     1h05m         mina",
        "    out of memory",
        "client-1  train  ranker  connected        1m05s  1m05s  mina",
    ]


def test_users_text_is_cut_to_fit_and_cannot_drive_the_terminal():
    text = "\x1b[2J[bold]" + "界" * 90
    spec = replace(SPEC, name=text, user=text, arguments=[text])
    odd = job("job-4f1c09ab7e", "failed", spec=spec, reason=text, log=[LogLine(NOW, text)])
    table = jobs_view.job_table([odd], NOW, 80)
    assert max(line.cell_len for line in table) <= 80 and table[1].plain.startswith(
        "job-4f1c09ab7e  \\x1b[2J"
    )
    assert "\x1b" not in "".join(plain([*table, *jobs_view.describe(odd, NOW)]))


def test_the_status_has_what_runs_and_then_what_failed():
    jobs = [job(f"bad-{n}", "failed", 100 + n) for n in range(7)]
    jobs += [job("fine"), job("ended", "cancelled"), job("busy", "running", 999), job("soon", "pending", 5)]
    status = StackStatus.of(Outputs("prod", "prod", "gke", "", {}, None), StatusReport({}), {}, jobs)
    assert [one["id"] for one in status.document()["jobs"]] == [
        "soon",
        "busy",
        *(f"bad-{n}" for n in range(7)),
    ]
    lines = plain(status_view.render(status, 80))
    assert lines[2] == "jobs: 1 running, 1 pending, 7 failed in the last day"
    assert lines[-2].startswith("bad-4 ") and lines[-1] == "... and 2 more in `daskstack jobs prod`"


@pytest.mark.parametrize(
    ("state", "given", "expected"),
    [
        ("succeeded", 0, 0),
        ("failed", 3, 3),
        ("failed", None, 1),
        ("cancelled", 0, 1),
        ("cancelled", 143, 143),
    ],
)
def test_only_success_has_the_status_0(state, given, expected):
    assert records.exit_status(job("it", state, exit_status=given)) == expected


def test_each_retry_is_told_once_and_the_last_failure_is_no_retry():
    news, failed = records.JobNews(), Attempt("pod-b", NOW - 50, NOW - 40, 3)
    reports = [[EVICTED], [EVICTED], [EVICTED, failed, Attempt("pod-c")], [EVICTED, failed, failed]]
    assert [news.retries(job("it", "running", attempts=attempts)) for attempts in reports] == [
        ["attempt 1 of 3 failed: it was evicted; retrying"],
        [],
        ["attempt 2 of 3 failed with status 3; retrying"],
        [],
    ]


def test_a_wait_is_told_once_it_lasts_and_again_when_its_reason_changes_or_time_passes():
    news = records.JobNews()
    reasons = {
        0: "no node",
        2: "no node",
        3: "no node",
        10: "no node",
        11: "pulling",
        40: "pulling",
        41: "pulling",
    }
    told = [news.wait(job("it", "pending", reason=reason), now, 3, 30) for now, reason in reasons.items()]
    assert [line.removeprefix("waiting for it to start, ") for line in told if line] == [
        "3 s: no node",
        "11 s: pulling",
        "41 s: pulling",
    ]
