"""The checks of a whole stack that rest on GKE's machines and limits."""

import ipaddress
import math
from collections.abc import Iterator

from daskstack.plan import warm
from daskstack.plan.findings import Finding
from daskstack.plan.gke import fit
from daskstack.plan.gke.cost import loads_of, resting_nodes
from daskstack.plan.gke.dashboards import Dashboards
from daskstack.plan.gke.pool_checks import check_pool
from daskstack.plan.kubernetes.manifests import Manifests
from daskstack.plan.units import StackPlan
from daskstack.spec.pools import SYSTEM_POOL
from daskstack.spec.values import is_deferred

_POD_ADDRESSES_PER_NODE = 256
_MOST_CERTIFIED_HOSTS = 100
_LONGEST_CERTIFIED_HOST = 63


def check_stack(stack: StackPlan) -> Iterator[Finding]:
    for pool in stack.pools.values():
        yield from check_pool(pool)
    yield from fit.check_controller(stack)
    for name, model in stack.spec.models.items():
        yield from fit.check_model(stack, name, model)
    yield from warm.check_stack(stack)
    if stack.pools:
        yield from _check_crowding(stack)
        yield from _check_addresses(stack)
        yield from _check_repositories(stack)
    yield from _check_dashboards(stack)


def _check_crowding(stack: StackPlan) -> Iterator[Finding]:
    """Models may well share a pool's limit, but not for what always runs, nor for their schedulers."""
    loads = list(loads_of(stack))
    awake = math.ceil(round(sum(load.at_most for load in loads if load.pool == SYSTEM_POOL), 6))
    with_warm = resting_nodes(loads, warm.warm_nodes(stack, warm.warm_groups(stack)))
    for name, needed in (resting_nodes(loads) | {SYSTEM_POOL: awake}).items():
        if needed <= (limit := stack.pools[name].spec.max_nodes) < with_warm.get(name, 0):
            message = f"the groups' min and warm need {with_warm[name]} nodes, and it stops at {limit}."
            yield Finding(
                ("pools", name, "max_nodes"), f"{message} Raise max_nodes, or lower warm.", refuses=False
            )
        elif needed > limit:
            cause = (
                "with every scheduler awake, this pool needs"
                if name == SYSTEM_POOL
                else "the groups' min need"
            )
            message = f"{cause} {needed} nodes, and it stops at {limit}. Raise max_nodes."
            yield Finding(("pools", name, "max_nodes"), message, refuses=False)


def _check_addresses(stack: StackPlan) -> Iterator[Finding]:
    gke = stack.spec.gke
    nodes = sum(pool.spec.max_nodes for pool in stack.pools.values())
    room = ipaddress.ip_network(gke.network.pod_cidr).num_addresses // _POD_ADDRESSES_PER_NODE
    if gke.create_cluster and not gke.network.name and nodes > room:
        message = f"this has addresses for {room} nodes, and the pools may grow to {nodes}."
        yield Finding(
            ("gke", "network", "pod_cidr"), f"{message} Widen it before the first up.", refuses=False
        )


def _check_dashboards(stack: StackPlan) -> Iterator[Finding]:
    if stack.dashboards and not stack.dashboards.tls_secret:
        hosts = list(map(Dashboards(Manifests(stack), stack.dashboards).host, stack.spec.models))
        if len(hosts) > _MOST_CERTIFIED_HOSTS or any(len(host) > _LONGEST_CERTIFIED_HOST for host in hosts):
            message = (
                f"Google's certificate holds {_MOST_CERTIFIED_HOSTS} hosts of {_LONGEST_CERTIFIED_HOST} "
                "characters, and these models exceed that. Give tls_secret a wildcard certificate."
            )
            yield Finding(("gke", "dashboards"), message, refuses=True)


def _check_repositories(stack: StackPlan) -> Iterator[Finding]:
    spec = stack.spec
    if spec.gke.node_service_account:
        return
    levels = (spec, spec.controller, spec.scheduler, *spec.groups.values(), *spec.models.values())
    for image in (
        level.image for level in levels if level.image is not None and not is_deferred(level.image)
    ):
        repository = "/".join(str(image).split("/")[:3])
        if "-docker.pkg.dev/" in repository and repository not in spec.gke.repositories:
            message = f"nodes cannot pull from {repository} unless it is public. Add it here."
            yield Finding(("gke", "repositories"), message, refuses=False)
