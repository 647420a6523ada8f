"""What the controller costs while 600 models with three groups each sleep."""

import json
import time
from typing import Any

from benchmarks.harness import cluster_and_namespace, deployed, process_in
from benchmarks.start import GROUPS
from daskstack.plan import StackPlan
from daskstack.plan.kubernetes.manifests import Manifests
from daskstack.plan.kubernetes.pod_spec import Mounts
from daskstack.spec import StackSpec
from tests.support import tasks
from tests.support.waiting import until

MODELS = 600
# Longer than a watch lasts, so that renewing them is counted.
WINDOW_SECONDS = 65
MOST_MIB, MOST_PERCENT = 200, 2


def main() -> None:
    cluster, namespace = cluster_and_namespace()
    file = cluster.stack(namespace, groups=GROUPS, models={"model0": {}})
    with deployed(file) as stack:
        # The same Deployments that Pulumi would make, in a fraction of the time.
        others = StackSpec.model_validate(
            file | {"models": {f"model{index}": {} for index in range(1, MODELS)}}
        )
        listing = {"apiVersion": "v1", "kind": "List", "items": _deployments(StackPlan("dev", "dev", others))}
        cluster.kubectl(namespace, "create", "-f", "-", stdin=json.dumps(listing))
        # Restarted, so that its peak includes reading them all.
        cluster.kubectl(namespace, "delete", "pod", "-l", "daskstack/role=controller")
        until(lambda: len(tasks.status(stack)) == MODELS, "the controller to know every model", 300)
        (pod,) = cluster.get(namespace, "pods")
        controller = process_in(pod, "controller")
        before = sum(controller.cpu_times()[:2])
        time.sleep(WINDOW_SECONDS)
        percent = 100 * (sum(controller.cpu_times()[:2]) - before) / WINDOW_SECONDS
        mib = controller.memory_info().rss / 2**20
        cluster.kubectl(
            namespace,
            "delete",
            "--raw",
            f"/apis/apps/v1/namespaces/{namespace}/deployments?labelSelector=bench",
        )
    verdict = "met" if mib <= MOST_MIB and percent < MOST_PERCENT else "MISSED"
    goal = f"goal {MOST_MIB} MiB and {MOST_PERCENT}%: {verdict}"
    print(f"controller with {MODELS} sleeping models: {mib:.0f} MiB, {percent:.2f}% of a core; {goal}")


def _deployments(plan: StackPlan) -> list[dict[str, Any]]:
    manifests, mounts, found = Manifests(plan), Mounts("code", "certificate"), []
    for name, model in plan.spec.models.items():
        found.append(manifests.scheduler(plan.scheduler(name, model), mounts))
        found += [manifests.group(group, mounts) for group in plan.groups(name, model)]
    for manifest in found:
        manifest["metadata"]["labels"]["bench"] = "true"
    return [{"apiVersion": "apps/v1", "kind": "Deployment", **manifest} for manifest in found]
