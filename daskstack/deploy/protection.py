"""Stops what would delete a protected cluster. Pulumi and Google refuse only once its contents are gone."""

from typing import Any

from daskstack.deploy.pulumi_stack import PulumiStack
from daskstack.errors import DaskStackError
from daskstack.host.project import Project
from daskstack.plan import StackPlan
from daskstack.plan.gke.names import cluster_name

_CLUSTER = "daskstack:index:GkeCluster$gcp:container/cluster:Cluster"
_UNPROTECT = "set gke.deletion_protection to false and run `daskstack up {env}`"


def check_destroy(project: Project, env: str) -> None:
    clusters = _clusters(project, env)
    for cluster in filter(_is_protected, clusters):
        raise DaskStackError(
            f"The cluster {cluster['outputs']['name']} has deletion protection, so nothing was removed. "
            f"First {_UNPROTECT.format(env=env)}. Then destroy it."
        )
    if clusters:
        from daskstack.components.gke.preflight import CREDENTIAL_SETTINGS, require_tools

        settings = project.root / "stacks" / f"Pulumi.{env.rpartition('/')[2]}.yaml"
        text = settings.read_text() if settings.exists() else ""
        # Credentials may come from the stack's settings, its ESC environment, or the program's provider.
        is_configured = any(
            key in text for key in ("environment:", *(f"gcp:{key}" for key in CREDENTIAL_SETTINGS))
        )
        has_provider = any("pulumi:providers:gcp::default" not in one.get("provider", "") for one in clusters)
        require_tools(has_credentials=is_configured or has_provider)


def check_update(project: Project, env: str, plan: StackPlan) -> None:
    """Of the cluster that the stack file describes. Pulumi's own protection guards those made in code."""
    own = f"::daskstack:index:DaskStack${_CLUSTER}::{plan.id}"
    for cluster in filter(_is_protected, _clusters(project, env)):
        if cluster["urn"].endswith(own) and (keys := _replacing_changes(cluster["inputs"], plan)):
            raise DaskStackError(
                f"The change to {' and '.join(keys)} would delete the cluster {cluster['inputs']['name']}, "
                "which has deletion protection. Nothing was changed. Undo the change. "
                f"If you mean it, then {_UNPROTECT.format(env=env)} before you make it again."
            )


def _replacing_changes(made: dict[str, Any], plan: StackPlan) -> list[str]:
    gke = plan.spec.gke
    if plan.spec.target != "gke" or not gke.create_cluster:
        return ["target" if plan.spec.target != "gke" else "gke.create_cluster"]
    name = cluster_name(plan.id, gke)
    wanted = {
        "gke.project": (made["project"], gke.project),
        "gke.location": (made["location"], gke.location),
        "gke.cluster": (made["name"], name),
        "gke.network": (
            [made[key].rpartition("/")[2] for key in ("network", "subnetwork")],
            [gke.network.name or made["name"], gke.network.subnetwork or made["name"]],
        ),
    }
    return [key for key, (old, new) in wanted.items() if old != new]


def _is_protected(cluster: dict[str, Any]) -> bool:
    return bool(not cluster.get("external") and cluster.get("outputs", {}).get("deletionProtection"))


def _clusters(project: Project, env: str) -> list[dict[str, Any]]:
    return [one for one in PulumiStack(project, env).resources() if f"{_CLUSTER}::" in one["urn"]]
