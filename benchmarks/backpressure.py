"""The memory that fast loaders fill ahead of a slow GPU stage, and what holding them back costs."""

# Or the annotations of the gauge would be evaluated in the scheduler.
from __future__ import annotations

import statistics
import time
from collections.abc import Callable
from typing import Any

import dask
import numpy as np
from distributed import SchedulerPlugin

from benchmarks.harness import compare, timed
from benchmarks.stock import twins, wait_until_empty

LOADS, LOAD_BYTES, INFER_SECONDS = 150, 4_000_000, 0.04
THREADS = 2
RUNS = 3


def main() -> None:
    with twins(THREADS) as clients:
        _measure(*clients)


def _measure(ours: Any, stock: Any, stock_cpu: Any) -> None:
    def infer(block: Any) -> float:
        time.sleep(INFER_SECONDS)
        return float(block[0])

    def run(client: Any, resources: dict[str, int] | None) -> tuple[float, float]:
        """The peak of stored megabytes, and the seconds taken."""
        loads = [dask.delayed(np.ones)(LOAD_BYTES // 8) for _ in range(LOADS)]
        with dask.annotate(**({"resources": resources} if resources else {})):
            results = [dask.delayed(infer)(load) for load in loads]
        client.run_on_scheduler(_install_gauge())
        seconds = timed(lambda: client.compute(dask.delayed(sum)(results)).result())
        peak = client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.plugins.pop("gauge").peak)
        wait_until_empty(client)
        return peak / 1e6, seconds

    sides = {"ours": (ours, {"GPU": 1}), "stock": (stock, {"GPU": 1}), "unrouted": (stock_cpu, None)}
    runs = [{name: run(*side) for name, side in sides.items()} for _ in range(RUNS)]
    peaks, seconds = ({name: [one[name][i] for one in runs] for name in sides} for i in range(2))
    compare(
        "peak stored, cpu to gpu", peaks["ours"], "unrouted graph", peaks["unrouted"], unit="MB", at_most=4
    )
    print(f"peak stored, cpu to gpu, stock Dask: {statistics.median(peaks['stock']):.0f} MB")
    compare("time for the same", seconds["ours"], "stock", seconds["stock"], at_most=1.1)


def _install_gauge() -> Callable[..., None]:
    def install(dask_scheduler: Any) -> None:
        class Gauge(SchedulerPlugin):
            name, peak = "gauge", 0

            def transition(self, *args: Any, **kwargs: Any) -> None:
                self.peak = max(self.peak, sum(worker.nbytes for worker in dask_scheduler.workers.values()))

        dask_scheduler.add_plugin(Gauge())

    return install
