"""From a Kubernetes Job and its pods to a job's record. Pure."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from daskstack.controller.jobs import outcomes
from daskstack.controller.kubernetes import job_attempts, pod_status
from daskstack.controller.kubernetes.api import Object
from daskstack.controller.kubernetes.pod_status import epoch
from daskstack.protocol import constants
from daskstack.protocol.job_manifest import SCRIPT, main_container, read_spec
from daskstack.protocol.job_records import Attempt, JobRecord, JobSpec, spec_problem
from daskstack.protocol.messages import MalformedError
from daskstack.protocol.quantities import parse_bytes, parse_cores
from daskstack.protocol.units import NODE_LOST, Trouble

# How long a pod may fail to start on its node, and how long a job without a timeout may wait for room.
FAILING_SECONDS, WAITING_SECONDS = 10 * 60, 60 * 60
# A Job may count a pod before the watch of pods has brought it.
SETTLE_SECONDS = 10
_UNSEEN = "its pod was removed while the controller was away"
_SUCCESSES = ("Complete", "SuccessCriteriaMet")
_VERDICTS = (*_SUCCESSES, "Failed", "FailureTarget")
_QUOTA = re.compile(r"requested: (\S+), used: \S+, limited: (\S+)")


@dataclass
class JobView:
    # None once it has been deleted.
    job: Object | None = None
    # When it last changed, or 0 if that was before this controller's time.
    changed: float = 0
    # Its condition that says how it ended. A CronJob may delete it at once.
    decided: Object | None = None
    pods: dict[str, Object] = field(default_factory=dict)
    # The pods that exist no more. They stay in `pods` as they were last seen.
    gone: set[str] = field(default_factory=set)
    # Why the last pod could not be made.
    refusal: str = ""


def describe(job: Object) -> JobRecord:
    metadata, container = job["metadata"], main_container(job["spec"]["template"]["spec"])
    try:
        spec = read_spec(metadata.get("annotations", {}).get(constants.JOB_ANNOTATION, ""))
    except MalformedError:
        spec = _spec_from_pod(job, container)
    if spec_problem(spec):
        # Somebody else made it, and a record must fit its page.
        spec = replace(spec, arguments=[outcomes.clipped(" ".join(spec.arguments))] if spec.arguments else [])
    created = epoch(metadata["creationTimestamp"]) or 0
    return JobRecord(metadata["name"], spec, created, image=container.get("image", ""))


def _spec_from_pod(job: Object, container: Object) -> JobSpec:
    """Of a Job that a client of an earlier release has made."""
    line = [word.replace("$$", "$") for word in container.get("args") or container.get("command", ())]
    variables = {one["name"]: one.get("value", "") for one in container.get("env", ())}
    spec = JobSpec(
        model=variables.get(constants.MODEL_VARIABLE, ""),
        script=variables.get(constants.JOB_SCRIPT_VARIABLE) or SCRIPT,
        arguments=line[4:] if line[2:3] == ["job"] else [],
        retries=job["spec"].get("backoffLimit", 0),
        timeout=job["spec"].get("activeDeadlineSeconds"),
    )
    with contextlib.suppress(KeyError, ValueError):
        requests = container["resources"]["requests"]
        spec = replace(spec, cores=parse_cores(requests["cpu"]), memory=parse_bytes(requests["memory"]))
    return spec


def verdict(job: Object) -> Object | None:
    """A Job is not Failed until all its pods have ended, which one on a lost node never does."""
    conditions = job.get("status", {}).get("conditions") or []
    return next((one for one in conditions if one["type"] in _VERDICTS and one["status"] == "True"), None)


def observe(
    record: JobRecord, view: JobView, event_of: Callable[[str], Trouble | None], now: float
) -> JobRecord:
    if (attempts := _attempts(record, view, event_of, now)) is None:
        return record
    record = replace(record, attempts=attempts)
    if live := [one for one in attempts if one.ended is None]:
        pod = view.pods[live[-1].instance]
        instance = pod_status.read_pod(pod)
        trouble = pod_status.explain(instance, event_of(instance.name)).trouble if instance else None
        if live[-1].started is not None:
            is_lost = trouble is not None and trouble.reason == NODE_LOST
            return replace(record, state="running", reason=trouble.detail if trouble and is_lost else "")
        if "deletionTimestamp" in pod["metadata"]:
            return record
        since = pod.get("status", {}).get("startTime") or pod["metadata"]["creationTimestamp"]
        return _waiting(record, trouble, epoch(since) or now, now)
    if view.decided:
        return _decided(record, view.decided, now)
    if view.job is None:
        return _without_job(record, view, now)
    last = attempts[-1] if attempts else None
    if last and last.instance in view.pods and job_attempts.is_held_open(view.pods[last.instance], now):
        return outcomes.ended_by_attempt(record)
    if last and (_is_last(record) or not (last.exit_status or last.reason)):
        return record  # the Job's verdict is on its way
    if view.refusal:
        return _waiting(record, _refusal(view.refusal), (last and last.ended) or record.created, now)
    if view.job["spec"].get("suspend"):
        return _waiting(record, Trouble("capacity", "its Job is suspended"), record.created, now)
    return outcomes.awaiting_retry(record) if last else record


def _attempts(
    record: JobRecord, view: JobView, event_of: Callable[[str], Trouble | None], now: float
) -> list[Attempt] | None:
    """None while the Job counts a pod that may yet be seen."""

    def read(name: str) -> Attempt:
        pod = view.pods[name]
        if name in view.gone and not (pod_status.has_ended(pod) or job_attempts.is_lost(pod, now)):
            metadata = {"deletionTimestamp": None} | pod["metadata"]
            pod = pod | {"metadata": metadata, "status": pod.get("status", {}) | {"phase": "Failed"}}
        return job_attempts.read_attempt(pod, record.spec, event_of(name), now)

    unseen_end = epoch((view.decided or {}).get("lastTransitionTime")) or now

    def updated(attempt: Attempt) -> Attempt:
        if attempt.instance not in view.pods:
            return replace(attempt, ended=unseen_end, reason=_UNSEEN)
        seen = read(attempt.instance)
        return replace(seen, started=seen.started or attempt.started)

    known = [one if one.ended is not None else updated(one) for one in record.attempts]
    names = view.pods.keys() - {one.instance for one in known}
    new = [
        read(name) for name in sorted(names, key=lambda one: view.pods[one]["metadata"]["creationTimestamp"])
    ]
    status = (view.job or {}).get("status", {})
    missed = sum(status.get(key, 0) for key in ("active", "succeeded", "failed")) - len(known) - len(new)
    if missed > 0 and now - view.changed < SETTLE_SECONDS:
        return None
    return [*known, *[Attempt("", ended=unseen_end, reason=_UNSEEN)] * missed, *new]


def _is_last(record: JobRecord) -> bool:
    return len(record.attempts) > record.spec.retries


def _decided(record: JobRecord, decided: Object, now: float) -> JobRecord:
    at = epoch(decided.get("lastTransitionTime")) or now
    last = record.attempts[-1] if record.attempts else None
    if decided["type"] in _SUCCESSES:
        if last is None or last.reason == _UNSEEN:
            return replace(record, state="succeeded", ended=at, exit_status=0, reason="")
    elif decided.get("reason") == "DeadlineExceeded":
        reason = outcomes.timed_out(record.spec)
        if record.state == "pending" and record.reason and not (last and last.started):
            reason += f" It was still waiting: {record.reason}"
        if last and last.reason in (job_attempts.DELETED, _UNSEEN):
            record = replace(record, attempts=[*record.attempts[:-1], replace(last, reason="it timed out")])
        return outcomes.ended_from_outside(record, "failed", reason, max(at, (last and last.ended) or at))
    elif last is None or not (last.exit_status or last.reason):
        return outcomes.ended_from_outside(record, "failed", decided.get("message", "its Job failed"), at)
    return outcomes.ended_by_attempt(record)


def _without_job(record: JobRecord, view: JobView, now: float) -> JobRecord:
    last = record.attempts[-1] if record.attempts else None
    if last and last.reason not in (job_attempts.DELETED, _UNSEEN):
        ended = outcomes.ended_by_attempt(record)
        if ended.state == "succeeded" or _is_last(record):
            return ended
    if view.changed:
        return outcomes.ended_from_outside(record, "cancelled", "somebody deleted its Kubernetes Job", now)
    reason = "its Kubernetes Job was deleted while the controller was away, so how it ended is not known"
    return outcomes.ended_from_outside(record, "failed", reason, now)


def _waiting(record: JobRecord, trouble: Trouble | None, since: float, now: float) -> JobRecord:
    """Only a job with a timeout may wait for room for as long as it likes."""
    patience = FAILING_SECONDS if trouble and trouble.outlook == "failing" else WAITING_SECONDS
    if trouble and trouble.outlook == "fatal":
        return outcomes.ended_from_outside(record, "failed", f"it cannot start. {trouble}", now)
    if now - since > patience and (patience == FAILING_SECONDS or record.spec.timeout is None):
        reason = f"it did not start in {patience // 60} minutes. {trouble or ''}"
        return outcomes.ended_from_outside(record, "failed", reason, now)
    return replace(record, state="pending", reason=outcomes.clipped(str(trouble or "")))


def _refusal(message: str) -> Trouble:
    """A quota that is only used up may have room later, and a webhook that is down may return."""
    reason = "its pod was refused"
    if "exceeded quota" in message:
        return Trouble("fatal" if _is_above_quota(message) else "capacity", reason, message)
    is_final = "is invalid" in message or ("is forbidden" in message and "serviceaccount" not in message)
    return Trouble("fatal" if is_final or "denied the request" in message else "failing", reason, message)


def _is_above_quota(message: str) -> bool:
    """Whether the pod alone asks for more than the whole quota."""

    def amounts(text: str) -> dict[str, float]:
        pairs = (pair.partition("=") for pair in text.split(","))
        return {
            key: float(one[:-1]) / 1000 if one.endswith("m") else parse_bytes(one) for key, _, one in pairs
        }

    with contextlib.suppress(KeyError, ValueError):
        if match := _QUOTA.search(message):
            limited = amounts(match[2])
            return any(amount > limited[key] for key, amount in amounts(match[1]).items())
    return False
