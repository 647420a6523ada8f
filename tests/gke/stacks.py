"""Small GKE stacks for the tests to vary."""

from pathlib import Path

import pytest

from daskstack.errors import SpecError
from daskstack.plan import StackPlan
from daskstack.plan.review import review
from daskstack.spec import StackSpec

ROOT = Path(__file__).parents[2]
GKE = {"project": "acme-ml", "location": "us-central1-a"}


def stack(pool=None, group=None, gke=None, **keys):
    """One model with the group `work` on the pool `main`."""
    return {
        "target": "gke",
        "gke": GKE | (gke or {}),
        "image": "registry.example.com/model:1",
        "pools": {"main": {"machine": "n2-standard-8"} | (pool or {})},
        "groups": {"work": {"pool": "main"} | (group or {})},
        "models": {"model": {}},
    } | keys


def plan_of(data):
    return StackPlan("prod", "prod", StackSpec.model_validate(data))


def worker_of(data):
    plan = plan_of(data)
    return plan.groups("model", plan.spec.models["model"])[0]


def warnings_of(data):
    return [str(warning) for warning in review(plan_of(data))]


def refusal_of(data):
    with pytest.raises(SpecError) as error:
        review(plan_of(data))
    return str(error.value)
