"""Sixty models on four GPUs in the simulator, and the time that the allocator takes for 600."""

import random
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from benchmarks.cold.floor import Rules
from benchmarks.cold.session import Run
from benchmarks.cold.simulator import ScarcePool, Scenario, simulate
from benchmarks.cold.workloads import Job, Stage
from benchmarks.harness import spread, timed
from daskstack.controller.sharing.allocator import Bid, allocate

GPUS, MODELS, HOURS = 4, 60, 4
# Ten starts of a simulated worker, on average.
TASK_SECONDS = 30
MANY_MODELS, MOST_MILLISECONDS = 600, 10
LEAST_BUSY, MOST_DEVIATION = 0.9, 0.1


class Fairness(NamedTuple):
    # The part of the GPUs' time in which they ran tasks.
    busy: float
    # Of the model whose part of the work is farthest from its share, as a part of that share.
    deviation: float
    recomputed: int
    # The longest that a model ran nothing.
    longest_wait: float

    @classmethod
    def of(
        cls, runs: Mapping[str, Sequence[Run]], shares: Mapping[str, float], since: float, until: float
    ) -> "Fairness":
        """Every model has work waiting between these times."""
        worked = {
            model: sum(max(min(one.began + one.seconds, until) - max(one.began, since), 0) for one in own)
            for model, own in runs.items()
        }
        for_one_share = sum(worked.values()) / sum(shares.values())
        return cls(
            sum(worked.values()) / (GPUS * (until - since)),
            max(abs(worked[model] / (share * for_one_share) - 1) for model, share in shares.items()),
            sum(len(own) - len(Counter(one.key for one in own)) for own in runs.values()),
            max(_longest_gap(own, since, until) for own in runs.values()),
        )

    @property
    def is_met(self) -> bool:
        return self.busy >= LEAST_BUSY and self.deviation <= MOST_DEVIATION and not self.recomputed

    def __str__(self) -> str:
        return (
            f"{self.busy:.1%} busy, shares within {self.deviation:.1%}, {self.recomputed} recomputed, "
            f"longest wait {self.longest_wait:,.0f} s; goals {LEAST_BUSY:.0%}, {MOST_DEVIATION:.0%} and 0: "
            f"{'met' if self.is_met else 'MISSED'}"
        )


def main() -> int:
    milliseconds = _time_allocate()
    is_met = statistics.median(milliseconds) < MOST_MILLISECONDS
    verdict = f"goal under {MOST_MILLISECONDS} ms: {'met' if is_met else 'MISSED'}"
    print(f"allocate for {MANY_MODELS} models: {spread(milliseconds, 'ms')}; {verdict}", flush=True)
    (outcome,) = simulate([scenario := saturated(MODELS, HOURS * 3600)])
    fairness = Fairness.of(outcome.runs, shares_of(MODELS), 0, scenario.until)
    print(f"{MODELS} models on {GPUS} GPUs: {fairness}", flush=True)
    return not (is_met and fairness.is_met)


def shares_of(models: int) -> dict[str, float]:
    """Every third model has twice the share."""
    return {f"model{number}": 1 if number % 3 else 2 for number in range(models)}


def saturated(models: int, seconds: float) -> Scenario:
    """The first model comes alone and takes every GPU. Each has twice the work that it can get done."""
    chance, shares = random.Random(0), shares_of(models)
    jobs: list[Job] = []
    for model, share in shares.items():
        count = round(2 * GPUS * seconds / TASK_SECONDS * share / sum(shares.values()))
        lengths = tuple(TASK_SECONDS * chance.uniform(0.8, 1.2) for _ in range(count))
        jobs.append(Job((Stage("train", "gpu", lengths),), model, chance.uniform(10, 15) if jobs else 0))
    pool = ScarcePool(GPUS, shares)
    return Scenario(tuple(jobs), Rules(0), scarce=pool, until=seconds, idle_step=30)


def _longest_gap(runs: Sequence[Run], since: float, until: float) -> float:
    longest, busy_until = 0.0, since
    for one in sorted(runs, key=lambda one: one.began):
        longest = max(longest, min(one.began, until) - busy_until)
        busy_until = max(busy_until, one.began + one.seconds)
    return max(longest, until - busy_until)


def _time_allocate() -> list[float]:
    """Workers of different sizes, which all want more than there is."""
    chance, capacity = random.Random(0), {"gpus": 64.0, "cpu": 1024.0, "memory": 4096.0}
    bids = [
        Bid(
            f"model{number}",
            {
                "gpus": chance.choice([1, 2, 4]),
                "cpu": chance.randint(1, 32),
                "memory": chance.randint(4, 128),
            },
            need=chance.randint(1, 8),
            share=chance.choice([0.5, 1, 2]),
            floor=int(number < 8),
            credit=chance.uniform(-60, 60),
        )
        for number in range(MANY_MODELS)
    ]
    return [1000 * timed(lambda: allocate(capacity, bids)) for _ in range(21)]
