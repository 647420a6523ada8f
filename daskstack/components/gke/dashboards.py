"""Dashboards on the internet, for those whom Identity-Aware Proxy lets in."""

from collections.abc import Collection
from dataclasses import replace

import pulumi
from pulumi_gcp import compute, iap, projects

from daskstack.components.gke.cluster import GkeCluster
from daskstack.components.gke.pool import ANY_GOOGLE_TYPE
from daskstack.components.kubernetes.resources import create_all
from daskstack.plan.gke.dashboards import Dashboards
from daskstack.plan.kubernetes.objects import KubeObject, of_dashboards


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
        declared = pulumi.Output.from_input(None).apply(lambda _: of_dashboards(plan, models))

        def with_every_model(key: str, planned: KubeObject) -> KubeObject:
            spec = declared.apply(lambda objects: objects[key].manifest["spec"])
            return replace(planned, manifest=planned.manifest | {"spec": spec})

        objects = {key: with_every_model(key, planned) for key, planned in of_dashboards(plan, ()).items()}
        made = create_all(objects, in_cluster, [self.address])
        self.backend, self.certificate, self.ingress = (
            made["backend"],
            made.get("certificate"),
            made["ingress"],
        )
