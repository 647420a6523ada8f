"""From a job's pod to an attempt. Pure."""

from daskstack.controller.crashes import entrypoint_verdict
from daskstack.controller.jobs import outcomes
from daskstack.controller.kubernetes import pod_status
from daskstack.controller.kubernetes.api import Object
from daskstack.controller.kubernetes.pod_status import epoch, has_ended
from daskstack.protocol import constants
from daskstack.protocol.endings import what_happened
from daskstack.protocol.job_records import Attempt, JobSpec
from daskstack.protocol.units import EVICTED, OUT_OF_MEMORY, Trouble

DELETED = "its pod was deleted"
# After this, a pod that should have ended never will: its node is silent, or a sidecar keeps it open.
OVERDUE_SECONDS = 60
_ENTRYPOINT_ADVICE = "If the image's ENTRYPOINT runs a program of its own, set `entrypoint: []` beside it."


def is_held_open(pod: Object, now: float) -> bool:
    """By a container that somebody has injected, and that outlives the script."""
    finished = epoch(_state(pod).get("terminated", {}).get("finishedAt"))
    return not has_ended(pod) and finished is not None and now - finished > OVERDUE_SECONDS


def is_lost(pod: Object, now: float) -> bool:
    """Deleted, with no kubelet to end it."""
    deadline = epoch(pod["metadata"].get("deletionTimestamp"))
    is_overdue = deadline is not None and now - deadline > OVERDUE_SECONDS
    return not has_ended(pod) and (pod_status.is_stranded(pod) or is_overdue)


def read_attempt(pod: Object, spec: JobSpec, event: Trouble | None, now: float) -> Attempt:
    """`event` is the pod's latest. A pod that has gone is given as it was last seen, but as ended."""
    state, name = _state(pod), pod["metadata"]["name"]
    run = state.get("terminated") or state.get("running") or {}
    started = epoch(run.get("startedAt"))
    if is_lost(pod, now):
        node = pod.get("spec", {}).get("nodeName", "")
        reason = f"it was lost with its node (the node {node} stopped answering)"
        return Attempt(name, started, _unready_since(pod) or now, None, reason)
    if not (has_ended(pod) or is_held_open(pod, now)):
        return Attempt(name, started)
    # The kubelet makes up a status for a container that it cannot find.
    status = None if run.get("reason") == "ContainerStatusUnknown" else run.get("exitCode")
    reason = outcomes.clipped(_reason(pod, spec, event, status))
    # The 0 of an entrypoint that never ran the script is not the script's.
    status = None if reason and not status else status
    return Attempt(name, started, epoch(run.get("finishedAt")) or now, status, reason)


def _reason(pod: Object, spec: JobSpec, event: Trouble | None, status: int | None) -> str:
    ended = _state(pod).get("terminated", {})
    message = ended.get("message", "")
    if ending := None if status == 0 else pod_status.read_ending(pod, event):
        if ending.reason == OUT_OF_MEMORY:
            return outcomes.out_of_memory(spec)
        for_memory = ending.reason == EVICTED and "memory" in ending.detail
        return f"it {what_happened(ending)}" + (f". {outcomes.more_memory(spec)}" if for_memory else "")
    if "deletionTimestamp" in pod["metadata"] and status in (None, 130, 137, 143):
        return DELETED
    if verdict := entrypoint_verdict(message):
        return verdict.detail
    if ended.get("reason") == "StartError":
        return f"its container could not start: {message}. The image needs `python` on its PATH."
    # The launcher of a job without a digest may be of a release that leaves no word.
    if spec.script_digest and status is not None and message != constants.JOB_STARTED:
        if not status and not message:
            return f"it ended before the script began. {_ENTRYPOINT_ADVICE}"
        # After a failure, any other message may be the log's end or the script's own.
        if status and not outcomes.by_signal(status):
            return f"there is no sign that the script began. {_ENTRYPOINT_ADVICE}"
    return "its pod ended without a status" if status is None else outcomes.by_signal(status)


def _state(pod: Object) -> Object:
    state: Object = pod_status.main_status(pod).get("state", {})
    return state


def _unready_since(pod: Object) -> float | None:
    conditions = pod.get("status", {}).get("conditions", [])
    unready = (one for one in conditions if one["type"] == "Ready" and one["status"] == "False")
    return next((epoch(one.get("lastTransitionTime")) for one in unready), None)
