"""A job's record as users get it: as plain data, as an exit status, and as news. Pure."""

import time
from pathlib import PurePath
from typing import Any

from daskstack.errors import JobError
from daskstack.protocol.job_records import Attempt, JobRecord


def iso(seconds: float | None) -> str | None:
    return None if seconds is None else time.strftime("%Y-%m-%dT%H:%M:%S+00:00", time.gmtime(seconds))


def name_of(job: JobRecord) -> str:
    return job.spec.name or job.spec.schedule or PurePath(job.spec.script).stem


def start_of(job: JobRecord) -> float | None:
    return next((one.started for one in job.attempts if one.started is not None), None)


def document(job: JobRecord, stack: str, *, with_log: bool = False) -> dict[str, Any]:
    """What `--json` prints, and `Job.record` returns."""
    spec = job.spec
    data = {
        "id": job.id,
        "name": name_of(job),
        "model": spec.model,
        "state": job.state,
        "exit_status": job.exit_status,
        "reason": job.reason,
        "user": spec.user,
        "created": iso(job.created),
        "started": iso(start_of(job)),
        "ended": iso(job.ended),
        "kind": job.kind,
        "stack": stack,
        "script": spec.script,
        "arguments": list(spec.arguments),
        "script_digest": spec.script_digest,
        "code_digest": spec.code,
        "image": job.image,
        "cpu": spec.cores,
        "memory": spec.memory,
        "gpus": spec.gpus,
        "retries": spec.retries,
        "timeout": spec.timeout,
        "schedule": spec.schedule or None,
        "retry_of": spec.retry_of or None,
        "attempts": [
            {
                "instance": one.instance,
                "started": iso(one.started),
                "ended": iso(one.ended),
                "exit_status": one.exit_status,
                "reason": one.reason,
            }
            for one in job.attempts
        ],
    }
    return data | {"log": [line.text for line in job.log]} if with_log else data


def exit_status(job: JobRecord) -> int:
    """Never 0 unless the job succeeded: a script may answer a cancellation with 0, or give no status."""
    return 0 if job.state == "succeeded" else job.exit_status or 1


def refuse_client(job: JobRecord, what: str) -> None:
    """`what` completes "so it cannot"."""
    if job.kind == "client":
        raise JobError(
            f"{job.id} is a client that {job.spec.user or 'somebody'} connected from a process of their own, "
            f"so it cannot {what}"
        )


NO_CANCEL = "be cancelled from here. End that process, or all of the model's work with `daskstack restart`."
NO_WAIT = "be waited for: the stack never learns its exit status. `daskstack jobs` lists it until it leaves."
NO_LOG = "show a log: its output goes to its own terminal. `daskstack logs ENV MODEL` has the workers'."


def check_retry(job: JobRecord) -> None:
    refuse_client(job, "be retried: the stack never had its script. Start that with `daskstack run`.")
    if not job.is_finished:
        raise JobError(f"{job.id} is still {job.state}, and a retry would run beside it. Wait, or cancel it.")


def how_it_ended(end: JobRecord | Attempt) -> str:
    """Follows "failed"."""
    status = "" if end.exit_status is None else f" with status {end.exit_status}"
    return f"{status}: {end.reason.removesuffix('.')}" if end.reason else status


def outcome(job: JobRecord) -> str:
    """A sentence about a finished job."""
    if job.state == "cancelled":
        return f"{job.id} was cancelled" + (f": {job.reason.removesuffix('.')}." if job.reason else ".")
    tries = f" on attempt {len(job.attempts)}" if len(job.attempts) > 1 else ""
    return f"{job.id} {job.state}{tries}{how_it_ended(job) if job.state == 'failed' else ''}."


class JobNews:
    """What is new to somebody who follows a job. A report that comes twice is news only once."""

    def __init__(self) -> None:
        self._retries_told = 0
        self._waiting_since: float | None = None
        self._told: str | None = None
        self._told_at = 0.0

    def retries(self, job: JobRecord) -> list[str]:
        retried = job.attempts[:-1]
        if job.attempts and not job.is_finished and len(job.attempts) <= job.spec.retries:
            last = job.attempts[-1]
            retried += [last] if last.ended is not None and last.exit_status != 0 else []
        untold = list(enumerate(retried, start=1))[self._retries_told :]
        self._retries_told += len(untold)
        total = max(job.spec.retries + 1, len(job.attempts))
        return [f"attempt {number} of {total} failed{how_it_ended(one)}; retrying" for number, one in untold]

    def wait(self, job: JobRecord, now: float, quiet: float, reminder: float) -> str:
        """Why a job is pending, once that has lasted `quiet` seconds, and every `reminder` seconds after."""
        if job.state != "pending":
            self._waiting_since = self._told = None
            return ""
        if self._waiting_since is None:
            self._waiting_since = now
        waited = now - self._waiting_since
        if waited < quiet or (job.reason == self._told and now - self._told_at < reminder):
            return ""
        self._told, self._told_at = job.reason, now
        return f"waiting for {job.id} to start, {waited:.0f} s" + (f": {job.reason}" if job.reason else "")
