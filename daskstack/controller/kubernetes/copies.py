"""The objects of a generation that runs beside a model's own, made from the model's Deployments. Pure."""

import copy

from daskstack.controller.kubernetes.api import Object
from daskstack.controller.kubernetes.revisions import REVISION_ANNOTATION, revision_of
from daskstack.controller.platform import copied, copy_name
from daskstack.protocol import constants
from daskstack.protocol.units import Declaration, UnitKind

# Pulumi's mark on what it manages.
_MANAGED_BY = "app.kubernetes.io/managed-by"


def deployment(source: Object, generation: str, address: str, owner: Object) -> Object:
    """`address` is that of the model's own scheduler. The copy is deleted with its `owner`."""
    name, spec = copy_name(source["metadata"]["name"], generation), copy.deepcopy(source["spec"])
    # A Service has the name of its unit.
    service_name, dot, rest = address.partition(".")
    own_address = copy_name(service_name, generation) + dot + rest
    declaration = Declaration.from_json(source["metadata"]["annotations"][constants.DECLARATION_ANNOTATION])
    labels = {constants.UNIT_LABEL: name, constants.GENERATION_LABEL: generation}
    spec.pop("paused", None)
    spec |= {"replicas": int(declaration.kind is UnitKind.SCHEDULER), "selector": {"matchLabels": labels}}
    spec["template"]["metadata"]["labels"] |= labels
    for container in spec["template"]["spec"]["containers"]:
        for key in container.keys() & {"command", "args"}:
            container[key] = [own_address if word == address else word for word in container[key]]
        for variable in container.get("env", ()):
            if variable.get("value") == address:
                variable["value"] = own_address
        if container["name"] == constants.CONTAINER:
            container["env"].append({"name": constants.GENERATION_VARIABLE, "value": generation})
    annotations = {
        constants.DECLARATION_ANNOTATION: copied(declaration, generation, own_address).to_json(),
        REVISION_ANNOTATION: revision_of(source),
    }
    metadata = owned_metadata(name, source["metadata"]["labels"] | labels, owner) | {
        "annotations": annotations
    }
    return {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": spec}


def service(scheduler: Object) -> Object:
    """`scheduler` is the copied Deployment, as the API server returned it."""
    metadata = owned_metadata(scheduler["metadata"]["name"], scheduler["metadata"]["labels"], scheduler)
    ports = {"dask": constants.SCHEDULER_PORT, "http": constants.HTTP_PORT}
    spec = {
        "selector": scheduler["spec"]["selector"]["matchLabels"],
        "ports": [{"name": name, "port": port, "targetPort": name} for name, port in ports.items()],
    }
    return {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": spec}


def owned_metadata(name: str, labels: dict[str, str], owner: Object) -> Object:
    """The owner is a Deployment, unless it says otherwise."""
    identity = {"apiVersion": owner.get("apiVersion", "apps/v1"), "kind": owner.get("kind", "Deployment")}
    identity |= {key: owner["metadata"][key] for key in ("name", "uid")}
    return {
        "name": name,
        "labels": {key: value for key, value in labels.items() if key != _MANAGED_BY},
        # Blocking, so that `destroy` returns only when the copies have gone.
        "ownerReferences": [identity | {"blockOwnerDeletion": True}],
    }
