"""A scheduler with GPUs: its pod, its jobs, and its place in a pool."""

import pytest

from daskstack.errors import SpecError
from daskstack.plan.gke.cost import instance_prices
from daskstack.spec import StackSpec
from tests.gke.stacks import plan_of, refusal_of, stack, warnings_of
from tests.unit.test_entrypoints import ARCHIVE, container, deployments, job_of

GPU = "nvidia.com/gpu"


def rapids(nodes=3, machine="g2-standard-8", **scheduler):
    pool = {"machine": machine, "max_nodes": nodes}
    return stack(pool, {"gpus": 1, "max": 2}, scheduler={"pool": "main", "gpus": 1} | scheduler)


def pod(workload):
    return workload["spec"]["template"]["spec"]


def test_it_requests_its_gpus_and_starts_with_the_driver():
    scheduler = container(deployments(rapids())["scheduler"])
    assert scheduler["resources"]["requests"][GPU] == scheduler["resources"]["limits"][GPU] == "1"
    assert scheduler["args"][:5] == ["python", ARCHIVE, "with-gpu-driver", "dask", "scheduler"]


def test_it_tolerates_gpu_nodes_without_a_pool_and_a_model_can_decline():
    data = {"target": "kubernetes", "image": "image", "groups": {"work": {}}, "scheduler": {"gpus": 1}}
    for model, has_gpu in (({}, True), ({"scheduler": {"gpus": 0}}, False)):
        scheduler = deployments(data | {"models": {"model": model}})["scheduler"]
        assert (GPU in [one["key"] for one in pod(scheduler)["tolerations"]]) == has_gpu
        assert (GPU in container(scheduler)["resources"]["limits"]) == has_gpu


def test_its_job_takes_no_gpu_and_tolerates_the_pool_that_it_selects():
    job = job_of(rapids())
    assert GPU not in str(container(job)["resources"]) and "with-gpu-driver" not in container(job)["args"]
    assert pod(job)["nodeSelector"]["daskstack/pool"] == "main"
    assert {GPU, "daskstack/pool"} <= {one["key"] for one in pod(job)["tolerations"]}


def test_the_controller_takes_no_gpu_and_does_not_follow_onto_the_gpu_pool():
    assert plan_of(rapids()).controller().pool == "system"
    with pytest.raises(SpecError, match=r"controller\.gpus: unknown key"):
        StackSpec.model_validate(rapids() | {"controller": {"gpus": 1}})


def test_it_costs_what_a_worker_with_the_gpu_does():
    prices = instance_prices(plan_of(rapids()))
    assert prices["model", None] == prices["model", "work"]


@pytest.mark.parametrize(
    ("data", "told"),
    [
        (
            rapids(pool=None),
            "scheduler.gpus: a scheduler runs on the pool 'system', whose e2-standard-4 has no GPU",
        ),
        (rapids(gpus=2), "gpus: 2} does not fit the pool 'main'"),
        (rapids(nodes=1), "the pool 'main' holds 0 of the 2 workers of the group 'work'"),
    ],
)
def test_what_could_never_run_is_refused(data, told):
    assert told in refusal_of(data)


def test_the_gpu_that_it_takes_from_its_workers_is_warned_of():
    assert warnings_of(rapids(nodes=3)) == []
    for data in (rapids(nodes=2), rapids(nodes=1, machine="g2-standard-24")):
        (warning,) = warnings_of(data)
        assert "holds 1 of the 2 workers" in warning
