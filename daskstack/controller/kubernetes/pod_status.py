"""From pods and their events to instances and their troubles. Pure."""

from dataclasses import replace

from daskstack.controller.crashes import crash
from daskstack.controller.kubernetes.api import Object
from daskstack.protocol.constants import CONTAINER
from daskstack.protocol.units import OUT_OF_MEMORY, Instance, Outlook, Trouble

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff")
_NEVER_HEALS = ("InvalidImageName", "ErrImageNeverPull")
_REGISTRY_REFUSALS = ("not found", "manifest unknown", "denied", "unauthorized", "forbidden", "no match for")
_STARTING = ("ContainerCreating", "PodInitializing")
_EVENTS: dict[str, Outlook] = {
    "TriggeredScaleUp": "progress",
    "Pulling": "progress",
    "Pulled": "progress",
    "NotTriggerScaleUp": "capacity",
    "FailedScaleUp": "capacity",
    "FailedMount": "failing",
    "FailedAttachVolume": "failing",
    "FailedCreatePodSandBox": "failing",
}
_UNSCHEDULABLE = "Unschedulable"
_AUTOSCALER_EVENTS = ("TriggeredScaleUp", "NotTriggerScaleUp", "FailedScaleUp")


def read_pod(pod: Object) -> Instance | None:
    """None for a pod that has ended for good, such as an evicted one: its ReplicaSet has moved on."""
    status = pod.get("status", {})
    if status.get("phase") in ("Succeeded", "Failed"):
        return None
    containers = status.get("containerStatuses", [])
    main: Object = next((one for one in containers if one["name"] == CONTAINER), {})
    conditions = {condition["type"]: condition for condition in status.get("conditions", [])}
    ended = _last_ending(main)
    is_stopping = "deletionTimestamp" in pod["metadata"]
    troubles = map(_container_trouble, [*status.get("initContainerStatuses", []), *containers])
    return Instance(
        name=pod["metadata"]["name"],
        phase="stopping" if is_stopping else "running" if status.get("phase") == "Running" else "pending",
        ready=conditions.get("Ready", {}).get("status") == "True",
        restarts=_failures(main),
        last_exit=ended.get("reason", ""),
        trouble=_scheduling_trouble(conditions) or next(filter(None, troubles), None),
    )


def read_event(event: Object) -> Trouble | None:
    outlook = _EVENTS.get(event.get("reason", ""))
    return Trouble(outlook, event["reason"], event.get("message", "")) if outlook else None


def read_replica_failure(deployment: Object) -> Trouble | None:
    for condition in deployment.get("status", {}).get("conditions", []):
        if condition["type"] == "ReplicaFailure" and condition["status"] == "True":
            message = condition.get("message", "")
            outlook: Outlook = "capacity" if "exceeded quota" in message else "failing"
            return Trouble(outlook, condition.get("reason", "FailedCreate"), message)
    return None


def explain(instance: Instance, event: Trouble | None) -> Instance:
    """Add what only a pending pod's latest event tells."""
    own = instance.trouble
    if event is None or instance.phase != "pending":
        return instance
    if own is None and event.reason not in _AUTOSCALER_EVENTS:
        return replace(instance, trouble=event)
    if own and own.reason == _UNSCHEDULABLE and event.reason in _AUTOSCALER_EVENTS:
        both = event if event.outlook == "progress" else replace(event, detail=f"{event.detail}. {own}")
        return replace(instance, trouble=both)
    return instance


def _scheduling_trouble(conditions: dict[str, Object]) -> Trouble | None:
    scheduled = conditions.get("PodScheduled", {})
    if scheduled.get("status") != "False":
        return None
    return Trouble("capacity", scheduled.get("reason", _UNSCHEDULABLE), scheduled.get("message", ""))


def _last_ending(container: Object) -> Object:
    states = (container.get("state", {}), container.get("lastState", {}))
    return next((state["terminated"] for state in states if "terminated" in state), {})


def _failures(container: Object) -> int:
    """How often the container has ended, counting an ending that no restart has followed yet."""
    is_down = "running" not in container.get("state", {}) and bool(_last_ending(container))
    return int(container.get("restartCount", 0)) + is_down


def _container_trouble(container: Object) -> Trouble | None:
    state = container.get("state", {})
    waiting = state.get("waiting", {})
    reason, message = waiting.get("reason", ""), waiting.get("message", "")
    ended = _last_ending(container)
    if "executable file not found" in message + ended.get("message", ""):
        advice = "this image lacks `dask` or `python` on its PATH. Install dask and distributed in it."
        return Trouble("fatal", "StartError", advice)
    if reason == "CrashLoopBackOff" or state.get("terminated", {}).get("exitCode"):
        ending = f"status {ended.get('exitCode')}"
        if ended.get("reason") == OUT_OF_MEMORY:
            ending = "an out-of-memory kill"
        # With FallbackToLogsOnError, the message holds the container's last lines.
        return crash(_failures(container), ending, ended.get("message", ""))
    if not reason or reason in _STARTING:
        return None
    refused = reason in _PULL_FAILURES and any(words in message.lower() for words in _REGISTRY_REFUSALS)
    return Trouble("fatal" if refused or reason in _NEVER_HEALS else "failing", reason, message)
