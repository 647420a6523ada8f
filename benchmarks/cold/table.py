"""The simulator's figures for cold starts, as ratios to the floor, beside their goals."""

import argparse
import itertools
import math
import statistics
import sys
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from benchmarks.cold.cluster import SlowPulls
from benchmarks.cold.floor import Rules, floor
from benchmarks.cold.simulator import Outcome, Scenario, simulate
from benchmarks.cold.workloads import FAN_OUT, GROUPS, THREE_STAGES, TINY_TASKS, Job, mixed_day

# Between the runs of a row, so that the model sleeps and every node goes.
_APART_SECONDS = 12 * 3600
# The goals are for GKE's default. With a shorter delay, the figures are only reported.
_JUDGED_DELAY = 600
_SHORTEST_START = 20


class Goals(NamedTuple):
    """At most. The first two are ratios to the floor."""

    time: float = math.inf
    node_seconds: float = math.inf
    workers: float = math.inf


@dataclass(frozen=True)
class Run:
    # A run without a title only gives the model something to remember.
    title: str
    jobs: Callable[[int], Sequence[Job]]
    goals: Goals = Goals()  # noqa: RUF009
    # How much longer its pulls take, in starts.
    slow_pull: float = 0


class Figures(NamedTuple):
    seconds: float
    floor_seconds: float
    time: float
    node_seconds: float
    workers: float
    cancelled: float


def _first_and_later(job: Job, first: Goals, later: Goals) -> list[Run]:
    return [Run("first run ever", lambda _: [job], first), Run("later run", lambda _: [job], later)]


def _after_a_change(before: Job, after: Job, slow_pull: float = 0) -> list[Run]:
    runs = (Run(f"run {n} after", lambda _: [after], slow_pull=slow_pull * (n == 1)) for n in (1, 2, 3))
    return [Run("", lambda _: [before]), *runs]


ROWS = {
    "fan-out": _first_and_later(FAN_OUT, Goals(1.25, 1.6), Goals(1.1, 1.25)),
    "stages": _first_and_later(THREE_STAGES, Goals(1.4, 1.6), Goals(1.1, 1.25)),
    "tiny": _first_and_later(TINY_TASKS, Goals(workers=GROUPS["cpu"] / 4), Goals(workers=2)),
    "day": [
        Run("first day ever", mixed_day, Goals(node_seconds=1.6)),
        Run("later day", lambda seed: mixed_day(seed, day=1), Goals(node_seconds=1.25)),
    ],
    "slower": _after_a_change(FAN_OUT.slowed(0.01), FAN_OUT),
    "faster": _after_a_change(TINY_TASKS.slowed(100), TINY_TASKS),
    "new-image": _after_a_change(THREE_STAGES, THREE_STAGES, slow_pull=2),
}


def scenario_of(runs: Sequence[Run], rules: Rules, seed: int, *, adds_nodes: bool = False) -> Scenario:
    jobs, slow_pulls = [], SlowPulls()
    for run, since, until in _spans(runs):
        jobs += [replace(job, at=since + job.at) for job in run.jobs(seed)]
        if run.slow_pull:
            slow_pulls = SlowPulls(since, until, run.slow_pull * rules.start)
    return Scenario(tuple(jobs), rules, seed, adds_nodes, slow_pulls=slow_pulls)


def figures_of(runs: Sequence[Run], scenario: Scenario, outcome: Outcome) -> Iterator[Figures]:
    for run, since, until in _spans(runs):
        own = [index for index, job in enumerate(scenario.jobs) if since <= job.at < until]
        rules = replace(scenario.rules, start=scenario.rules.start * (1 + run.slow_pull))
        best, usage = floor((scenario.jobs[one] for one in own), rules), outcome.usage(since, until)
        seconds, least = sum(outcome.seconds[one] for one in own), sum(best.seconds)
        yield Figures(seconds, least, seconds / least, usage.node_seconds / best.node_seconds, *usage[1:])


def main(*arguments: str) -> int:
    options = _parse(arguments)
    cases = [
        (row, Rules(start, delay, options.workers_per_node))
        for delay, start, row in itertools.product(options.removal_delays, options.starts, options.rows)
    ]
    seeds = range(options.seeds)
    scenarios = [
        scenario_of(ROWS[row], rules, seed, adds_nodes=options.adds_nodes)
        for (row, rules), seed in itertools.product(cases, seeds)
    ]
    played = zip(scenarios, simulate(scenarios, options.processes), strict=True)
    missed = []
    for row, rules in cases:
        if row == options.rows[0]:
            print(f"\nStarts of {rules.start:g} s; an empty node stays for {rules.removal_delay:g} s")
            _print_line("", "seconds", "floor", "time (goal)", "node-s (goal)", "started (goal)", "cancelled")
        by_seed = []
        for scenario, outcome in itertools.islice(played, len(seeds)):
            by_seed.append(list(figures_of(ROWS[row], scenario, outcome)))
            for at, what in outcome.trace if options.trace else ():
                print(f"{at % _APART_SECONDS:9.1f}  {what}")
        for run, samples in zip(ROWS[row], zip(*by_seed, strict=True), strict=True):
            mean = Figures(*map(statistics.mean, zip(*samples, strict=True)))
            goals = run.goals if rules.removal_delay == _JUDGED_DELAY else Goals()
            if run.title and not _report(f"{row}, {run.title}", mean, goals):
                missed.append(f"{row} at {rules.start:g} s")
            if run.title and row == "day" and len(samples) > 1:
                worst = Figures(*map(max, zip(*samples, strict=True)))
                _print_line(
                    "  the worst of the seeds", "", "", f"{worst.time:.2f}", f"{worst.node_seconds:.2f}"
                )
    if missed:
        print(f"Goals missed in: {', '.join(dict.fromkeys(missed))}", file=sys.stderr)
    return 1 if missed else 0


def _parse(arguments: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m benchmarks cold", description=__doc__)
    parser.add_argument("--starts", nargs="+", type=float, default=[90, 300], help="seconds, with a new node")
    parser.add_argument("--rows", nargs="+", choices=ROWS, default=list(ROWS))
    parser.add_argument("--seeds", type=int, default=4, help="how many to average")
    parser.add_argument("--removal-delays", nargs="+", type=float, default=[_JUDGED_DELAY, 60])
    parser.add_argument("--workers-per-node", type=int, default=1)
    parser.add_argument("--adds-nodes", action="store_true", help="tell schedulers so, as on gke")
    parser.add_argument("--trace", action="store_true", help="print each change of replicas and pods")
    parser.add_argument("--processes", type=int, default=2, help="runs at a time")
    options = parser.parse_args(arguments)
    if min(options.seeds, options.workers_per_node, options.processes) < 1:
        parser.error("it takes at least 1 seed, 1 worker per node and 1 process")
    if not all(_SHORTEST_START <= one <= 900 for one in options.starts):
        parser.error(f"--starts must be from {_SHORTEST_START} to 900 seconds")
    if not all(0 <= one <= 1800 for one in options.removal_delays):
        parser.error("--removal-delays must be from 0 to 1800 seconds")
    return options


def _spans(runs: Sequence[Run]) -> Iterator[tuple[Run, float, float]]:
    return ((run, n * _APART_SECONDS, (n + 1) * _APART_SECONDS) for n, run in enumerate(runs))


def _report(title: str, figures: Figures, goals: Goals) -> bool:
    """Returns whether every goal is met."""
    judged = list(zip((figures.time, figures.node_seconds, figures.workers), goals, strict=True))
    cells = (
        f"{value:{form}}" + ("" if math.isinf(goal) else f" ({goal:g}){' MISSED' * (value > goal)}")
        for (value, goal), form in zip(judged, (".2f", ".2f", ".4g"), strict=True)
    )
    seconds = f"{figures.seconds:,.0f}", f"{figures.floor_seconds:,.0f}"
    _print_line(title, *seconds, *cells, f"{figures.cancelled:.4g}")
    return all(value <= goal for value, goal in judged)


def _print_line(*cells: str) -> None:
    print("".join(map(str.ljust, cells, (26, 9, 9, 20, 20, 16, 0))), flush=True)
