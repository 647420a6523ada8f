"""What routing costs per task, beside stock Dask on the same workers."""

from collections.abc import Callable
from typing import Any

import daskstack
from benchmarks.harness import compare, timed
from benchmarks.stock import twins, wait_until_empty

# Two runs of the same side can differ by half, so a ratio needs several.
RUNS = {5_000: 10, 50_000: 6}
# With few threads, Dask waits on its message batches, and that would hide any cost of ours.
THREADS = 32


def main() -> None:
    with twins(THREADS) as (ours, stock, stock_cpu):
        routed = daskstack.on("gpu")(abs)
        _throughput("routed", (ours, routed, None), (stock, abs, {"GPU": 1}), at_least=0.9)
        _throughput("unrouted", (ours, abs, None), (stock_cpu, abs, None), at_least=0.95)


def _throughput(title: str, *sides: tuple[Any, Callable[..., Any], Any], at_least: float) -> None:
    def rate(client: Any, function: Callable[..., Any], resources: Any, count: int) -> float:
        def run() -> None:
            client.gather(client.map(function, range(count), pure=False, resources=resources))

        seconds = timed(run)
        wait_until_empty(client)
        return count / seconds

    costs = []
    for count, runs in RUNS.items():
        ours: list[float] = []
        stock: list[float] = []
        turns = list(zip((ours, stock), sides, strict=True))
        for _ in range(runs):
            for rates, side in turns:
                rates.append(rate(*side, count))
            # The sides take turns to go first, so that neither always starts on the other's cleanup.
            turns.reverse()
        compare(f"{title}, {count:,} tasks", ours, "stock", stock, unit="tasks/s", at_least=at_least)
        costs.append([1e6 / one for one in ours])
    compare(f"{title}, cost per task at 50,000", costs[1], "at 5,000", costs[0], unit="µs")
