"""`DaskStack`: everything that one stack file declares."""

from collections.abc import Mapping
from typing import Any

import pulumi

from daskstack import contract
from daskstack.components.authority import Authority
from daskstack.components.model import ModelCluster
from daskstack.components.program import shared_by_program
from daskstack.components.site import Site
from daskstack.errors import Problem, SpecError
from daskstack.plan import StackPlan
from daskstack.runtime.outputs import EXPORT_NAME, VERSION
from daskstack.spec import StackSpec


class DaskStack(pulumi.ComponentResource):
    """A certificate authority, a controller, and a `ModelCluster` for each of the spec's models.

    A Kubernetes provider in `opts` takes the place of the spec's `kubeconfig` and `context`.

    Attributes:
        models: the stack's `ModelCluster`s by name, with those added later.
        controller: the controller's Deployment, or on `local` its process.
        namespace: the Namespace, if the stack made it.
        outputs_secret: the Secret that jobs in the cluster mount.
        site: the target's other resources.
    """

    def __init__(
        self, name: str, spec: StackSpec | Mapping[str, Any], opts: pulumi.ResourceOptions | None = None
    ) -> None:
        self.spec = spec if isinstance(spec, StackSpec) else StackSpec.model_validate(spec)
        self.plan = StackPlan(pulumi.get_stack(), name, self.spec)
        super().__init__("daskstack:index:DaskStack", name, None, opts)

        self.authority = Authority(self.plan.id, self.spec.certificates, pulumi.ResourceOptions(parent=self))
        self.site = self._build_site()
        self.controller, self.namespace = self.site.controller, self.site.namespace
        self._client = self.authority.issue(contract.CLIENT, contract.CLIENT)
        self.models: dict[str, ModelCluster] = {}
        for model_name, model in self.spec.models.items():
            ModelCluster(model_name, model, stack=self)
        self.outputs_secret = self.site.publish(self.outputs)
        self.register_outputs({"controller": self.site.controller_address})

    @property
    def outputs(self) -> dict[str, Any]:
        """What `daskstack.connect` needs. The client's key is a secret output."""
        public = pulumi.Output.unsecret
        return {
            "version": VERSION,
            "env": self.plan.env,
            "name": self.plan.name,
            "id": self.plan.id,
            "target": self.spec.target,
            "controller": self.site.controller_address,
            "models": {
                name: {"address": model.address, "groups": list(model.groups)}
                for name, model in self.models.items()
            },
            "tls": {
                "ca": public(self._client.apply(lambda client: client.ca)),
                "cert": public(self._client.apply(lambda client: client.cert)),
                "key": pulumi.Output.secret(self._client.apply(lambda client: client.key)),
                "expires": self.authority.expires,
            },
            **self.site.access(),
        }

    def export(self) -> None:
        """Export the outputs as `daskstack`, or as `daskstack-<name>` if another stack took that."""
        first = shared_by_program(EXPORT_NAME, lambda: self)
        pulumi.export(EXPORT_NAME if first is self else f"{EXPORT_NAME}-{self.plan.name}", self.outputs)

    def _build_site(self) -> Site:
        # Imported here, so that a target does not wait for another's SDK to load.
        if self.spec.target == "local":
            from daskstack.components.local.site import LocalSite

            return LocalSite(self.plan, self.authority, self)
        if self.spec.target == "kubernetes":
            from daskstack.components.kubernetes.site import KubernetesSite

            return KubernetesSite(self.plan, self.authority, self)
        raise SpecError([Problem(("target",), "this release deploys to local and kubernetes only.")])
