"""The account that nodes run as: it may write logs and metrics, and pull from the named repositories."""

from typing import Any

import pulumi
from pulumi_gcp import artifactregistry, projects, serviceaccount

from daskstack.plan.gke.names import node_account_id
from daskstack.spec import GkeSpec


class NodeAccount:
    """An account that the spec names is used as it is. Then `account` is None, and `grants` is empty."""

    def __init__(self, name: str, gke: GkeSpec, opts: pulumi.ResourceOptions) -> None:
        self.account: Any = None
        self.grants: list[pulumi.Resource] = []
        self.email: pulumi.Input[str]
        if gke.node_service_account:
            self.email = gke.node_service_account
            return
        self.account = serviceaccount.Account(
            f"{name}-nodes",
            project=gke.project,
            account_id=node_account_id(name, gke),
            display_name=f"daskstack nodes of {name}",
            opts=opts,
        )
        self.email = self.account.email
        member = pulumi.Output.concat("serviceAccount:", self.email)

        repositories = sorted(set(gke.repositories))
        roles = {(gke.project, "container.defaultNodeServiceAccount")}
        if gke.image_streaming:
            # Streaming is billed to the project that holds the image.
            holders = {gke.project, *(repository.split("/")[1] for repository in repositories)}
            roles |= {(project, "serviceusage.serviceUsageConsumer") for project in holders}
        # Members, because a binding or a policy would remove other people's grants.
        for project, role in sorted(roles):
            self.grants.append(
                projects.IAMMember(
                    f"{name}/{project}/{role}",
                    project=project,
                    role=f"roles/{role}",
                    member=member,
                    opts=opts,
                )
            )
        for repository in repositories:
            host, project, short_name = repository.split("/")
            self.grants.append(
                artifactregistry.RepositoryIamMember(
                    f"{name}/{repository}",
                    project=project,
                    location=host.removesuffix("-docker.pkg.dev"),
                    repository=short_name,
                    role="roles/artifactregistry.reader",
                    member=member,
                    opts=opts,
                )
            )
