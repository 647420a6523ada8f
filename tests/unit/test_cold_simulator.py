"""The simulator of cold starts. Its times are virtual, so they do not depend on the machine."""

from dataclasses import replace

import pytest

from benchmarks.cold.floor import Rules, floor
from benchmarks.cold.simulator import Scenario, simulate
from benchmarks.cold.table import ROWS, figures_of, scenario_of
from benchmarks.cold.workloads import FAN_OUT, THREE_STAGES, Job, Stage
from benchmarks.sharing import Fairness, saturated, shares_of

RULES = Rules(start=90, removal_delay=600)
ONE_TASK = Job((Stage("work", "cpu", (10,)),))
# Each model sleeps soon, which gives its workers up whatever the policy.
SCENARIOS = {
    name: Scenario(jobs, rules, seed, sleep_after=5)
    for name, (jobs, rules, seed) in {
        "stages": ((THREE_STAGES,), RULES, 0),
        "stages again": ((THREE_STAGES,), RULES, 0),
        "another seed": ((THREE_STAGES,), RULES, 1),
        "shared nodes": ((FAN_OUT,), Rules(30, 60, workers_per_node=4), 0),
        "one task": (
            (ONE_TASK, replace(ONE_TASK, at=200), replace(ONE_TASK, at=300, model="other")),
            RULES,
            0,
        ),
        "interrupted": ((replace(ONE_TASK.slowed(100), interrupted_after=15),), RULES, 0),
    }.items()
}
# A fifth of the benchmark's tiny tasks, since the scheduler's work on each is real.
FEWER_TINY_TASKS = Job((Stage("lookup", "cpu", (0.001,) * 2000),))
WITH_GOALS = {
    "fan-out row": ROWS["fan-out"],
    "stages row": ROWS["stages"],
    "tiny row": [replace(run, jobs=lambda _: [FEWER_TINY_TASKS]) for run in ROWS["tiny"]],
}
SCENARIOS |= {row: replace(scenario_of(runs, RULES, 0), sleep_after=700) for row, runs in WITH_GOALS.items()}


@pytest.fixture(scope="module")
def outcomes():
    return dict(zip(SCENARIOS, simulate(list(SCENARIOS.values())), strict=True))


def test_a_seed_decides_everything(outcomes):
    assert outcomes["stages"] == outcomes["stages again"]
    assert outcomes["stages"].seconds != outcomes["another seed"].seconds


@pytest.mark.parametrize("name", SCENARIOS)
def test_no_run_is_quicker_than_the_floor(outcomes, name):
    best = floor(SCENARIOS[name].jobs, SCENARIOS[name].rules)
    assert all(ours >= least for ours, least in zip(outcomes[name].seconds, best.seconds, strict=True))


def test_a_start_takes_only_the_steps_that_its_node_lacks(outcomes):
    cold, with_image, without_image = outcomes["one task"].seconds
    assert 100 < cold < 105
    assert 13 < with_image < 14
    assert 40 < without_image < 42


def test_a_node_is_billed_from_its_request_to_its_removal(outcomes):
    outcome = outcomes["one task"]
    # The last model sleeps 5 s after its job, and its pod takes a moment to go.
    emptied = 300 + outcome.seconds[-1] + 5
    assert outcome.usage() == (pytest.approx(emptied + 600, abs=3), 3, 0)


def test_ctrl_c_ends_a_job_that_long_after_its_first_task_began(outcomes):
    assert 105 < outcomes["interrupted"].seconds[0] < 110


def test_pods_share_the_nodes_that_are_coming(outcomes):
    outcome = outcomes["shared nodes"]
    assert len(outcome.nodes) <= 2 < outcome.usage().workers_started


@pytest.mark.parametrize("row", WITH_GOALS)
def test_a_first_and_a_later_run_meet_their_goals(outcomes, row):
    runs = WITH_GOALS[row]
    for run, figures in zip(runs, figures_of(runs, SCENARIOS[row], outcomes[row]), strict=True):
        assert figures.time <= run.goals.time, run.title
        assert figures.node_seconds <= run.goals.node_seconds, run.title
        assert figures.workers <= run.goals.workers, run.title


def test_models_that_share_four_gpus_keep_them_busy_and_compute_nothing_twice():
    (outcome,) = simulate([saturated(6, 300)])
    fairness = Fairness.of(outcome.runs, shares_of(6), 0, 300)
    assert fairness.busy > 0.9 and fairness.recomputed == 0 and fairness.longest_wait < 250
