"""`capacity` and `share`, from the stack file to a group's shape."""

import pytest
import yaml

from daskstack.plan import StackPlan
from tests.unit.stack_files import assert_faults, faults, in_empty_folder, load  # noqa: F401

GKE = "target: gke\ngke: {project: a-project, location: us-central1}\n"


def stack(pool, group="gpus: 1", model=""):
    return f"image: x\npools:\n  p: {{{pool}}}\ngroups:\n  g: {{pool: p, {group}}}\nmodels:\n  m: {{{model}}}"


def shape(text):
    spec = load(text)
    (group,) = StackPlan("dev", "dev", spec).groups("m", spec.models["m"])
    return group.shape


def test_what_is_written_reaches_the_shape():
    found = shape(stack("capacity: {gpus: 4, cpu: 3000, memory: 1Ti}", model="share: 2.5"))
    assert (found.capacity, found.share) == ({"gpus": 4, "cpu": 3000, "memory": 2**40}, 2.5)
    assert shape(stack("")).capacity == {}


def test_on_gke_the_nodes_give_what_is_not_written():
    nodes = "machine: g2-standard-24, max_nodes: 3"
    derived = shape(GKE + stack(nodes)).capacity
    assert derived["gpus"] == 6 and 66 < derived["cpu"] < 72 and 240 < derived["memory"] / 2**30 < 288
    assert shape(GKE + stack(f"{nodes}, capacity: {{gpus: 4}}")).capacity == derived | {"gpus": 4}


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (stack("capacity: {gpus: 0}"), ("stack.yaml:3: pools.p.capacity.gpus",)),
        (stack("capacity: {gpu: 4}"), ("stack.yaml:3: pools.p.capacity", "gpus")),
        (stack("capacity: 4"), ("stack.yaml:3: pools.p.capacity",)),
        (stack("", model="share: 0"), ("stack.yaml:7: models.m.share", "0.01")),
        (stack("", model="share: 50%"), ("stack.yaml:7: models.m.share",)),
        (stack("", model="share: .nan"), ("stack.yaml:7: models.m.share",)),
    ],
)
def test_a_bad_value_is_refused_with_its_place(text, expected):
    assert_faults(faults(text), expected)


@pytest.mark.parametrize(
    ("group", "lacking"), [("gpus: 4", "one worker"), ("gpus: 1, min: 3", "the min of 3")]
)
def test_a_pool_that_is_too_small_for_a_group_is_refused(workspace, group, lacking):
    workspace.write_stack(yaml.safe_load(stack("capacity: {gpus: 2}", group)))
    refused = workspace.cli("validate", "dev", check=False)
    assert refused.returncode == 2
    assert f"pools.p.capacity.gpus: the pool p (2 GPUs) is too small for {lacking}" in refused.stderr
