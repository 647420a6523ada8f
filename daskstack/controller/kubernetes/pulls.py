"""The pods that pull a worker's images onto a node ahead of it. Pure."""

import hashlib
import json

from daskstack.controller.kubernetes.api import Object
from daskstack.controller.warm import Pull
from daskstack.protocol import constants

IMAGES_LABEL = "daskstack/images"
# It requests nothing, since the placeholder may fill the node. The limits are for quotas that demand some.
_RESOURCES = {"requests": {"cpu": "0", "memory": "0"}, "limits": {"cpu": "1", "memory": "128Mi"}}
_ON_ITS_WAY = ("ContainerCreating", "PodInitializing")


def source_of(worker: Object) -> Object:
    """What a pull needs of a worker's pod. Its account may bring pull secrets of its own."""
    containers = (*worker["containers"], *worker.get("initContainers", ()))
    policies = {one["image"]: one.get("imagePullPolicy") for one in containers}
    return {key: worker[key] for key in ("imagePullSecrets", "serviceAccountName") if key in worker} | {
        "containers": [{"image": image, "imagePullPolicy": policy} for image, policy in policies.items()]
    }


def digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


def pod(room: Object, node: str, source: Object) -> Object:
    """Like a placeholder of the Deployment `room`, and deleted with that."""
    template, owner = room["spec"]["template"], {key: room["metadata"][key] for key in ("name", "uid")}
    like = template["spec"]
    labels = {constants.ROLE_LABEL: constants.PULL_ROLE, IMAGES_LABEL: digest(source)}
    # In place of the entrypoint. Where it cannot start, the image has been pulled all the same.
    shared = {"command": ["python", "-S", "-c", "pass"], "resources": _RESOURCES}
    shared["securityContext"] = like["containers"][0].get("securityContext", {})
    containers = [one | shared | {"name": f"pull-{index}"} for index, one in enumerate(source["containers"])]
    return {
        "apiVersion": "v1",
        "kind": "Pod",
        "metadata": {
            "name": f"{owner['name']}-{digest([node, source])}",
            "labels": template["metadata"]["labels"] | labels,
            "annotations": template["metadata"].get("annotations", {}),
            "ownerReferences": [
                {"apiVersion": "apps/v1", "kind": "Deployment", "blockOwnerDeletion": True, **owner}
            ],
        },
        "spec": like | source | {"containers": containers, "nodeName": node, "restartPolicy": "Never"},
    }


def read(pod: Object, since: float) -> tuple[Pull, str]:
    """With Kubernetes' words for what is wrong, if anything is."""
    status = pod.get("status", {})
    states = [one.get("state", {}) for one in status.get("containerStatuses", ())]
    waits = [state["waiting"] for state in states if "waiting" in state]
    fault = next((wait for wait in waits if wait.get("reason") not in _ON_ITS_WAY), None)
    node, images = pod["spec"]["nodeName"], pod["metadata"]["labels"][IMAGES_LABEL]
    # A kubelet gives the pod itself a reason only if it has turned it down or evicted it.
    if status.get("phase") == "Failed" and status.get("reason"):
        return Pull(node, images, "refused", since), f"{status['reason']}: {status.get('message', '')}"
    if fault is not None:
        return Pull(node, images, "failing", since), f"{fault.get('reason')}: {fault.get('message', '')}"
    return Pull(node, images, "pulling" if waits or not states else "pulled", since), ""
