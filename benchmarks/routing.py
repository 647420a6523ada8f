"""What routing costs per task, and what backpressure saves, beside stock Dask on the same workers."""

import statistics
import time
from collections.abc import Callable
from typing import Any

import dask
import numpy as np
from distributed import SchedulerPlugin, wait

import daskstack
from benchmarks.harness import compare, deployed, timed
from benchmarks.stock import stock_twin
from tests.support.waiting import until

RUNS = {5_000: 7, 50_000: 3}
WORKERS = {"cpu": 1, "gpu": 1}
LOADS, LOAD_BYTES, INFER_SECONDS = 150, 4_000_000, 0.04
PIPELINE_RUNS = 3


def main() -> None:
    groups = {"cpu": {"cpu": 2}, "gpu": {"cpu": 2, "gpus": 2}}
    fixed = {name: group | {"min": WORKERS[name], "max": WORKERS[name]} for name, group in groups.items()}
    with (
        deployed({"groups": fixed, "models": {"bench": {}}}) as stack,
        stack.connect("bench") as ours,
        stock_twin(stack, "bench", WORKERS, ours.security) as stock,
        # Stock Dask would run plain tasks on the GPU worker too, so they get a twin without it.
        stock_twin(stack, "bench", {"cpu": WORKERS["cpu"]}, ours.security) as stock_cpu,
    ):
        ours.wait_for_workers(sum(WORKERS.values()))
        routed = daskstack.on("gpu")(abs)
        _throughput("unrouted", (ours, abs, None), (stock_cpu, abs, None), at_least=0.95)
        _throughput("routed", (ours, routed, None), (stock, abs, {"GPU": 1}), at_least=0.9)
        _backpressure(ours, stock, stock_cpu)


def _throughput(title: str, *sides: tuple[Any, Callable[..., Any], Any], at_least: float) -> None:
    def rate(client: Any, function: Callable[..., Any], resources: Any, count: int) -> float:
        def run() -> None:
            wait(client.map(function, range(count), pure=False, resources=resources))

        seconds = timed(run)
        _wait_until_empty(client)
        return count / seconds

    costs = []
    for count, runs in RUNS.items():
        ours, stock = zip(*([rate(*side, count) for side in sides] for _ in range(runs)), strict=True)
        compare(f"{title}, {count:,} tasks", ours, "stock", stock, unit="tasks/s", at_least=at_least)
        costs.append([1e6 / one for one in ours])
    compare(f"{title}, cost per task at 50,000", costs[1], "at 5,000", costs[0], unit="µs")


def _wait_until_empty(client: Any) -> None:
    until(
        lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)),
        "an empty scheduler",
    )


def _backpressure(ours: Any, stock: Any, stock_cpu: Any) -> None:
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
        _wait_until_empty(client)
        return peak / 1e6, seconds

    sides = {"ours": (ours, {"GPU": 1}), "stock": (stock, {"GPU": 1}), "unrouted": (stock_cpu, None)}
    runs = [{name: run(*side) for name, side in sides.items()} for _ in range(PIPELINE_RUNS)]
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
