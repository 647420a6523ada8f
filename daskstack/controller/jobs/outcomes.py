"""How jobs end and why they wait, in the same words on every platform. Pure."""

from collections.abc import Iterable
from dataclasses import replace

from daskstack.controller.crashes import exit_status
from daskstack.protocol.job_records import Attempt, JobRecord, JobSpec, JobState
from daskstack.protocol.quantities import format_bytes

_LONGEST_REASON = 500


def clipped(reason: str) -> str:
    words = " ".join(reason.split())
    return words if len(words) <= _LONGEST_REASON else f"{words[: _LONGEST_REASON - 3]}..."


def out_of_memory(spec: JobSpec) -> str:
    return f"it ran out of memory at {format_bytes(spec.memory)}. {more_memory(spec)}"


def more_memory(spec: JobSpec) -> str:
    return "Raise the schedule's `memory`." if spec.schedule else "Give it more with --memory."


def timed_out(spec: JobSpec) -> str:
    after = f" after {spec.timeout:,.10g} s" if spec.timeout else ""
    option = "the schedule's `timeout`" if spec.schedule else "--timeout"
    return f"it timed out{after}. Raise {option}, which covers all attempts."


def by_signal(status: int | None) -> str:
    """Empty for a status that stands for no signal."""
    name = exit_status(status or 0)
    return f"it was ended by {name}" if name.startswith("SIG") else ""


def no_gpus(spec: JobSpec, offered: Iterable[int]) -> str:
    """`offered` are the GPUs of a worker in each of the model's groups."""
    most = max(offered, default=0)
    has = f"its largest worker has {most}" if most else "none of its groups has any"
    return (
        f"The job asks for {spec.gpus} GPU{'s' * (spec.gpus != 1)}, and runs only where a worker of "
        f"{spec.model!r} could, but {has}. Give the model a group with `gpus: {spec.gpus}`, or ask for fewer."
    )


def awaiting_retry(record: JobRecord) -> JobRecord:
    last = record.attempts[-1]
    why = last.reason.removesuffix(".") or f"it exited with status {last.exit_status}"
    reason = f"attempt {len(record.attempts)} of {record.spec.retries + 1} failed ({why}), and a retry is due"
    return replace(record, state="pending", reason=clipped(reason))


def ended_by_attempt(record: JobRecord) -> JobRecord:
    """For a job whose last attempt has ended, and decides."""
    last = record.attempts[-1]
    state: JobState = "succeeded" if last.exit_status == 0 and not last.reason else "failed"
    return replace(record, state=state, ended=last.ended, exit_status=last.exit_status, reason=last.reason)


def ended_from_outside(record: JobRecord, state: JobState, reason: str, now: float) -> JobRecord:
    """Also ends any attempt that has not, with the same reason."""
    reason = clipped(reason)
    attempts = [
        one if one.ended is not None else replace(one, ended=now, reason=reason) for one in record.attempts
    ]
    status = last_status(attempts)
    return replace(record, state=state, attempts=attempts, ended=now, exit_status=status, reason=reason)


def last_status(attempts: list[Attempt]) -> int | None:
    return attempts[-1].exit_status if attempts else None


def with_cancel(before: JobRecord, seen: JobRecord, user: str) -> JobRecord:
    """`seen` is the runner's view of a job that `user` has cancelled. One that succeeded first stays so."""
    if seen.state == "succeeded":
        return seen
    reason = clipped(f"{user} cancelled it")
    over = sum(one.ended is not None for one in before.attempts)
    cut_short = [one if one.ended is None else replace(one, reason=reason) for one in seen.attempts[over:]]
    attempts = [*seen.attempts[:over], *cut_short]
    return replace(
        seen, attempts=attempts, state="cancelled" if seen.is_finished else seen.state, reason=reason
    )
