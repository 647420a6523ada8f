"""All of a stack's Kubernetes objects at once, for people and policy tools to review."""

from collections.abc import Iterator

from daskstack.plan.gke.dashboards import Dashboards
from daskstack.plan.kubernetes.manifests import Manifests
from daskstack.plan.kubernetes.pod_spec import Manifest, Mounts
from daskstack.plan.units import StackPlan, UnitPlan
from daskstack.spec import ConfigRef, ModelSpec

_RBAC = "rbac.authorization.k8s.io/v1"
_VERSIONS = {
    "BackendConfig": "cloud.google.com/v1",
    "Deployment": "apps/v1",
    "Ingress": "networking.k8s.io/v1",
    "ManagedCertificate": "networking.gke.io/v1",
    "NetworkPolicy": "networking.k8s.io/v1",
    "PodMonitoring": "monitoring.googleapis.com/v1",
    "Role": _RBAC,
    "RoleBinding": _RBAC,
}


def render(stack: StackPlan) -> list[Manifest]:
    """Everything but the Secrets and the code's ConfigMap."""
    return [
        {"apiVersion": _VERSIONS.get(kind, "v1"), "kind": kind, **manifest}
        for kind, manifest in _objects(Manifests(stack))
    ]


def _objects(manifests: Manifests) -> Iterator[tuple[str, Manifest]]:
    stack, controller = manifests.stack, manifests.stack.controller()
    if stack.makes_namespace:
        yield "Namespace", manifests.namespace()
    if stack.spec.kubernetes.network_policy:
        yield "NetworkPolicy", manifests.network_policy()
    yield "ServiceAccount", manifests.controller_account(controller)
    yield "Role", manifests.controller_role(controller)
    yield "RoleBinding", manifests.controller_binding(controller)
    yield "Service", manifests.controller_service(controller)
    yield "Deployment", manifests.controller(controller, _mounts(manifests, controller))
    if stack.spec.target == "gke" and stack.spec.gke.managed_prometheus:
        yield "PodMonitoring", manifests.controller_monitoring(controller)
    if stack.dashboards:
        dashboards = Dashboards(manifests, stack.dashboards)
        yield "BackendConfig", dashboards.backend()
        if not stack.dashboards.tls_secret:
            yield "ManagedCertificate", dashboards.certificate(stack.spec.models)
        yield "Ingress", dashboards.ingress(stack.spec.models)
    for name, model in stack.spec.models.items():
        yield from _model(manifests, name, model)


def _model(manifests: Manifests, name: str, model: ModelSpec) -> Iterator[tuple[str, Manifest]]:
    stack, scheduler = manifests.stack, manifests.stack.scheduler(name, model)
    if account := stack.account(name, model):
        yield "ServiceAccount", manifests.model_account(account, model.google_service_account)
    yield "Service", manifests.scheduler_service(scheduler)
    yield "Deployment", manifests.scheduler(scheduler, _mounts(manifests, scheduler))
    for group in stack.groups(name, model):
        yield "Deployment", manifests.group(group, _mounts(manifests, group))


def _mounts(manifests: Manifests, plan: UnitPlan) -> Mounts:
    from_config = {
        name: {"name": name, "valueFrom": {"secretKeyRef": {"name": f"{plan.name}-env", "key": name}}}
        for name, value in plan.settings.env.items()
        if isinstance(value, ConfigRef)
    }
    return Mounts(manifests.stack.object_name(role="code"), manifests.certificate_name(plan), from_config)
