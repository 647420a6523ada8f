"""The one list of a stack's Kubernetes objects. The components create it, and `render` prints it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from daskstack.plan.gke import manifests as gke
from daskstack.plan.gke.dashboards import Dashboards
from daskstack.plan.kubernetes import cron_jobs, kinds, placeholders
from daskstack.plan.kubernetes.manifests import Manifests
from daskstack.plan.kubernetes.pod_spec import Manifest, Mounts
from daskstack.plan.kubernetes.rooms import RoomPlan, room_of
from daskstack.plan.schedule_files import ScheduleFiles
from daskstack.plan.schedules import SchedulePlan, plan_schedules
from daskstack.plan.units import GroupPlan, SchedulerPlan, StackPlan, UnitPlan
from daskstack.protocol.constants import VARIABLES_SUFFIX
from daskstack.protocol.outputs import SECRET_KEY
from daskstack.spec import ConfigRef, ModelSpec


@dataclass(frozen=True)
class KubeObject:
    kind: kinds.Kind
    # Its name in Pulumi's state. Changing that replaces the object.
    name: str
    manifest: Manifest
    # The keys of the objects of the same list that must exist before it.
    after: tuple[str, ...] = ()
    # Whether the controller, and not Pulumi, owns its `replicas`.
    is_scaled: bool = False
    # Whether the controller, and not Pulumi, deletes it when it is replaced: running jobs may still mount it.
    is_retained: bool = False


# Keyed by what each object is for, and in the order in which they are created.
Objects = dict[str, KubeObject]


def namespace(manifests: Manifests) -> KubeObject:
    return KubeObject(kinds.NAMESPACE, manifests.stack.namespace, manifests.namespace())


def priority_class(manifests: Manifests) -> KubeObject:
    name = manifests.stack.object_name(role="priority")
    return KubeObject(kinds.PRIORITY_CLASS, name, manifests.services_priority_class())


def controller_account(manifests: Manifests, plan: UnitPlan) -> KubeObject:
    """It also owns the retained objects, so that `destroy` takes them with it."""
    return KubeObject(kinds.SERVICE_ACCOUNT, plan.name, manifests.controller_account(plan))


def of_controller(manifests: Manifests, plan: UnitPlan, mounts: Mounts) -> Objects:
    """With those that the whole stack shares."""
    stack, name, objects = manifests.stack, plan.name, {}
    if stack.spec.kubernetes.network_policy:
        objects["network_policy"] = KubeObject(kinds.NETWORK_POLICY, stack.id, manifests.network_policy())
    if stack.spec.kubernetes.disruption_budgets:
        schedulers = manifests.scheduler_budget()
        objects["schedulers"] = KubeObject(
            kinds.DISRUPTION_BUDGET, schedulers["metadata"]["name"], schedulers
        )
        objects["budget"] = KubeObject(kinds.DISRUPTION_BUDGET, name, manifests.controller_budget(plan))
    objects |= {
        "role": KubeObject(kinds.ROLE, name, manifests.controller_role(plan)),
        "binding": _binding(manifests, plan, name),
        "service": KubeObject(kinds.SERVICE, name, manifests.controller_service(plan)),
        "workload": KubeObject(
            kinds.DEPLOYMENT, name, manifests.controller(plan, mounts), after=("binding",)
        ),
    }
    if stack.spec.target == "gke" and stack.spec.gke.managed_prometheus:
        monitoring = {"metadata": manifests.metadata(name), "spec": gke.monitoring_spec(plan)}
        objects["monitoring"] = KubeObject(kinds.POD_MONITORING, name, monitoring)
    return objects


def of_warm(manifests: Manifests, controller: UnitPlan) -> Objects:
    """What all placeholders share."""
    name = manifests.stack.object_name(role="warm")
    return {
        "priority_class": KubeObject(kinds.PRIORITY_CLASS, name, placeholders.priority_class(manifests)),
        "role": KubeObject(kinds.ROLE, name, placeholders.role(manifests, name)),
        "binding": _binding(manifests, controller, name),
    }


def of_room(manifests: Manifests, plan: RoomPlan) -> Objects:
    manifest = placeholders.deployment(manifests, plan)
    return {"workload": KubeObject(kinds.DEPLOYMENT, plan.name, manifest, is_scaled=True)}


def _binding(manifests: Manifests, controller: UnitPlan, role: str) -> KubeObject:
    manifest = manifests.controller_binding(controller, role)
    return KubeObject(kinds.ROLE_BINDING, role, manifest, after=("role",))


def of_dashboards(dashboards: Dashboards, models: Iterable[str]) -> Objects:
    name = dashboards.name
    objects = {"backend": KubeObject(kinds.BACKEND_CONFIG, name, dashboards.backend())}
    if not dashboards.spec.tls_secret:
        objects["certificate"] = KubeObject(kinds.MANAGED_CERTIFICATE, name, dashboards.certificate(models))
    objects["ingress"] = KubeObject(kinds.INGRESS, name, dashboards.ingress(models), after=("backend",))
    return objects


def of_scheduler(
    manifests: Manifests, plan: SchedulerPlan, model: ModelSpec, mounts: Mounts, revision: Any = None
) -> Objects:
    """With those that the whole model shares."""
    objects = {}
    if account := manifests.stack.account(plan.model, model):
        metadata = manifests.metadata(account, annotations=gke.acting_as(model.google_service_account))
        manifest = {"metadata": metadata, "automountServiceAccountToken": False}
        objects["account"] = KubeObject(kinds.SERVICE_ACCOUNT, account, manifest)
    deployment = KubeObject(
        kinds.DEPLOYMENT,
        plan.name,
        manifests.scheduler(plan, mounts, revision),
        after=tuple(objects),
        is_scaled=True,
    )
    service = KubeObject(kinds.SERVICE, plan.name, manifests.scheduler_service(plan))
    return objects | {"service": service, "workload": deployment}


def of_group(manifests: Manifests, plan: GroupPlan, mounts: Mounts, revision: Any = None) -> Objects:
    return {
        "workload": KubeObject(
            kinds.DEPLOYMENT, plan.name, manifests.group(plan, mounts, revision), is_scaled=True
        )
    }


def of_schedule(manifests: Manifests, plan: SchedulePlan, mounts: Mounts, files: Sequence[Any]) -> Objects:
    manifest = cron_jobs.cron_job(manifests, plan, mounts, files)
    return {"workload": KubeObject(kinds.CRON_JOB, plan.name, manifest)}


def schedule_file(
    manifests: Manifests, plan: SchedulePlan, digest: str, owner: Any = None
) -> list[KubeObject]:
    """The script or the archive, in parts. Other schedules with the same file may mount them too.

    They are not named for the digest: after a failed `up` and a return to the earlier code, Pulumi would
    count on ConfigMaps that the controller has deleted.
    """
    role = "script" if digest == plan.files.script_digest else "modules"
    return [
        KubeObject(
            kinds.CONFIG_MAP,
            f"{plan.name}-{role}-{number}",
            {"metadata": _retained(manifests, owner), "binaryData": part, "immutable": True},
            is_retained=True,
        )
        for number, part in enumerate(cron_jobs.file_parts(plan.files.contents[digest]))
    ]


def code(manifests: Manifests, files: Any, owner: Any = None) -> KubeObject:
    """`files` are in Base64. Pulumi names it: new content under one name would replace every Deployment."""
    manifest = {"metadata": _retained(manifests, owner), "binaryData": files, "immutable": True}
    return KubeObject(kinds.CONFIG_MAP, manifests.stack.object_name(role="code"), manifest, is_retained=True)


def certificate(manifests: Manifests, plan: UnitPlan, files: Any) -> KubeObject:
    manifest = {"metadata": manifests.metadata(manifests.certificate_name(plan)), "stringData": files}
    return KubeObject(kinds.SECRET, f"{plan.name}-tls", manifest)


def secret_variables(
    manifests: Manifests, plan: UnitPlan, values: Mapping[str, Any], owner: Any = None
) -> KubeObject:
    manifest = {"metadata": _retained(manifests, owner), "stringData": values, "immutable": True}
    return KubeObject(kinds.SECRET, plan.name + VARIABLES_SUFFIX, manifest, is_retained=True)


def _retained(manifests: Manifests, owner: Any) -> Manifest:
    """`owner` is the uid of the controller's account."""
    account, name = kinds.SERVICE_ACCOUNT, manifests.stack.object_name(role="controller")
    reference = {"apiVersion": account.api_version, "kind": account.name, "name": name, "uid": owner}
    return manifests.metadata(None) | {"ownerReferences": [reference | {"blockOwnerDeletion": True}]}


def outputs(manifests: Manifests, document: Any) -> KubeObject:
    name = manifests.stack.object_name(role="outputs")
    manifest = {"metadata": manifests.metadata(name), "stringData": {SECRET_KEY: document}}
    return KubeObject(kinds.SECRET, name, manifest)


def render(stack: StackPlan, files: dict[str, ScheduleFiles] | None = None) -> list[Manifest]:
    """Everything but the Secrets and the ConfigMaps with code. `files` are those of the schedules."""
    manifests, controller = Manifests(stack), stack.controller()
    listed = [namespace(manifests)] if stack.makes_namespace else []
    listed += [priority_class(manifests)] if stack.priority_class else []
    listed.append(controller_account(manifests, controller))
    listed += of_controller(manifests, controller, _mounts(manifests, controller)).values()
    if stack.dashboards:
        listed += of_dashboards(Dashboards(manifests, stack.dashboards), stack.spec.models).values()
    rooms: dict[str, RoomPlan] = {}
    for name, model in stack.spec.models.items():
        scheduler = stack.scheduler(name, model)
        listed += of_scheduler(manifests, scheduler, model, _mounts(manifests, scheduler)).values()
        for group in stack.groups(name, model):
            listed += of_group(manifests, group, _mounts(manifests, group)).values()
            if group.warm:
                room = room_of(stack, group)
                rooms[room.name] = room
    listed += of_warm(manifests, controller).values() if rooms else []
    listed += [one for room in rooms.values() for one in of_room(manifests, room).values()]
    names: dict[str, list[str]] = {}
    for plan in plan_schedules(stack, files):
        for digest in plan.files.contents.keys() - names.keys():
            names[digest] = [part.name for part in schedule_file(manifests, plan, digest)]
        mounted = [name for digest in plan.files.contents for name in names[digest]]
        listed += of_schedule(manifests, plan, _mounts(manifests, plan.scheduler), mounted).values()
    return [{"apiVersion": one.kind.api_version, "kind": one.kind.name, **one.manifest} for one in listed]


def _mounts(manifests: Manifests, plan: UnitPlan) -> Mounts:
    """With the names that Pulumi would complete."""
    secret = secret_variables(manifests, plan, {}).name
    from_config = {
        name: {"name": name, "valueFrom": {"secretKeyRef": {"name": secret, "key": name}}}
        for name, value in plan.settings.env.items()
        if isinstance(value, ConfigRef)
    }
    return Mounts(code(manifests, {}).name, manifests.certificate_name(plan), from_config)
