"""Pods that another team launches in its namespace, with outputs that its Pulumi program passes on."""

import json
import re
from pathlib import Path

import pytest
import yaml

from daskstack.components.code_archive import code_files
from daskstack.deploy.pulumi_stack import PulumiStack, find_pulumi
from daskstack.host.project import Project
from tests.support.waiting import until
from tests.testbed.network import HUB_ADDRESS

PAGE = (Path(__file__).parents[2] / "docs/connecting.md").read_text()
PROGRAM = """
import pulumi
from pulumi_kubernetes import Provider
from pulumi_kubernetes.core.v1 import Namespace, Secret

NAME = "organization/project/dev"
options = pulumi.ResourceOptions(provider=Provider("theirs", kubeconfig={kubeconfig!r}))
namespace = Namespace("theirs", metadata=dict(name={namespace!r}), opts=options)
outputs = {expression}
metadata = dict(name="prod-outputs", namespace=namespace.metadata.name)
Secret("outputs", metadata=metadata, string_data={{"outputs.json": outputs}}, opts=options)
pulumi.export("copy", outputs)
"""
JOB = """
import daskstack
with daskstack.connect() as client:
    print(client.scheduler.address, client.submit(abs, -7).result())
"""
# The pod's first name server never answers, so each lookup takes the resolver's whole timeout.
JOB_WITH_SLOW_DNS = f"""
import socket
silent = socket.socket(type=socket.SOCK_DGRAM | socket.SOCK_NONBLOCK)
silent.bind(("127.0.0.1", 53))
{JOB}
assert silent.recv(512)
"""


class Neighbour:
    """Has the stack's backend and the cluster, but not the stack's project."""

    def __init__(self, workspace, cluster, namespace):
        self._workspace, self._cluster, self.namespace = workspace, cluster, namespace
        self._folder = workspace.root.parent / "neighbour"
        self._folder.mkdir()
        (expression,) = re.findall(r"`(pulumi\.Output[^`]*StackReference[^`]*)`", PAGE)
        program = PROGRAM.format(kubeconfig=cluster.kubeconfig, namespace=namespace, expression=expression)
        (self._folder / "__main__.py").write_text(program)
        (self._folder / "Pulumi.yaml").write_text("name: neighbour\nruntime: python\n")

    def pulumi(self, *arguments):
        variables = PulumiStack(Project(self._workspace.root), "dev").variables(needs_plugins=False)
        flags = ("--cwd", self._folder, "--stack", "jobs", "--non-interactive")
        result = self._workspace.run(find_pulumi(), *arguments, *flags, **variables)
        return result.stdout + result.stderr

    def install_daskstack(self):
        """A ConfigMap stands in for a daskstack installed in the job's image."""
        (self._folder / "daskstack.zip").write_bytes(code_files(compressed=True)["daskstack.zip"])
        source = f"--from-file={self._folder / 'daskstack.zip'}"
        self._cluster.kubectl(self.namespace, "create", "configmap", "site-packages", source)

    def launch(self, name, source, **extra):
        """Runs the pod that the docs show, and returns the words of its last line."""
        (snippet,) = re.findall(r"^```yaml\n(containers:.*?)^```", PAGE, re.S | re.M)
        spec = yaml.safe_load(snippet) | {"restartPolicy": "Never"} | extra
        (container,) = spec["containers"]
        container |= {"name": "job", "image": self._cluster.image, "args": ["python", "-c", source]}
        container["env"].append({"name": "PYTHONPATH", "value": "/site-packages/daskstack.zip"})
        container["volumeMounts"].append({"name": "site-packages", "mountPath": "/site-packages"})
        spec["volumes"].append({"name": "site-packages", "configMap": {"name": "site-packages"}})
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": name}, "spec": spec}
        self._cluster.kubectl(self.namespace, "create", "-f", "-", stdin=json.dumps(pod))

        def phase():
            return self._cluster.get(self.namespace, "pods")[name]["status"]["phase"]

        until(lambda: phase() in ("Succeeded", "Failed"), "the job to end", 180)
        said = self._cluster.kubectl(self.namespace, "logs", name)
        assert phase() == "Succeeded", said
        return said.splitlines()[-1].split()


@pytest.fixture(scope="module")
def neighbour(module_workspace, cluster, module_namespace):
    theirs = Neighbour(module_workspace, cluster, f"{module_namespace}-jobs")
    file = cluster.stack(module_namespace, groups={"cpu": {"memory": "1Gi"}}, models={"model": {}})
    file["kubernetes"]["allow_namespaces"] = [theirs.namespace]
    module_workspace.up(file)
    theirs.pulumi("stack", "init")
    try:
        theirs.said = theirs.pulumi("up", "--yes", "--skip-preview")
        theirs.install_daskstack()
        yield theirs
    finally:
        cluster.kubectl(
            theirs.namespace, "delete", "namespace", theirs.namespace, "--wait=false", check=False
        )
        theirs.pulumi("stack", "rm", "--yes", "--force")


@pytest.fixture
def right_answer(module_namespace):
    return [f"tls://dev-model-scheduler.{module_namespace}.svc:8786", "7"]


def test_a_stack_reference_gives_the_outputs_and_keeps_their_key_secret(neighbour, module_workspace):
    copy = json.loads(neighbour.pulumi("stack", "output", "copy", "--show-secrets"))
    assert copy == module_workspace.outputs["daskstack"]
    state = neighbour.pulumi("stack", "export")
    # Also as it would look in base64.
    assert "ciphertext" in state and not re.search("PRIVATE KEY|LS0tLS1CRUdJTiBQUklW", state + neighbour.said)


def test_a_pod_connects_by_mounting_the_one_secret(neighbour, right_answer):
    assert neighbour.launch("plain", JOB) == right_answer


def test_a_pod_with_slow_dns_waits_for_it_and_opens_no_tunnel(neighbour, right_answer, testbed):
    # Longer than a laptop waits before it takes the tunnel.
    options = [{"name": "timeout", "value": "2"}, {"name": "ndots", "value": "5"}]
    resolver = {"nameservers": ["127.0.0.1", HUB_ADDRESS], "searches": ["cluster.local"], "options": options}
    assert neighbour.launch("slow", JOB_WITH_SLOW_DNS, dnsPolicy="None", dnsConfig=resolver) == right_answer
