"""A schedule as it is deployed, and the checks of it that need the rest of the stack."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from datetime import date, datetime, time, timedelta
from typing import Literal

from daskstack.plan.findings import Finding
from daskstack.plan.gke import fit
from daskstack.plan.schedule_files import ScheduleFiles
from daskstack.plan.units import GroupPlan, SchedulerPlan, StackPlan
from daskstack.protocol.cron import Calendar, Interval, parse_cron
from daskstack.protocol.job_records import JobSpec, Schedule, spec_problem
from daskstack.protocol.schedules import SCHEDULE_USER, zone_of
from daskstack.spec import ScheduleSpec

_CONCURRENCY: dict[str, Literal["Forbid", "Allow", "Replace"]] = {
    "forbid": "Forbid",
    "allow": "Allow",
    "replace": "Replace",
}


@dataclass(frozen=True)
class SchedulePlan:
    # Of its CronJob, or on `local` its file. A run's id is this and the minute at which it was due.
    name: str
    schedule: Schedule
    files: ScheduleFiles
    scheduler: SchedulerPlan
    # The unit on whose nodes its pod runs.
    host: SchedulerPlan | GroupPlan


def plan_schedule(
    stack: StackPlan,
    name: str,
    spec: ScheduleSpec,
    files: ScheduleFiles,
    scheduler: SchedulerPlan,
    groups: Sequence[GroupPlan],
) -> SchedulePlan:
    job = JobSpec(
        model=spec.model,
        script=spec.script,
        arguments=list(spec.args),
        name=name,
        user=SCHEDULE_USER,
        script_digest=files.script_digest,
        code=files.code,
        archive_digest=files.archive_digest,
        script_in_code=files.script_in_code,
        cores=spec.cpu,
        memory=spec.memory,
        gpus=spec.gpus,
        retries=spec.retries,
        timeout=None if spec.timeout == math.inf else spec.timeout,
        schedule=name,
    )
    schedule = Schedule(
        name, job, spec.cron, spec.timezone, _CONCURRENCY[spec.overlap], spec.suspend, spec.starting_deadline
    )
    # As for `daskstack run --gpus`: the first unit with the fewest GPUs that are enough.
    units: list[SchedulerPlan | GroupPlan] = [scheduler, *(groups if spec.gpus else ())]
    host = min((one for one in units if one.gpus >= spec.gpus), key=lambda one: one.gpus, default=scheduler)
    return SchedulePlan(stack.object_name(name, role="cron"), schedule, files, scheduler, host)


def plan_schedules(stack: StackPlan, files: dict[str, ScheduleFiles] | None = None) -> Iterator[SchedulePlan]:
    """Those of the stack's spec. Without `files`, their digests are left empty."""
    for name, spec in stack.spec.schedules.items():
        model = stack.spec.models[spec.model]
        scheduler, groups = stack.scheduler(spec.model, model), stack.groups(spec.model, model)
        yield plan_schedule(stack, name, spec, files[name] if files else ScheduleFiles(), scheduler, groups)


def check_schedule(stack: StackPlan, plan: SchedulePlan, today: date) -> Iterator[Finding]:
    schedule, job = plan.schedule, plan.schedule.job
    path = ("schedules", schedule.name)
    if problem := spec_problem(job):
        yield Finding((*path, "args"), problem[0].lower() + problem[1:])
    if job.gpus > plan.host.gpus:
        message = (
            f"the script's pod would run on the nodes of a group of {job.model!r} with gpus: {job.gpus} or "
            "more, and the model has none. Give it one, or lower this: workers have their own GPUs."
        )
        yield Finding((*path, "gpus"), message)
    else:
        # The pod has the scheduler's settings, and only the host's place.
        pod = replace(plan.scheduler, cores=job.cores, memory=job.memory, gpus=job.gpus, pool=plan.host.pool)
        yield from fit.check_job(stack, pod, path)
    cron = parse_cron(schedule.cron)
    if isinstance(cron, Interval) and cron.seconds < 60:
        yield Finding((*path, "cron"), "a schedule starts at most one run in each minute.", refuses=False)
    elif isinstance(cron, Calendar) and (surprises := list(_clock_changes(cron, schedule.timezone, today))):
        message = (
            f"in {schedule.timezone} the clocks change, so this {' and '.join(surprises)}. If that matters, "
            "choose another hour, or the time zone UTC."
        )
        yield Finding((*path, "cron"), message, refuses=False)


def _clock_changes(cron: Calendar, timezone: str, today: date) -> Iterator[str]:
    """What becomes of the coming year's runs whose time is skipped or repeated."""
    if len(cron.hours) == 24:
        return  # the runs stay evenly spaced
    zone = zone_of(timezone)
    for day in (today + timedelta(number) for number in range(365)):
        first, last = (datetime.combine(day + timedelta(shift), time(12), zone) for shift in (-1, 1))
        if first.utcoffset() == last.utcoffset() or not cron.has_day(day):
            continue
        for hour, minute in sorted(itertools.product(cron.hours, cron.minutes)):
            due = datetime.combine(day, time(hour, minute), zone)
            if shift := due.replace(fold=1).timestamp() - due.timestamp():
                yield f"{'runs twice' if shift > 0 else 'does not run'} at {due:%H:%M on %Y-%m-%d}"
                break
