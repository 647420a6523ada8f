"""From a file of either kind to a stack file, with notes on all that it lacks."""

from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from daskstack.errors import Problem, SpecError
from daskstack.importing import helm, operator
from daskstack.importing.draft import Draft, ModelDraft
from daskstack.importing.source import Ledger, Value
from daskstack.importing.yaml_writer import render
from daskstack.spec import KubernetesSpec, PodSettings, StackSpec
from daskstack.spec.values import check_name
from daskstack.spec.yaml_reader import read_documents

_HELM_MODEL = "dask"
_PROBES = "daskstack sets its own probes"
_UNMOUNTED = "Dask's container does not mount it"
_SERVICE = "daskstack makes the Service, and jobs outside the cluster connect through a tunnel"
# Why a key is left out, where there is more to say than that it has no counterpart.
_REASONS = {
    "affinity": "place pods with pool or node_selector",
    "containers": "a pod has one container",
    "custom_scheduler_url": "workers belong to their model's scheduler",
    "envFrom": "name each variable under env",
    "jupyter": "daskstack runs no notebook. Call daskstack.connect from your own",
    "livenessProbe": _PROBES,
    "mounts": _UNMOUNTED,
    "readinessProbe": _PROBES,
    "service": _SERVICE,
    "serviceType": _SERVICE,
    "volumes": _UNMOUNTED,
}


@dataclass(frozen=True)
class Converted:
    text: str
    # What was left out or changed, each with its place in the source.
    notes: list[Problem]


def convert(path: Path, name: str | None = None) -> Converted:
    """Read Helm values or the operator's objects. `name` names the model."""
    ledgers = _open(path)
    kubernetes = Draft(KubernetesSpec)
    models = _read([ledger.root for ledger in ledgers], kubernetes, str(path))
    if name is not None:
        models = [_renamed(models, name)]
    stack = _assemble(models, kubernetes)
    for ledger in ledgers:
        for value in list(ledger.untaken()):
            key = next(part for part in reversed(value.path) if isinstance(part, str))
            value.note(f"left out: {_REASONS.get(key, 'the import has no counterpart for it')}.")
    unique = dict.fromkeys(note for ledger in ledgers for note in ledger.notes)
    notes = sorted(unique, key=lambda note: note.line or 0)
    try:
        StackSpec.model_validate(stack)
    except SpecError as error:
        # Only what no single value shows, such as a cluster without a usable image.
        faults = [replace(problem, file=f"the stack made from {path}") for problem in error.problems]
        raise SpecError([*notes, *faults]) from None
    return Converted(render(stack, path.name, notes), notes)


def _open(path: Path) -> list[Ledger]:
    try:
        documents = read_documents(path, str(path))
    except OSError as error:
        raise SpecError([Problem((), f"cannot read {path}: {error.strerror}.")]) from None
    if problems := [problem for document in documents for problem in document.problems]:
        raise SpecError(problems)
    return [Ledger(document) for document in documents]


def _read(roots: list[Value], kubernetes: Draft, file: str) -> list[ModelDraft]:
    objects = operator.find_objects(roots)
    if operator.of_kind(objects, "DaskCluster"):
        return operator.read_objects(objects, kubernetes)
    if len(roots) == 1 and (values := helm.find_values(roots[0])):
        return [helm.read_values(values, _HELM_MODEL)]
    message = (
        "this holds neither a DaskCluster nor one set of values for the Dask chart. Give the output of "
        "`kubectl get daskclusters,daskworkergroups,daskautoscalers -o yaml` "
        "or of `helm get values RELEASE --all -o yaml`."
    )
    raise SpecError([Problem((), message, file)])


def _renamed(models: list[ModelDraft], name: str) -> ModelDraft:
    try:
        if len(models) > 1:
            raise ValueError(f"the file holds {len(models)} clusters, and each keeps its name. Leave it out.")
        return replace(models[0], name=check_name(name))
    except ValueError as error:
        raise SpecError([Problem(("--name",), str(error))]) from None


def _assemble(models: list[ModelDraft], kubernetes: Draft) -> dict[str, Any]:
    groups: dict[str, Any] = {}
    entries: dict[str, Any] = {}
    for model in models:
        names = []
        for name, group in model.groups.items():
            # Groups are declared for the whole stack, so those of two clusters must not share a name.
            while name in groups:
                name = f"{model.name}-{name}"
            groups[name] = group.keys
            names.append(name)
        shared = _lift_shared(model)
        scheduler = {"scheduler": model.scheduler.keys} if model.scheduler.keys else {}
        entries[model.name] = shared | {"groups": names} | scheduler
    cluster = {"kubernetes": kubernetes.keys} if kubernetes.keys else {}
    return {"target": "kubernetes", **cluster, "groups": groups, "models": entries}


def _lift_shared(model: ModelDraft) -> dict[str, Any]:
    """Move to the model its default group's image, and the settings that all its pods have alike."""
    default, *others = (draft.keys for draft in (*model.groups.values(), model.scheduler))
    shared = {
        key: value
        for key, value in default.items()
        if key == "image"
        or (key in PodSettings.model_fields and all(keys.get(key) == value for keys in others))
    }
    # A scheduler that runs the workers' image needs their credentials for it.
    if "image" not in model.scheduler.keys and "image_pull_secrets" in default.keys() - shared.keys():
        model.scheduler.keys.setdefault("image_pull_secrets", list(default["image_pull_secrets"]))
    for keys in (default, *others):
        for key, value in shared.items():
            if keys.get(key) == value:
                del keys[key]
    return shared
