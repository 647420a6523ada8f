"""A fleet as a daskstack project, or as a bare Pulumi program that makes the same objects."""

import base64
import contextlib
import json
import secrets
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import cluster_and_namespace
from daskstack.components import pki
from daskstack.components.code_archive import code_files
from daskstack.plan import StackPlan, UnitPlan
from daskstack.plan.kubernetes.manifests import Manifests
from daskstack.plan.kubernetes.objects import render
from daskstack.protocol.constants import CONTROLLER, MODEL
from daskstack.spec import StackSpec
from tests.support.waiting import until
from tests.support.workspace import Workspace

GROUPS = {"cpu": {"pool": "cpu"}, "highmem": {"pool": "highmem"}, "gpu": {"pool": "gpu", "gpus": 1}}
BARE_PROGRAM = """
import importlib, json, pathlib, pulumi, pulumi_kubernetes

given = json.loads(pathlib.Path("objects.json").read_text())
opts = pulumi.ResourceOptions(provider=pulumi_kubernetes.Provider("cluster", kubeconfig=given["kubeconfig"]))
for one in given["objects"]:
    group, _, version = one.pop("apiVersion").rpartition("/")
    module = importlib.import_module(f"pulumi_kubernetes.{group.partition('.')[0] or 'core'}.{version}")
    kind = one.pop("kind")
    names = {"roleRef": "role_ref", "stringData": "string_data", "binaryData": "binary_data"}
    made = getattr(module, kind)(one["metadata"]["name"], **{names.get(k, k): one[k] for k in one}, opts=opts)
    if kind == "Namespace":
        opts = opts.merge(pulumi.ResourceOptions(depends_on=[made]))
"""


@contextlib.contextmanager
def fleet_project(models: int, *, bare: bool = False) -> Iterator[Any]:
    """A project whose Pulumi stack exists and is empty. Its objects go with it."""
    cluster, namespace = cluster_and_namespace()
    # Removing an earlier one's objects would slow this one.
    until(
        lambda: "Terminating" not in cluster.kubectl(namespace, "get", "namespaces"), "namespaces to go", 900
    )
    file = cluster.stack(namespace, groups=GROUPS, models={f"m{index}": {} for index in range(models)})
    with tempfile.TemporaryDirectory() as folder:
        project = Workspace(Path(folder) / "project", seconds=1800)
        project.write_stack(file)
        if bare:
            project.write_program(BARE_PROGRAM)
            given = {"kubeconfig": cluster.kubeconfig, "objects": _objects(file)}
            (project.root / "infra" / "objects.json").write_text(json.dumps(given))
        project.cli("shell-env", "dev")  # makes the Pulumi stack
        try:
            yield project
        finally:
            cluster.kubectl(namespace, "delete", "namespace", namespace, "--ignore-not-found", "--wait=false")


def _objects(file: dict[str, Any]) -> list[dict[str, Any]]:
    """What daskstack makes, with the Secrets and the code that `render` leaves out."""
    plan = StackPlan("dev", "dev", StackSpec.model_validate(file))
    manifests, seed = Manifests(plan), secrets.token_hex(32)

    def named(kind: str, name: str, **content: Any) -> dict[str, Any]:
        return {"apiVersion": "v1", "kind": kind, "metadata": manifests.metadata(name), **content}

    def certificate(unit: UnitPlan, role: str, name: str) -> dict[str, Any]:
        files = pki.issue(seed, role, name, time.time(), 86400).files()
        return named("Secret", manifests.certificate_name(unit), stringData=files)

    code = {name: base64.b64encode(data).decode() for name, data in code_files(compressed=True).items()}
    namespace, *rest = render(plan)
    return [
        namespace,
        named("ConfigMap", plan.object_name(role="code"), binaryData=code),
        certificate(plan.controller(), CONTROLLER, CONTROLLER),
        *(certificate(plan.scheduler(name, model), MODEL, name) for name, model in plan.spec.models.items()),
        *rest,
    ]
