"""The objects of the dask-kubernetes operator: DaskCluster, DaskWorkerGroup and DaskAutoscaler."""

from daskstack.errors import suggest
from daskstack.importing import pod_fields
from daskstack.importing.arguments import carry_command, carry_entrypoint
from daskstack.importing.draft import Draft, ModelDraft, limit_to_replicas, valid_name
from daskstack.importing.source import Value
from daskstack.spec import GroupSpec

_DEFAULT_GROUP = "default"
_REPLICAS = 1
# What the cluster and the operator write on objects, as `kubectl get` shows.
_BOOKKEEPING = (
    "creationTimestamp",
    "finalizers",
    "generation",
    "managedFields",
    "ownerReferences",
    "resourceVersion",
    "uid",
)
_THEIR_OWN_KEYS = ("kubectl.kubernetes.io/", "kopf.zalando.org/", "dask.org/", "kubernetes.dask.org/")


def find_objects(roots: list[Value]) -> list[Value]:
    """The Kubernetes objects of a file, with any List unpacked."""
    objects = []
    for root in roots:
        if root["kind"].data == "List":
            for key in ("apiVersion", "kind", "metadata"):
                root[key].take()
            objects += root["items"].items()
        else:
            objects.append(root)
    return objects


def of_kind(objects: list[Value], kind: str) -> list[Value]:
    return [one for one in objects if one["kind"].data == kind]


def read_objects(objects: list[Value], kubernetes: Draft) -> list[ModelDraft]:
    """A model for each DaskCluster."""
    clusters: dict[str, Value] = {}
    for cluster in of_kind(objects, "DaskCluster"):
        name = cluster["metadata"]["name"]
        if clusters.setdefault(valid_name(name.text(), name), cluster) is not cluster:
            name.refuse("there is another DaskCluster of this name. Import one at a time.")
    members: dict[str, list[Value]] = {name: [] for name in clusters}
    for one in objects:
        kind = one["kind"].text()
        if kind not in ("DaskCluster", "DaskWorkerGroup", "DaskAutoscaler"):
            one.leave(f"this {kind or 'document'} is no part of a stack file, and is left out.")
        elif kind != "DaskCluster" and (owner := one["spec"]["cluster"].text()) not in clusters:
            one.leave(
                f"this {kind} is left out: the file has no cluster {owner!r}. {suggest(owner, clusters)}"
            )
        else:
            _carry_envelope(one, kubernetes)
            if kind != "DaskCluster":
                members[owner].append(one)
    return [_read_cluster(name, cluster, members[name]) for name, cluster in clusters.items()]


def _carry_envelope(one: Value, kubernetes: Draft) -> None:
    metadata = one["metadata"]
    for part in (one["apiVersion"], one["status"], *(metadata[key] for key in ("name", *_BOOKKEEPING))):
        part.take()
    for key in ("labels", "annotations"):
        for name, value in metadata[key].entries().items():
            if name.startswith(_THEIR_OWN_KEYS):
                value.take()
    namespace = metadata["namespace"]
    if "namespace" not in kubernetes.keys:
        if kubernetes.copy_text("namespace", namespace):
            kubernetes.put("create_namespace", False, namespace)
    elif namespace.text() not in ("", kubernetes.keys["namespace"]):
        namespace.note(f"a stack has one namespace, so this became {kubernetes.keys['namespace']}.")


def _read_cluster(name: str, cluster: Value, members: list[Value]) -> ModelDraft:
    model = ModelDraft(name)
    spec = cluster["spec"]
    _carry_pod(model.scheduler, "scheduler", spec["scheduler"], cluster)
    if timeout := spec["idleTimeout"]:
        model.scheduler.put(
            "idle_timeout", "never" if timeout.text() == "0" else f"{timeout.text()}s", timeout
        )

    owners = [(_DEFAULT_GROUP, cluster)]
    for one in of_kind(members, "DaskWorkerGroup"):
        group_name = one["metadata"]["name"].text().removeprefix(f"{name}-")
        if group_name == _DEFAULT_GROUP and one["metadata"]["ownerReferences"]:
            one.leave("this is the operator's copy of the cluster's own workers, and is left out.")
        else:
            owners.append((group_name, one))
    autoscalers = of_kind(members, "DaskAutoscaler")
    for spare in autoscalers[1:]:
        spare.leave("the cluster has a DaskAutoscaler already, so this one is left out.")
    for group_name, owner in owners:
        group, worker = model.add_group(group_name, owner["metadata"]["name"]), owner["spec"]["worker"]
        _carry_pod(group, "worker", worker, owner)
        # The operator scales only a cluster's default group.
        if owner is cluster and autoscalers:
            worker["replicas"].take()
            _carry_range(group, autoscalers[0]["spec"])
        else:
            limit_to_replicas(group, worker["replicas"], _REPLICAS)
    return model


def _carry_range(group: Draft, autoscaler: Value) -> None:
    group.copy_number("min", autoscaler["minimum"])
    group.copy_number("max", autoscaler["maximum"])
    bounds = [GroupSpec.model_validate({key: group.keys.get(key)}) for key in ("min", "max")]
    if bounds[0].min > bounds[1].max:
        autoscaler["minimum"].refuse(f"this is above the maximum of {bounds[1].max}. Lower it.")


def _carry_pod(draft: Draft, role: str, template: Value, owner: Value) -> None:
    pod = template["spec"]
    containers = pod["containers"].items()
    if role == "worker" and not containers:
        pod["containers"].refuse("the workers need a container with an image.")
    if container := next(
        (one for one in containers if one["name"].data == role), next(iter(containers), None)
    ):
        _carry_container(draft, role, container)
        pod_fields.carry_volumes(draft, pod["volumes"], container["volumeMounts"])
    pod_fields.carry_pull_secrets(draft, pod["imagePullSecrets"])
    pod_fields.carry_placement(draft, pod)
    # The operator hands an object's own labels and annotations down to its pods.
    for metadata in (owner["metadata"], template["metadata"]):
        for key in ("labels", "annotations"):
            for name, value in metadata[key].entries().items():
                text = value.text()
                if not name.startswith(_THEIR_OWN_KEYS):
                    draft.put(key, {name: text}, value)


def _carry_container(draft: Draft, role: str, container: Value) -> None:
    if image := container["image"]:
        pod_fields.carry_image(draft, image.text(), image)
    draft.copy_text("image_pull_policy", container["imagePullPolicy"])
    pod_fields.carry_resources(draft, container["resources"])
    carry_command(
        draft, role, carry_entrypoint(draft, container["command"].items(), container["args"].items())
    )
    pod_fields.carry_env(draft, container["env"])
    for key in ("name", "ports"):
        container[key].take()
