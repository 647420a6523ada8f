"""This release, on the state that the recorded one left for `dev`."""

import json

import pytest

import daskstack
from tests.upgrade import recorded


@pytest.fixture
def project(workspace):
    recorded.restore(workspace)
    return workspace


def test_an_upgrade_replaces_nothing_and_earlier_keys_still_connect(project):
    assert recorded.losses(project) == [], recorded.ADVICE
    project.cli("outputs", "dev", "--output", "earlier.json")
    earlier = json.loads((project.root / "earlier.json").read_text())

    project.up()

    now = project.outputs["daskstack"]
    assert now["tls"] == earlier["tls"] and now.keys() >= earlier.keys()
    # The ports are new, since the folder that reserved them is not among the fixtures.
    with daskstack.connect("dev", "gluonts", outputs=earlier | {"controller": now["controller"]}) as client:
        assert client.submit(daskstack.current_group, resources={"GPU": 1}).result() == "gpu"


def test_the_recorded_providers_can_still_be_loaded_to_destroy(project):
    assert f"{len(recorded.resources('dev')) - 1} deleted" in project.destroy().stdout


def test_a_renamed_resource_is_noticed(project):
    program = (project.root / "infra/__main__.py").read_text()
    project.write_program(program.replace("pulumi.get_stack()", "'renamed'"))
    assert ("delete", "daskstack:index:DaskStack", "dev") in recorded.losses(project)
