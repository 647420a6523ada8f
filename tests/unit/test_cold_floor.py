"""The floor that cold starts are measured against, on cases worked by hand."""

from dataclasses import replace

import pytest

from benchmarks.cold.floor import Rules, floor
from benchmarks.cold.workloads import FAN_OUT, THREE_STAGES, TINY_TASKS, Job, Stage, mixed_day

RULES = Rules(start=90, removal_delay=600)


def on_cpu(*seconds, **options):
    return Job((Stage("work", "cpu", seconds),), **options)


@pytest.mark.parametrize(
    ("job", "rules", "seconds", "workers", "node_seconds"),
    [
        (FAN_OUT, RULES, 130, 8, 8 * 730),
        (FAN_OUT, Rules(300, 60, workers_per_node=3), 340, 8, 3 * 400),
        # Each later stage is asked for just in time, so it pays for no waiting.
        (THREE_STAGES, RULES, 135, 13, 12 * 710 + 695),
        # A second worker would wait for the scheduler.
        (TINY_TASKS, RULES, 100, 1, 700),
        # Nine tasks take two rounds on eight workers, and also on five.
        (on_cpu(*[10] * 9), RULES, 110, 5, 5 * 690 + 90),
        (on_cpu(10, 10, 10, 30), RULES, 120, 2, 2 * 720),
        (replace(THREE_STAGES, interrupted_after=15), RULES, 105, 8, 8 * 705),
    ],
)
def test_one_job_takes_one_start_on_the_fewest_workers(job, rules, seconds, workers, node_seconds):
    best = floor([job], rules)
    assert (*best.seconds, *best.workers, best.node_seconds) == pytest.approx(
        (seconds, workers, node_seconds)
    )


@pytest.mark.parametrize(
    ("later", "seconds", "node_seconds"),
    [
        # The first job ends at 100. Its node is worth keeping for a removal and a start, until 790.
        (on_cpu(10, at=780), 10, 790 + 600),
        (on_cpu(10, at=800), 100, 2 * 700),
        # Another model must pull its image there first.
        (on_cpu(10, at=200, model="other"), 27 + 10, 237 + 600),
        # It begins when its model's first job has ended.
        (on_cpu(10, at=50), 10, 110 + 600),
        # The node that is there does all four before another could start.
        (on_cpu(20, 20, 20, 20, at=200), 80, 280 + 600),
        (on_cpu(100, 100, at=200), 190, 300 + 600 + 790),
    ],
)
def test_a_later_job_uses_the_node_that_was_worth_keeping(later, seconds, node_seconds):
    best = floor([on_cpu(10), later], RULES)
    assert (*best.seconds, best.node_seconds) == pytest.approx((100, seconds, node_seconds))


def test_a_seed_gives_the_same_programs_on_every_day():
    def programs(jobs):
        return {(stage.kind, stage.group, len(stage.seconds)) for job in jobs for stage in job.stages}

    first, later = mixed_day(0), mixed_day(0, day=1)
    assert first == mixed_day(0) != later
    assert len(programs(first + later)) == len({kind for kind, _, _ in programs(first + later)})
    assert programs(first) != programs(mixed_day(1))
