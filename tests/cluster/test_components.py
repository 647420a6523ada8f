"""The components in a platform team's own program, on a cluster."""

import json

from tests.support import tasks

PROGRAM = """
import pulumi
import pulumi_kubernetes as kubernetes
from daskstack.components import DaskStack, ModelCluster, WorkerGroup
from daskstack.spec import GroupSpec, ModelSpec, StackSpec

def add_owner(args):
    if args.type_ != "kubernetes:apps/v1:Deployment":
        return None
    args.props["metadata"]["labels"]["owner"] = "platform"
    return pulumi.ResourceTransformResult(args.props, args.opts)

provider = kubernetes.Provider("ours", kubeconfig=KUBECONFIG)
image = pulumi.Output.from_input(IMAGE)
spec = StackSpec(target="kubernetes", kubernetes={"namespace": NAMESPACE}, controller={"image": image})
one = DaskStack("one", spec, pulumi.ResourceOptions(provider=provider, transforms=[add_owner]))
two = DaskStack("two", spec, pulumi.ResourceOptions(providers=[provider]))

secret = kubernetes.core.v1.Secret(
    "theirs",
    metadata={"name": "theirs", "namespace": one.namespace.metadata.name},
    string_data={"password": "swordfish"},
    opts=pulumi.ResourceOptions(provider=provider),
)
variables = {
    "TOKEN": pulumi.Output.secret("hunter2"),
    "BUCKET": pulumi.Output.from_input("$(HOME)"),
    "PASSWORD": {"secret": "theirs", "key": "password"},
}
volumes = {"files": {"mount_path": "/files", "secret": "theirs"}}
for stack in (one, two):
    model = ModelCluster("model", ModelSpec(image=image, env=variables, volumes=volumes), stack=stack)
    group = WorkerGroup("cpu", GroupSpec(memory="1Gi"), model=model)
    stack.export()
children = model.scheduler, model.service, group.deployment
pulumi.export("children", [child.metadata.name for child in children])
"""


def test_components_take_outputs_and_options_and_can_appear_twice(workspace, cluster, namespace):
    def look():
        import os
        from pathlib import Path

        return [
            *(os.environ[name] for name in ("TOKEN", "BUCKET", "PASSWORD")),
            Path("/files/password").read_text(),
        ]

    names = {"KUBECONFIG": cluster.kubeconfig, "IMAGE": cluster.image, "NAMESPACE": namespace}
    workspace.write_program("".join(f"{name} = {value!r}\n" for name, value in names.items()) + PROGRAM)
    workspace.cli("preview", "dev")
    said = workspace.up().stdout

    deployments = cluster.get(namespace, "deployments")
    scheduler, service, workers = workspace.outputs["children"]
    assert {scheduler, workers} <= deployments.keys() and service in cluster.get(namespace, "services")
    transformed = {name for name, one in deployments.items() if "owner" in one["metadata"]["labels"]}
    assert len(deployments) == 6 and transformed == {
        name for name in deployments if name.startswith("dev-one")
    }
    assert "hunter2" not in said + json.dumps([deployments, workspace.resources()])
    with workspace.connect("model", stack="one") as one, workspace.connect("model", stack="two") as two:
        assert one.submit(look).result() == ["hunter2", "$(HOME)", "swordfish", "swordfish"]
        assert two.submit(tasks.instance).result().startswith("dev-two")
