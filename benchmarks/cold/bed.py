"""Cold starts on the test bed's real nodes, beside the floor, the simulator and the operator."""

import argparse
import math
import statistics
import sys
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from benchmarks.cold import bed_sides
from benchmarks.cold.bed_site import SLEEP_SECONDS, Measured, Site, slow_site
from benchmarks.cold.floor import Rules, floor
from benchmarks.cold.simulator import simulate
from benchmarks.cold.table import ROWS, Figures, Goals, figures_of, scenario_of
from benchmarks.cold.workloads import FAN_OUT, THREE_STAGES, TINY_TASKS, Job
from benchmarks.dask_operator import REQUIREMENT, environment
from benchmarks.harness import compare, deployed

JOBS = {"fan-out": FAN_OUT, "stages": THREE_STAGES, "tiny": TINY_TASKS}
SIDES = ("daskstack", "operator", "simulator")
WARM_GOAL = 1.5
_RUNS = ("first run ever", "later run")
# A node that is later than this has measured the machine.
_LATE_SECONDS = 1


def prepare() -> None:
    environment()


def main(*arguments: str) -> int:
    options = _parse(arguments)
    jobs = {row: job.slowed(options.scale) for row, job in JOBS.items() if row in options.rows}
    with_warm = "warm" in options.rows and "daskstack" in options.sides
    ours: dict[str, list[Measured]] = {}
    verdicts = []
    with (
        slow_site(options.scale) as site,
        deployed(bed_sides.stack_file(site, jobs, with_warm=with_warm)) as stack,
    ):
        # The floor's workers too share this machine's cores as they start.
        alone, together = site.stock_starts()
        rules = Rules(together)
        print(f"A start takes {alone:.1f} s alone, and {together:.1f} s for a whole group, as in the floor.")
        print(f"An empty node is billed {rules.removal_delay:g} s.", flush=True)
        for row, job in jobs.items() if "daskstack" in options.sides else ():
            for title, run in zip(_RUNS, ROWS[row], strict=True):
                ours.setdefault(row, []).append(measured := bed_sides.on_daskstack(site, stack, row, job))
                verdicts.append(_report(f"{row}, {title}, daskstack", measured, job, rules, run.goals))
        if with_warm:
            verdicts += [_warm(site, stack, title) for title in _RUNS]
        for row, job in jobs.items() if "operator" in options.sides else ():
            # Once, since its later run has a new scheduler, which knows no more than the first.
            theirs = bed_sides.on_the_operator(site, job)
            _report(f"{row}, any run, {REQUIREMENT}", theirs, job, rules, Goals())
            _rank(ours.get(row, []), theirs, rules, ROWS[row][0].goals)
    if "simulator" in options.sides and jobs:
        _predict(jobs, rules, ours)
    if not all(verdicts):
        print("Goals were missed.", file=sys.stderr)
    return 0 if all(verdicts) else 1


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    rows = [*JOBS, "warm"]
    parser = argparse.ArgumentParser("python -m benchmarks cold_bed", description=__doc__)
    parser.add_argument("--rows", nargs="+", choices=rows, default=rows)
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--scale", type=float, default=1, help="multiplies nodes', pulls' and tasks' times")
    options = parser.parse_args(arguments)
    if not 0.2 <= options.scale <= 2:
        parser.error("--scale must be from 0.2 to 2")
    return options


def _report(title: str, measured: Measured, job: Job, rules: Rules, goals: Goals) -> bool:
    """Returns whether every goal is met."""
    best, bill = floor([job], rules), measured.node_seconds(rules)
    figures = measured.seconds / best.seconds[0], bill / best.node_seconds, measured.pods
    time, cost, workers = (
        "" if math.isinf(goal) else f", goal at most {goal:g}: {'met' if value <= goal else 'MISSED'}"
        for value, goal in zip(figures, goals, strict=True)
    )
    late = f"; one came {measured.lateness:.1f} s LATE" * (measured.lateness > _LATE_SECONDS)
    print(
        f"{title}:\n"
        f"  time {measured.seconds:.1f} s; floor {best.seconds[0]:.1f} s; ratio {figures[0]:.2f}{time}\n"
        f"  node-seconds {bill:,.0f}, of which {measured.busy_node_seconds:,.0f} until empty; "
        f"floor {best.node_seconds:,.0f}; ratio {figures[1]:.2f}{cost}\n"
        f"  workers asked for {measured.pods}{workers}\n"
        f"  nodes asked for {measured.requests}{late}",
        flush=True,
    )
    return all(value <= goal for value, goal in zip(figures, goals, strict=True))


def _warm(site: Site, stack: Any, title: str) -> bool:
    warm, present = bed_sides.first_gpu_results(site, stack)
    compare(
        f"first GPU result with warm: 1, {title}", warm, "node and image there", present, at_most=WARM_GOAL
    )
    return statistics.median(warm) <= WARM_GOAL * statistics.median(present)


def _rank(ours: Sequence[Measured], theirs: Measured, rules: Rules, goals: Goals) -> None:
    """In each measure for which the row has a goal."""
    for title, run in zip(_RUNS, ours, strict=False):
        pairs = zip(*((one.seconds, one.node_seconds(rules), one.pods) for one in (run, theirs)), strict=True)
        cells = (
            f"{name} {own / other:.2f} times, {_place(own, other)}"
            for name, (own, other), goal in zip(
                ("time", "node-seconds", "workers"), pairs, goals, strict=True
            )
            if math.isfinite(goal)
        )
        print(f"  daskstack's {title}: {'; '.join(cells)}", flush=True)


def _place(ours: float, theirs: float) -> str:
    return "ahead" if ours < theirs else "level" if ours == theirs else "BEHIND"


def _predict(jobs: Mapping[str, Job], rules: Rules, ours: Mapping[str, Sequence[Measured]]) -> None:
    """After the rest, so that it takes no core from them."""
    scenarios = []
    for row, job in jobs.items():
        scenario = scenario_of(ROWS[row], rules, seed=0)
        scaled = tuple(replace(job, at=one.at) for one in scenario.jobs)
        scenarios.append(replace(scenario, jobs=scaled, sleep_after=SLEEP_SECONDS))
    for row, scenario, outcome in zip(jobs, scenarios, simulate(scenarios, processes=2), strict=True):
        for number, figures in enumerate(figures_of(ROWS[row], scenario, outcome)):
            real = f"; {figures.seconds / ours[row][number].seconds:.2f} times the bed's time" if ours else ""
            print(f"{row}, {_RUNS[number]}, simulator: {_predicted(figures)}{real}", flush=True)


def _predicted(figures: Figures) -> str:
    return (
        f"time {figures.seconds:.1f} s, ratio {figures.time:.2f}; "
        f"node-seconds' ratio {figures.node_seconds:.2f}; "
        f"workers asked for {figures.workers + figures.cancelled:g}"
    )
