"""The pod template that the controller, schedulers and workers share."""

from dataclasses import dataclass, field
from typing import Any

from pydantic.alias_generators import to_camel

from daskstack.plan.kubernetes import entrypoint_probe, stop_hook
from daskstack.plan.kubernetes.template_overlay import mount_paths_of
from daskstack.plan.units import GroupPlan, UnitPlan
from daskstack.protocol import constants
from daskstack.protocol.job_manifest import CODE_FOLDER, GPU_RESOURCE, literal
from daskstack.protocol.quantities import format_bytes, format_cores
from daskstack.protocol.units import UnitKind
from daskstack.spec import KubernetesSpec, SecretRef, Toleration, Volume
from daskstack.spec.pod_template import DISK_RESOURCE

Manifest = dict[str, Any]

TLS_FOLDER = "/opt/daskstack/tls"
ISTIO_LABEL = "sidecar.istio.io/inject"
SAFE_TO_EVICT = "cluster-autoscaler.kubernetes.io/safe-to-evict"

_SHARED_MEMORY = "/dev/shm"


@dataclass(frozen=True)
class Mounts:
    """The generated names of the code's ConfigMap and the certificate's Secret."""

    code: Any
    tls: Any
    # Finished `env` entries, for variables whose values Pulumi has yet to compute.
    deferred_env: dict[str, Any] = field(default_factory=dict)


def template(
    plan: UnitPlan,
    mounts: Mounts,
    *,
    args: list[str],
    env: dict[str, Any],
    ports: dict[str, int],
    probe: Manifest | None,
) -> Manifest:
    settings = plan.settings
    volumes, volume_mounts = _volumes(plan, mounts)
    container = without_empty(
        name=constants.CONTAINER,
        image=settings.image,
        imagePullPolicy=settings.image_pull_policy,
        **_start(plan, args),
        env=[
            {"name": constants.INSTANCE_VARIABLE, "valueFrom": {"fieldRef": {"fieldPath": "metadata.name"}}},
            *(_entry(name, env[name], mounts) for name in sorted(env)),
        ],
        ports=[{"name": name, "containerPort": port} for name, port in ports.items()],
        resources=resources(plan),
        readinessProbe=probe and {"periodSeconds": 2, "timeoutSeconds": 5, "failureThreshold": 30} | probe,
        terminationMessagePolicy="FallbackToLogsOnError",
        volumeMounts=volume_mounts,
    )
    # Workers dial each other by pod address and bring their own TLS, which a mesh's proxy breaks.
    mesh = {} if ISTIO_LABEL in settings.annotations else {ISTIO_LABEL: "false"}
    # The cluster autoscaler may move only the controller: evicting a scheduler or a worker loses work.
    may_be_evicted = "true" if plan.kind is UnitKind.CONTROLLER else "false"
    shield = {SAFE_TO_EVICT: may_be_evicted}
    return {
        "metadata": {
            "labels": mesh | settings.labels | plan.labels,
            "annotations": shield | settings.annotations,
        },
        "spec": without_empty(
            containers=[container],
            volumes=volumes,
            nodeSelector=plan.placement.node_selector,
            tolerations=[toleration_manifest(toleration) for toleration in plan.placement.tolerations],
            priorityClassName=plan.priority_class,
            imagePullSecrets=[{"name": name} for name in settings.image_pull_secrets],
            serviceAccountName=settings.service_account,
            automountServiceAccountToken=False,
            # Dask would read a Service's DASK_..._PORT variables as its own settings.
            enableServiceLinks=False,
            # As a container's first process, Python would miss a SIGTERM that comes while it starts.
            shareProcessNamespace=True,
        ),
    }


def secure(template: Manifest, kubernetes: KubernetesSpec) -> Manifest:
    """Meet the Pod Security Standard that the stack asks for."""
    pod = template["spec"]
    # A pod_template may have its own settings, which stay where the standard allows.
    pod["securityContext"] = {"seccompProfile": {"type": "RuntimeDefault"}} | pod.get("securityContext", {})
    if kubernetes.pod_security == "restricted":
        pod["securityContext"] = {"runAsUser": kubernetes.run_as_user} | pod["securityContext"]
        pod["securityContext"]["runAsNonRoot"] = True
        for container in (*pod["containers"], *pod.get("initContainers", ())):
            container["securityContext"] = container.get("securityContext", {}) | {
                "allowPrivilegeEscalation": False,
                "capabilities": {"drop": ["ALL"]},
            }
    return template


def without_empty(**fields: Any) -> Manifest:
    """Kubernetes drops empty fields, and a refresh would then see a difference."""
    return {
        key: value
        for key, value in fields.items()
        if value is not None and not (isinstance(value, list | dict | str) and not value)
    }


def _start(plan: UnitPlan, args: list[str]) -> Manifest:
    """daskstack's command line is the whole of `args`, or of `command` where there are no `args`."""
    if plan.kind is UnitKind.SCHEDULER and plan.gpus:
        args = ["python", f"{CODE_FOLDER}/{constants.CODE_ARCHIVE}", "with-gpu-driver", *args]
    line, entrypoint = [literal(argument) for argument in args], plan.settings.entrypoint
    if entrypoint:
        return {"command": [literal(word) for word in entrypoint], "args": line}
    if entrypoint is not None:
        # Kubernetes takes an empty command for the image's own.
        return {"command": line}
    has_own_command = isinstance(plan, GroupPlan) and plan.template and plan.template.command
    if has_own_command or plan.kind is UnitKind.CONTROLLER:
        return {"args": line}
    # No command, so that the image's entrypoint still activates its environment.
    return {"args": line, "livenessProbe": entrypoint_probe.probe()}


def _entry(name: str, value: Any, mounts: Mounts) -> Any:
    if isinstance(value, SecretRef):
        reference = without_empty(name=value.secret, key=value.key, optional=value.optional or None)
        return {"name": name, "valueFrom": {"secretKeyRef": reference}}
    return (
        without_empty(name=name, value=literal(value))
        if isinstance(value, str)
        else mounts.deferred_env[name]
    )


def resources(plan: UnitPlan) -> Manifest:
    requests = {"cpu": format_cores(plan.cores), "memory": format_bytes(plan.memory)}
    gpus = {GPU_RESOURCE: str(plan.gpus)} if plan.gpus else {}
    if not isinstance(plan, GroupPlan):
        # No CPU limit unless asked for: one below a core would only slow its start.
        cores = {"cpu": format_cores(plan.cpu_limit)} if plan.cpu_limit else {}
        return {"requests": requests | gpus, "limits": cores | {"memory": requests["memory"]} | gpus}
    if plan.disk:
        requests[DISK_RESOURCE] = format_bytes(plan.disk)
    return {"requests": requests | gpus, "limits": requests | gpus}


def toleration_manifest(toleration: Toleration) -> Manifest:
    return without_empty(**{to_camel(key): value for key, value in toleration})


def _volumes(plan: UnitPlan, mounts: Mounts) -> tuple[list[Manifest], list[Manifest]]:
    volumes: list[Manifest] = [
        {"name": constants.CODE_VOLUME, "configMap": {"name": mounts.code}},
        {"name": "daskstack-tls", "secret": {"secretName": mounts.tls}},
    ]
    volume_mounts: list[Manifest] = [
        {"name": constants.CODE_VOLUME, "mountPath": CODE_FOLDER, "readOnly": True},
        {"name": "daskstack-tls", "mountPath": TLS_FOLDER, "readOnly": True},
    ]
    if isinstance(plan, GroupPlan):
        volumes.append({"name": stop_hook.VOLUME, "emptyDir": {"medium": "Memory"}})
        volume_mounts.append({"name": stop_hook.VOLUME, "mountPath": stop_hook.MOUNT_PATH})
    declared = plan.settings.volumes
    taken = {volume.mount_path for volume in declared.values()}
    if isinstance(plan, GroupPlan) and _SHARED_MEMORY not in taken | mount_paths_of(plan.template):
        # A container's own 64 MiB is too little for data loaders. This counts against the pod's memory.
        volumes.append({"name": "daskstack-shm", "emptyDir": {"medium": "Memory"}})
        volume_mounts.append({"name": "daskstack-shm", "mountPath": _SHARED_MEMORY})
    for name, volume in sorted(declared.items()):
        volumes.append({"name": name, **_source(volume)})
        volume_mounts.append(
            without_empty(
                name=name,
                mountPath=volume.mount_path,
                subPath=volume.sub_path,
                readOnly=volume.read_only or None,
            )
        )
    return volumes, volume_mounts


def _source(volume: Volume) -> Manifest:
    if volume.claim:
        return {"persistentVolumeClaim": {"claimName": volume.claim}}
    if volume.config_map:
        return {"configMap": {"name": volume.config_map}}
    if volume.secret:
        return {"secret": {"secretName": volume.secret}}
    return {kind: options or {} for kind, options in (volume.source or {}).items()}
