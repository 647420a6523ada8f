"""Worker-seconds for bursts of work on three groups, against the work itself and against fixed groups."""

import time
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.harness import cluster_and_namespace, compare, deployed
from benchmarks.start import GROUPS, RESOURCES
from tests.support import tasks

IDLE_SECONDS = 10
LIMITS = {"cpu": 4, "gpu": 2, "highmem": 1}
# Second, group, tasks, and the seconds that each takes. One worker runs one task at a time.
TRACE = (
    (0, "cpu", 12, 4),
    (15, "gpu", 4, 6),
    (30, "highmem", 1, 10),
    (45, "cpu", 2, 8),
    (60, "gpu", 6, 4),
    (75, "cpu", 16, 3),
    (85, "highmem", 2, 5),
)
SAMPLE_SECONDS = 0.25
CHART = Path("build/bursts.png")


def main() -> None:
    cluster, namespace = cluster_and_namespace()
    groups = {
        name: GROUPS[name] | {"max": most, "idle_timeout": IDLE_SECONDS} for name, most in LIMITS.items()
    }
    with deployed(cluster.stack(namespace, groups=groups, models={"bursts": {}})) as stack:
        with stack.connect("bursts") as client:
            samples, seconds = _play(client)
        # The controller counts every pod, from its creation until it is gone.
        used = sum(group["worker_seconds"] for group in tasks.status(stack)["bursts"]["groups"].values())
    busy = sum(count * each for _, _, count, each in TRACE)
    windows = sum(min(count, LIMITS[group]) * IDLE_SECONDS for _, group, count, _ in TRACE)
    unit = "worker-seconds"
    compare("bursty trace", [used], "busy time plus idle windows", [busy + windows], unit=unit, at_most=1.3)
    compare(
        "bursty trace", [used], "fixed groups sized for the peak", [sum(LIMITS.values()) * seconds], unit=unit
    )
    _draw(samples)


def _play(client: Any) -> tuple[dict[str, list[tuple[float, int]]], float]:
    """Each group's workers against time, and the time until the last task ended."""
    samples: dict[str, list[tuple[float, int]]] = defaultdict(list)
    began, bursts, last_busy = time.monotonic(), list(TRACE), 0.0
    futures: list[Any] = []
    while True:
        now = time.monotonic() - began
        while bursts and bursts[0][0] <= now:
            second, group, count, each = bursts.pop(0)
            keys = [f"{group}{each}-{second}-{index}" for index in range(count)]
            futures += client.map(time.sleep, [each] * count, key=keys, resources=RESOURCES[group])
        futures = [future for future in futures if not future.done() or future.result()]
        last_busy = now if futures else last_busy
        pods = client.run_on_scheduler(
            lambda dask_scheduler: {
                name: len(unit.instances)
                for name, unit in dask_scheduler.plugins["daskstack"].fleet.units.items()
            }
        )
        for name, count in pods.items():
            samples[name].append((now, count))
        if not bursts and not futures and not any(pods.values()):
            return samples, last_busy
        time.sleep(SAMPLE_SECONDS)


def _draw(samples: dict[str, list[tuple[float, int]]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.6), layout="constrained")
    rows = figure.subplots(len(LIMITS), sharex=True, height_ratios=[most + 1 for most in LIMITS.values()])
    for index, (axes, (name, most)) in enumerate(zip(rows, LIMITS.items(), strict=True)):
        axes.fill_between(*zip(*samples[name], strict=True), step="post", color=f"C{index}", alpha=0.6)
        for second, group, count, each in TRACE:
            if group == name:
                axes.text(second, most + 0.15, f"{count} x {each} s", fontsize=8)
        axes.set(ylabel=name, ylim=(0, most + 1), yticks=range(most + 1))
        axes.spines[["top", "right"]].set_visible(False)
    rows[0].set_title(
        f"Pods per group, with bursts of tasks and an idle timeout of {IDLE_SECONDS} s", fontsize=10
    )
    rows[-1].set_xlabel("seconds")
    CHART.parent.mkdir(exist_ok=True)
    figure.savefig(CHART, dpi=110)
    print(f"The chart is in {CHART}")
