"""What every pod must and must not have."""

from daskstack.plan import StackPlan
from daskstack.plan.kubernetes.manifests import Manifests
from daskstack.plan.kubernetes.pod_spec import Mounts
from daskstack.spec import StackSpec

MOUNTS = Mounts("code", "certificate")


def deployments(**images):
    models = {f"model{index}": {"image": images.get(f"model{index}", "model:1")} for index in range(60)}
    plan = StackPlan(
        "prod", "prod", StackSpec(target="kubernetes", groups={"cpu": {}, "gpu": {"gpus": 1}}, models=models)
    )
    manifests = Manifests(plan)
    made = [manifests.controller(plan.controller(), MOUNTS)]
    for name, model in plan.spec.models.items():
        made.append(manifests.scheduler(plan.scheduler(name, model), MOUNTS))
        made += [manifests.group(group, MOUNTS) for group in plan.groups(name, model)]
    return {one["metadata"]["name"]: one for one in made}


def test_one_tag_among_sixty_changes_one_models_objects():
    before, after = deployments(), deployments(model7="model:2")
    changed = [name for name in before if before[name] != after[name]]
    assert changed == ["prod-model7-scheduler", "prod-model7-cpu-worker", "prod-model7-gpu-worker"]


def test_nothing_kills_or_unreadies_a_worker_whose_event_loop_is_blocked():
    for name, deployment in deployments().items():
        (container,) = deployment["spec"]["template"]["spec"]["containers"]
        assert not {"startupProbe", "command"} & container.keys()
        assert name.endswith("controller") or container["livenessProbe"]["failureThreshold"] == 2**31 - 1
        assert name.endswith("scheduler") or "tcpSocket" in container["readinessProbe"]


def test_the_network_policy_admits_only_the_stack_and_named_namespaces():
    spec = StackSpec(target="kubernetes", kubernetes={"namespace": "dask", "allow_namespaces": ["airflow"]})
    policy = Manifests(StackPlan("prod", "prod", spec)).network_policy()["spec"]
    own, jobs, metrics = policy["ingress"]
    assert own == {"from": [{"podSelector": policy["podSelector"]}]}
    names = [peer["namespaceSelector"]["matchLabels"]["kubernetes.io/metadata.name"] for peer in jobs["from"]]
    assert names == ["dask", "airflow"] and [port["port"] for port in metrics["ports"]] == [8791]
