"""Jobs and schedules as lines for a terminal. Pure, but for the local time zone."""

import itertools
import shlex
import time
from collections.abc import Sequence

from rich.cells import cell_len
from rich.text import Text

from daskstack.errors import count, printable
from daskstack.operations.job_lists import ListedSchedule
from daskstack.protocol.job_records import Attempt, JobRecord
from daskstack.protocol.quantities import format_bytes, format_cores
from daskstack.runtime.jobs.records import how_it_ended, name_of, start_of

_STYLES = {"pending": "yellow", "running": "cyan", "succeeded": "green", "failed": "red", "cancelled": "dim"}
_GAP = "  "
_INDENT = "    "
_LONGEST_CELL, _SHORTEST_CELL = 40, 8
_LOG_LINES = 20
_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def span(seconds: float) -> str:
    """Such as "42s", "3m05s" or "2d04h"."""
    whole = max(round(seconds), 0)
    for (unit, size), (lesser, lesser_size) in itertools.pairwise(_UNITS):
        if whole >= size:
            rest = whole % size // lesser_size
            return f"{whole // size}{unit}" + (f"{rest:02}{lesser}" if rest else "")
    return f"{whole}s"


def moment(seconds: float) -> str:
    return time.strftime("%Y-%m-%d %H:%M:%S %Z", time.localtime(seconds))


def _state(job: JobRecord) -> Text:
    if job.kind == "client":
        return Text("connected", _STYLES["running"])
    detail = ""
    if job.state == "failed" and job.exit_status is not None:
        detail = f" ({job.exit_status})"
    elif not job.is_finished and len(job.attempts) > 1:
        detail = f" (try {len(job.attempts)})"
    return Text(job.state + detail, _STYLES[job.state])


def _took(job: JobRecord, now: float) -> str:
    began = job.created if job.kind == "client" else start_of(job)
    return "" if began is None else span((job.ended or now) - began)


def _who(job: JobRecord) -> str:
    return job.spec.user or ("schedule" if job.spec.schedule else "")


def job_table(jobs: Sequence[JobRecord], now: float, width: int | None) -> list[Text]:
    """Why a job waits or has failed stands under its row."""
    rows = [
        [
            job.id,
            name_of(job),
            job.spec.model,
            _state(job),
            span(now - job.created),
            _took(job, now),
            _who(job),
        ]
        for job in jobs
    ]
    header, *laid_out = _table(
        ["id", "name", "model", "state", "age", "took", "user"], rows, width, (1, 2, 6)
    )
    lines = [header]
    for job, row in zip(jobs, laid_out, strict=True):
        lines.append(row)
        if job.reason and job.state in ("pending", "failed"):
            reason = Text(_INDENT + _one_line(job.reason), "yellow")
            reason.truncate(width or len(reason), overflow="ellipsis")
            lines.append(reason)
    return lines if jobs else []


def schedule_table(schedules: Sequence[ListedSchedule], now: float, width: int | None) -> list[Text]:
    def when(one: ListedSchedule) -> str:
        if one.next_run is None:
            return "suspended" if one.schedule.suspend else "unknown"
        return (
            f"{time.strftime('%b %d %H:%M %Z', time.localtime(one.next_run))}, in {span(one.next_run - now)}"
        )

    rows = [
        [
            one.schedule.name,
            one.schedule.job.model,
            f"{one.schedule.cron} {one.schedule.timezone}",
            when(one),
            _state(one.last_run) if one.last_run else "",
        ]
        for one in schedules
    ]
    header, *laid_out = _table(["schedule", "model", "cron", "next run", "last run"], rows, width, (0, 1, 2))
    lines = [header]
    for one, row in zip(schedules, laid_out, strict=True):
        lines.append(row)
        if one.missed_run:
            lines.append(Text(f"{_INDENT}missed its run of {moment(one.missed_run)}", "yellow"))
    return lines if schedules else []


def _one_line(text: str) -> str:
    return printable(" ".join(text.split()))


def _table(
    titles: Sequence[str], rows: Sequence[Sequence[object]], width: int | None, may_shrink: Sequence[int]
) -> list[Text]:
    """Only the columns that `may_shrink` are cut, since an id must stay whole to be copied."""
    cells = [[Text(title, "bold") for title in titles]]
    cells += [[one if isinstance(one, Text) else Text(_one_line(str(one))) for one in row] for row in rows]
    widths = [max(cell_len(cell.plain) for cell in column) for column in zip(*cells, strict=True)]
    for index in may_shrink if width else ():
        widths[index] = min(widths[index], _LONGEST_CELL)
    while width and sum(widths) + len(_GAP) * (len(widths) - 1) > width:
        widest = max(may_shrink, key=widths.__getitem__)
        if widths[widest] <= _SHORTEST_CELL:
            break
        widths[widest] -= 1
    lines = []
    for row in cells:
        for cell, room in zip(row, widths, strict=True):
            cell.truncate(room, overflow="ellipsis", pad=True)
        lines.append(Text(_GAP).join(row))
        lines[-1].rstrip()
    return lines


def describe(job: JobRecord, now: float) -> list[Text]:
    """What `job show` prints."""
    spec, began, is_run = job.spec, start_of(job), job.kind == "run"
    pod = [f"{format_cores(spec.cores)} CPU", format_bytes(spec.memory)]
    facts = {
        "name": name_of(job),
        "kind": "" if is_run else "a connected client, which the stack did not start",
        "model": spec.model,
        "reason": job.reason,
        "exit status": "" if job.exit_status is None else str(job.exit_status),
        "user": spec.user,
        "schedule": spec.schedule,
        "retry of": spec.retry_of,
        "command": shlex.join([spec.script, *spec.arguments]) if is_run else spec.script,
        "code": spec.code or ("the image's" if is_run else ""),
        "image": job.image,
        "size": ", ".join([*pod, count(spec.gpus, "GPU")] if spec.gpus else pod) if is_run else "",
        "retries": str(spec.retries or ""),
        "timeout": span(spec.timeout) if spec.timeout else "",
        "created": moment(job.created),
        "started": "" if began is None else moment(began),
        "ended": "" if job.ended is None else moment(job.ended),
        "took": _took(job, now),
    }
    lines = [Text.assemble((printable(job.id), "bold"), _GAP, _state(job))]
    lines += [Text(f"{_GAP}{key:<13}{printable(value)}") for key, value in facts.items() if value]
    if job.attempts and is_run:
        lines += [Text(), Text("attempts", "bold")]
        lines += [Text(f"{_GAP}{n}. {_attempt(one, now)}") for n, one in enumerate(job.attempts, start=1)]
    if job.log:
        lines += [Text(), Text("the end of its log", "bold")]
        lines += [Text(_GAP + printable(line.text.expandtabs())) for line in job.log[-_LOG_LINES:]]
    return lines


def _attempt(attempt: Attempt, now: float) -> str:
    took = "" if attempt.started is None else f" {span((attempt.ended or now) - attempt.started)}"
    if attempt.ended is None:
        fate = f"has run for{took}" if took else "has not started"
    else:
        fate = f"ended{took and ' after'}{took}{how_it_ended(attempt)}"
    return _one_line(f"{attempt.instance} {fate}")
