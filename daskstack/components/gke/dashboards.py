"""Dashboards on the internet, for those whom Identity-Aware Proxy lets in."""

from collections.abc import Collection

import pulumi
from pulumi_gcp import compute, iap, projects
from pulumi_kubernetes.apiextensions import CustomResource
from pulumi_kubernetes.networking.v1 import Ingress

from daskstack.components.gke.cluster import GkeCluster
from daskstack.components.gke.pool import ANY_GOOGLE_TYPE
from daskstack.plan.gke.dashboards import Dashboards


class ExposedDashboards:
    """`models` may still grow: it is read once the program has declared everything."""

    def __init__(
        self,
        plan: Dashboards,
        models: Collection[str],
        cluster: GkeCluster,
        in_cluster: pulumi.ResourceOptions,
    ) -> None:
        name, project, parent = plan.name, cluster.spec.project, in_cluster.parent
        assert parent is not None
        google = pulumi.ResourceOptions(
            parent=parent,
            provider=parent.get_provider(ANY_GOOGLE_TYPE) or cluster.get_provider(ANY_GOOGLE_TYPE),
            depends_on=list(cluster.apis.values()),
        )
        if cluster.spec.enable_apis:
            api = projects.Service(
                name, project=project, service="iap.googleapis.com", disable_on_destroy=False, opts=google
            )
            google = google.merge(pulumi.ResourceOptions(depends_on=[api]))
        self.address = compute.GlobalAddress(name, name=name, project=project, opts=google)
        # GKE names the backends itself, so the grant is on the project, and only for these hosts.
        only_here = {"title": name, "expression": f'request.host.endsWith(".{plan.spec.domain}")'}
        self.grants = [
            iap.WebIamMember(
                f"{name}/{viewer}",
                project=project,
                role="roles/iap.httpsResourceAccessor",
                member=viewer,
                condition=only_here,
                opts=google,
            )
            for viewer in plan.spec.viewers
        ]
        self.backend = CustomResource(
            name, api_version="cloud.google.com/v1", kind="BackendConfig", **plan.backend(), opts=in_cluster
        )
        declared = pulumi.Output.from_input(None).apply(lambda _: list(models))
        self.certificate = None
        if not plan.spec.tls_secret:
            self.certificate = CustomResource(
                name,
                api_version="networking.gke.io/v1",
                kind="ManagedCertificate",
                metadata=plan.certificate(())["metadata"],
                spec=declared.apply(lambda names: plan.certificate(names)["spec"]),
                opts=in_cluster,
            )
        self.ingress = Ingress(
            name,
            metadata=plan.ingress(())["metadata"],
            spec=declared.apply(lambda names: plan.ingress(names)["spec"]),
            opts=in_cluster.merge(pulumi.ResourceOptions(depends_on=[self.address, self.backend])),
        )
