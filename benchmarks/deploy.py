"""Deploying a fleet, beside a bare Pulumi program that makes the same objects."""

import base64
import contextlib
import json
import secrets
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import cluster_and_namespace, compare, timed
from daskstack.components import pki
from daskstack.components.code import code_files
from daskstack.contract import CONTROLLER, MODEL
from daskstack.plan import StackPlan, UnitPlan
from daskstack.plan.manifests import Manifests
from daskstack.plan.rendering import render
from daskstack.spec import StackSpec
from tests.support.waiting import until
from tests.support.workspace import Workspace

PREVIEWS = 3
GROUPS = {"cpu": {"pool": "cpu"}, "highmem": {"pool": "highmem"}, "gpu": {"pool": "gpu", "gpus": 1}}
AT_ONCE = ("--yes", "--skip-preview")
NO_CHECKPOINTS = {"PULUMI_SKIP_CHECKPOINTS": "true", "PULUMI_EXPERIMENTAL": "true"}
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


def main() -> None:
    with _project(60, bare=True) as bare:
        bare_up = timed(lambda: bare.pulumi("up", *AT_ONCE))
        with _project(60) as plain:
            plain_up = timed(lambda: plain.pulumi("up", *AT_ONCE))
            compare("60 models, plain pulumi up", [plain_up], "bare program", [bare_up], at_most=1.25)
            _compare_previews(60, plain, bare, PREVIEWS)
    ups, destroys = {}, {}
    for models in (60, 240):
        with _project(models) as ours:
            ups[models], destroys[models] = timed(ours.up), timed(ours.destroy)
    compare("60 models, first daskstack up", [ups[60]], "bare program", [bare_up], at_most=0.5)
    compare("240 models, first daskstack up", [ups[240]], "60 models", [ups[60]], at_most=4.5)
    compare("240 models, daskstack destroy", [destroys[240]], "60 models", [destroys[60]])
    with _project(600, bare=True) as bare, _project(600) as ours:
        for project in (bare, ours):
            project.pulumi("up", *AT_ONCE, **NO_CHECKPOINTS)
        _compare_previews(600, ours, bare, 1)


def _compare_previews(models: int, ours: Any, bare: Any, runs: int) -> None:
    def preview(project: Any) -> float:
        return timed(lambda: project.pulumi("preview", "--expect-no-changes"))

    mine, theirs = zip(*((preview(ours), preview(bare)) for _ in range(runs)), strict=True)
    compare(f"{models} models, preview without changes", mine, "bare program", theirs, at_most=1.25)


@contextlib.contextmanager
def _project(models: int, *, bare: bool = False) -> Iterator[Any]:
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

    code = {name: base64.b64encode(data).decode() for name, data in code_files().items()}
    namespace, *rest = render(plan)
    return [
        namespace,
        named("ConfigMap", plan.object_name(role="code"), binaryData=code),
        certificate(plan.controller(), CONTROLLER, CONTROLLER),
        *(certificate(plan.scheduler(name, model), MODEL, name) for name, model in plan.spec.models.items()),
        *rest,
    ]
