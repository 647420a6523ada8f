"""A stack's objects in a Kubernetes cluster."""

import asyncio
import base64
from typing import Any

import pulumi
from pulumi_kubernetes import Provider
from pulumi_kubernetes.apps.v1 import Deployment
from pulumi_kubernetes.core.v1 import ConfigMap, Namespace, Secret, Service, ServiceAccount
from pulumi_kubernetes.networking.v1 import NetworkPolicy
from pulumi_kubernetes.rbac.v1 import Role, RoleBinding

from daskstack.components.authority import Authority
from daskstack.components.code_archive import code_files
from daskstack.components.program import shared_by_program
from daskstack.components.site import SchedulerParts, Site
from daskstack.plan import GroupPlan, SchedulerPlan, StackPlan, UnitPlan
from daskstack.plan.kubernetes.manifests import Manifests
from daskstack.plan.kubernetes.pod_spec import Mounts, literal
from daskstack.protocol import constants
from daskstack.runtime.transport.discovery import SECRET_KEY
from daskstack.spec import ModelSpec
from daskstack.spec.values import as_text, is_deferred

_ANY_KUBERNETES_TYPE = "kubernetes:core/v1:Namespace"


class KubernetesSite(Site):
    def __init__(
        self,
        plan: StackPlan,
        authority: Authority,
        parent: pulumi.Resource,
        provider: pulumi.ProviderResource | None = None,
    ) -> None:
        self._plan, self._authority, self._parent = plan, authority, parent
        self._manifests = Manifests(plan)
        given = parent.get_provider(_ANY_KUBERNETES_TYPE) or provider
        self.provider = given or self._make_provider()
        self.namespace = None
        if plan.makes_namespace:
            cluster = given or (plan.spec.kubernetes.kubeconfig, plan.spec.kubernetes.context)
            self.namespace = shared_by_program((cluster, plan.namespace), self._make_namespace)
        # Auto-named: new content under a fixed name would make Pulumi replace every Deployment.
        self.code = ConfigMap(
            plan.object_name(role="code"),
            metadata=self._manifests.metadata(None),
            binary_data={name: base64.b64encode(data).decode() for name, data in code_files().items()},
            immutable=True,
            opts=self._options(parent),
        )
        self.network_policy = None
        if plan.spec.kubernetes.network_policy:
            self.network_policy = NetworkPolicy(
                plan.id, **self._manifests.network_policy(), opts=self._options(parent)
            )
        self.controller_address = self._manifests.controller_address
        self.controller = self._add_controller(plan.controller())

    def add_scheduler(self, plan: SchedulerPlan, model: ModelSpec, parent: pulumi.Resource) -> SchedulerParts:
        certificate = self._certificate(plan, constants.MODEL, plan.model, parent)
        manifest = self._manifests.scheduler(plan, self._mounts(plan, parent))
        return SchedulerParts(
            address=self._manifests.scheduler_address(plan.model),
            workload=self._scaled_deployment(plan, manifest, certificate, parent),
            certificate=certificate,
            service=Service(plan.name, **self._manifests.scheduler_service(plan), opts=self._options(parent)),
        )

    def add_group(
        self, plan: GroupPlan, scheduler: SchedulerParts, parent: pulumi.Resource
    ) -> pulumi.Resource:
        manifest = self._manifests.group(plan, self._mounts(plan, parent))
        return self._scaled_deployment(plan, manifest, scheduler.certificate, parent)

    def access(self) -> dict[str, Any]:
        spec = self._plan.spec.kubernetes
        place = {"namespace": self._plan.namespace, "kubeconfig": spec.kubeconfig, "context": spec.context}
        return {"kubernetes": {key: value for key, value in place.items() if value}}

    def publish(self, outputs: dict[str, Any]) -> pulumi.Resource:
        name = self._plan.object_name(role="outputs")
        secret: pulumi.Resource = Secret(
            name,
            metadata=self._manifests.metadata(name),
            string_data={SECRET_KEY: pulumi.Output.json_dumps(outputs, sort_keys=True)},
            opts=self._options(self._parent),
        )
        return secret

    def _prerequisites(self, plan: UnitPlan) -> list[pulumi.Resource]:
        """What must come before a unit's pods, and go after them."""
        return []

    def _make_provider(self) -> pulumi.ProviderResource:
        spec = self._plan.spec.kubernetes
        provider: pulumi.ProviderResource = Provider(
            self._plan.id,
            kubeconfig=spec.kubeconfig,
            context=spec.context,
            opts=pulumi.ResourceOptions(parent=self._parent),
        )
        return provider

    def _make_namespace(self) -> pulumi.Resource:
        namespace: pulumi.Resource = Namespace(
            self._plan.namespace, **self._manifests.namespace(), opts=self._options(self._parent)
        )
        return namespace

    def _add_controller(self, plan: UnitPlan) -> pulumi.Resource:
        manifests, options = self._manifests, self._options(self._parent)
        self.account = ServiceAccount(plan.name, **manifests.controller_account(plan), opts=options)
        self.role = Role(plan.name, **manifests.controller_role(plan), opts=options)
        binding = manifests.controller_binding(plan)
        self.binding = RoleBinding(
            plan.name,
            metadata=binding["metadata"],
            role_ref=binding["roleRef"],
            subjects=binding["subjects"],
            opts=self._options(self._parent, self.role),
        )
        self.service = Service(plan.name, **manifests.controller_service(plan), opts=options)
        certificate = self._certificate(plan, constants.CONTROLLER, constants.CONTROLLER, self._parent)
        deployment: pulumi.Resource = Deployment(
            plan.name,
            **manifests.controller(plan, self._mounts(plan, self._parent)),
            opts=self._options(
                self._parent, self.account, self.binding, certificate, *self._prerequisites(plan)
            ),
        )
        return deployment

    def _scaled_deployment(
        self, plan: UnitPlan, manifest: dict[str, Any], certificate: pulumi.Resource, parent: pulumi.Resource
    ) -> pulumi.Resource:
        controller_owns_the_count = pulumi.ResourceOptions(ignore_changes=["spec.replicas"])
        after = self._options(parent, certificate, *self._prerequisites(plan))
        options = pulumi.ResourceOptions.merge(after, controller_owns_the_count)
        deployment: pulumi.Resource = Deployment(plan.name, **manifest, opts=options)
        return deployment

    def _certificate(self, plan: UnitPlan, role: str, name: str, parent: pulumi.Resource) -> Any:
        return Secret(
            f"{plan.name}-tls",
            metadata=self._manifests.metadata(self._manifests.certificate_name(plan)),
            string_data=self._authority.issue(role, name).apply(lambda credentials: credentials.files()),
            opts=self._options(parent),
        )

    def _mounts(self, plan: UnitPlan, parent: pulumi.Resource) -> Mounts:
        # As plain text: were it the Secret's output, Pulumi would replace Deployments along with the Secret.
        certificate = self._manifests.certificate_name(plan)
        return Mounts(_name_of(self.code), certificate, self._deferred_env(plan, parent))

    def _deferred_env(self, plan: UnitPlan, parent: pulumi.Resource) -> dict[str, Any]:
        """Entries for variables that are outputs. Secret ones go through a Secret, not the pod's spec."""
        values = {
            name: value.apply(as_text) for name, value in plan.settings.env.items() if is_deferred(value)
        }
        if not values:
            return {}

        def by_secrecy(value: pulumi.Output[str], if_secret: Any, if_plain: Any) -> pulumi.Output[Any]:
            is_secret: pulumi.Output[bool] = pulumi.Output.from_input(
                asyncio.ensure_future(value.is_secret())
            )
            return is_secret.apply(lambda secret: if_secret if secret else if_plain)

        hidden = {name: by_secrecy(value, value, "") for name, value in values.items()}
        metadata, options = self._manifests.metadata(None), self._options(parent)
        holder = _name_of(
            Secret(f"{plan.name}-env", metadata=metadata, string_data=hidden, immutable=True, opts=options)
        )
        return {
            name: by_secrecy(
                value,
                {"name": name, "valueFrom": {"secretKeyRef": {"name": holder, "key": name}}},
                {"name": name, "value": value.apply(literal)},
            )
            for name, value in values.items()
        }

    def _options(self, parent: pulumi.Resource, *after: pulumi.Resource) -> pulumi.ResourceOptions:
        return pulumi.ResourceOptions(
            parent=parent,
            provider=parent.get_provider(_ANY_KUBERNETES_TYPE) or self.provider,
            depends_on=[*after, *([self.namespace] if self.namespace else [])],
        )


def _name_of(resource: Any) -> pulumi.Output[str]:
    # A Secret's metadata counts as secret, which would hide every Deployment's diff.
    return pulumi.Output.unsecret(resource.metadata.apply(lambda metadata: metadata and metadata.get("name")))
