"""This release, on the state and the objects that the recorded one left for `staging` and `prod`."""

import json

import pytest
import yaml

from tests.support.gcp import kind_of
from tests.support.gcp_provider import google_on
from tests.support.workspace import Workspace
from tests.upgrade import recorded


@pytest.fixture(scope="module", params=["staging", "prod"])
def project(request, testbed, tmp_path_factory, pulumi_cli):
    folder = tmp_path_factory.mktemp(request.param)
    with google_on(testbed, folder) as (google, variables):
        workspace = Workspace(folder / "project", request.param)
        workspace.variables = variables | {"KUBECONFIG": str(testbed.kubeconfig)}
        places = recorded.places_in(testbed, google.hardware)
        resources = recorded.restore(workspace, places, controller={"image": testbed.image})
        for one in resources:
            if one["type"] == "gcp:projects/service:Service":
                google.create(one["type"], one["inputs"])
            elif one["type"] == "gcp:container/cluster:Cluster":
                google.hardware.cluster_made(one["outputs"])
        # With the objects there, the API server judges each update too. Secrets are encrypted, and stay out.
        objects = [
            one["inputs"]
            for one in resources
            if one["type"].startswith("kubernetes:") and kind_of(one["type"]) != "Secret"
        ]
        listing = json.dumps({"apiVersion": "v1", "kind": "List", "items": objects})
        as_pulumi = ("--server-side", f"--field-manager={recorded.FIELD_MANAGER}")
        testbed.kubectl("apply", *as_pulumi, "--filename=-", stdin=listing)
        yield workspace
        testbed.kubectl("delete", "--filename=-", "--wait=false", "--ignore-not-found", stdin=listing)


def test_an_upgrade_replaces_nothing(project):
    assert recorded.losses(project) == [], recorded.ADVICE


def test_a_replacement_is_noticed(project):
    stack = yaml.safe_load((project.root / "stacks" / f"{project.env}.yaml").read_text())
    edits = {
        "staging": ({"kubernetes": {"namespace": "elsewhere"}}, "kubernetes:apps/v1:Deployment"),
        "prod": ({"pools": {"highmem": {"spot": True}}}, "gcp:container/nodePool:NodePool"),
    }
    edit, replaced = edits[project.env]
    project.write_stack(stack | edit)
    try:
        assert ("replace", replaced) in [loss[:2] for loss in recorded.losses(project)]
    finally:
        project.write_stack(stack)
