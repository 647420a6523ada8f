"""Routing changes no answer, and each step runs on its group. `DASKSTACK_TEST_SEEDS=4,5,6` runs others."""

import os

import dask
import pytest

import daskstack
from tests.inprocess.model import CPU, GPU, HIGHMEM, Model
from tests.inprocess.random_programs import random_program

SEEDS = [int(seed) for seed in os.environ.get("DASKSTACK_TEST_SEEDS", "").split(",") if seed] or range(24)


@pytest.fixture(scope="module")
def client():
    with Model({"cpu": CPU | {"max": 1}, "gpu": GPU | {"max": 1}, "highmem": HIGHMEM | {"max": 1}}) as model:
        yield model.connect()


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_program_gives_its_unrouted_answer_with_each_step_on_its_group(client, seed):
    print(program := random_program(seed))
    with dask.config.set(scheduler=client):
        expected, _ = program.run(routed=False)
        with daskstack.report(client) as report:
            results, places = program.run(routed=True)
    assert results == expected
    assert places and places == {number: {program.steps[number].group} for number in places}
    # This also holds Dask's own steps, which run no probe.
    if all(step.blocks for step in program.steps):
        assert "cpu" not in report.groups
