"""Bursts of work on three groups: what they cost in pods, and how long they wait."""

import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.pod_log import PodLog
from benchmarks.sides import IDLE_SECONDS, LANES, Side

# Second, lane, tasks, and the seconds that each takes.
TRACE = (
    (0, "cpu", 12, 4),
    (15, "gpu", 4, 6),
    (30, "highmem", 1, 10),
    (45, "cpu", 2, 8),
    (60, "gpu", 6, 4),
    (75, "cpu", 16, 3),
    (85, "highmem", 2, 5),
)
LIMITS = {lane: LANES[lane]["max"] for _, lane, _, _ in TRACE}
BUSY_SECONDS = sum(count * each for _, _, count, each in TRACE)
# One for each worker that a burst can use.
IDLE_WINDOWS = sum(min(count, LIMITS[lane]) * IDLE_SECONDS for _, lane, count, _ in TRACE)
LIMIT_SECONDS = 190
CHART = Path("build/bursts.png")
_POLL_SECONDS = 0.05


@dataclass
class Played:
    """Times count from the first burst."""

    # When each pod was created, and when it was gone.
    pods: dict[str, list[tuple[float, float]]]
    # When each burst had all its results.
    finished: dict[int, float]
    # Otherwise it was cut off at the limit, and its figures are too low.
    is_complete: bool

    @property
    def worker_seconds(self) -> float:
        return sum(gone - created for lives in self.pods.values() for created, gone in lives)

    @property
    def seconds_per_burst(self) -> float:
        return sum(self.finished.get(second, LIMIT_SECONDS) - second for second, *_ in TRACE) / len(TRACE)


def play(side: Side, log: PodLog) -> Played:
    for lane in LIMITS:
        side.adapt(lane)
    time.sleep(IDLE_SECONDS / 2)  # the middle of the operator's period
    began, coming = time.monotonic(), list(TRACE)
    running: dict[tuple[int, str], list[Any]] = {}
    finished: dict[int, float] = {}
    told: Counter[str] = Counter()
    while (now := time.monotonic() - began) < LIMIT_SECONDS:
        if coming and coming[0][0] <= now:
            second, lane, count, each = coming.pop(0)
            keys = [f"{lane}{each}-{second}-{index}" for index in range(count)]
            running[second, lane] = side.client(lane).map(
                time.sleep, [each] * count, key=keys, resources=side.resources(lane)
            )
        # Results are let go as they come, since a worker that holds one cannot be the last to leave.
        running = {burst: _unfinished(futures) for burst, futures in running.items()}
        finished |= {second: now for (second, _), futures in running.items() if not futures}
        running = {burst: futures for burst, futures in running.items() if futures}
        for lane in LIMITS:
            tasks = sum(count for second, _, count, _ in TRACE if (second, lane) in running)
            if tasks != told[lane]:
                side.expect(lane, tasks)
                told[lane] = tasks
        if not coming and not running and not any(log.count(side.labels(lane)) for lane in LIMITS):
            break
        time.sleep(_POLL_SECONDS)
    pods = {
        lane: [
            (one.created - began, min(one.gone - began, now)) for one in log.lives(side.labels(lane), began)
        ]
        for lane in LIMITS
    }
    return Played(pods, finished, is_complete=now < LIMIT_SECONDS)


def _unfinished(futures: list[Any]) -> list[Any]:
    """Raises for a task that failed."""
    return [future for future in futures if not future.done() or future.result()]


def draw(ours: Played, operator: Played) -> None:
    from matplotlib.figure import Figure

    end = max(gone for played in (ours, operator) for lives in played.pods.values() for _, gone in lives)
    times = [tenth / 10 for tenth in range(int(10 * end) + 10)]

    def counts(played: Played, lane: str) -> list[int]:
        return [sum(created <= now < gone for created, gone in played.pods[lane]) for now in times]

    tops = {
        lane: max(most, *counts(ours, lane), *counts(operator, lane)) + 1 for lane, most in LIMITS.items()
    }
    figure = Figure(figsize=(8, 4), layout="constrained")
    rows = figure.subplots(len(tops), sharex=True, height_ratios=list(tops.values()))
    for axes, (lane, top) in zip(rows, tops.items(), strict=True):
        axes.fill_between(times, counts(ours, lane), step="post", alpha=0.6, linewidth=0, label="daskstack")
        axes.step(times, counts(operator, lane), where="post", color="C1", label="operator")
        for second, _, count, each in (burst for burst in TRACE if burst[1] == lane):
            axes.axvline(second, color="gray", linewidth=0.6, linestyle=":")
            axes.text(second + 0.7, top - 0.75, f"{count} x {each} s", fontsize=8)
        axes.set(ylabel=lane, ylim=(0, top), yticks=range(top))
        axes.spines[["top", "right"]].set_visible(False)
    rows[0].set_title("Worker pods per group, with bursts of tasks at the dotted lines", fontsize=10)
    rows[1].legend(loc="upper right", frameon=False, fontsize=9)
    rows[-1].set_xlabel("seconds")
    CHART.parent.mkdir(exist_ok=True)
    figure.savefig(CHART, dpi=110)
    print(f"The chart is in {CHART}")
