"""What `connect` and calls by name cost, beside a plain client of the same scheduler."""

from collections.abc import Callable
from typing import Any

import numpy as np
from distributed import Client

import daskstack
from benchmarks.harness import compare, deployed, timed
from tests.support.waiting import until

RUNS = 15
ARRAY_RUNS = 15
ARRAY_BYTES = 100_000_000
COST_RUNS, COST_CALLS = 5, 2000


def main() -> None:
    file = {"groups": {"cpu": {"min": 1, "max": 1}}, "models": {"bench": {}}}
    with deployed(file) as stack, stack.connect("bench") as client:
        client.wait_for_workers(1)

        def one_task(opened: Any) -> None:
            with opened:
                opened.submit(abs, -1, pure=False).result()

        def plain() -> None:
            one_task(Client(client.scheduler.address, security=client.security))

        pairs = [
            (1000 * timed(lambda: one_task(stack.connect("bench"))), 1000 * timed(plain)) for _ in range(RUNS)
        ]
        ours, theirs = zip(*pairs, strict=True)
        compare("connect and one task", ours, "plain TLS Client", theirs, unit="ms", at_most=2)

        array = np.random.default_rng(0).random(ARRAY_BYTES // 8)
        with daskstack.model("dev", "bench", outputs=stack.outputs) as model:
            pairs = [
                (
                    timed(lambda: model.submit("numpy:asarray", array).result()),
                    timed(lambda: client.scatter(array, hash=False).result()),
                )
                for _ in range(ARRAY_RUNS)
            ]
        ours, theirs = zip(*pairs, strict=True)
        compare("100 MB there and back by name", ours, "scatter and gather", theirs, at_most=1.5)
        _scheduler_cost(stack, client)


def _scheduler_cost(stack: Any, client: Any) -> None:
    """The scheduler's CPU time for each tiny call, until its result is fetched and freed."""
    (scheduler,) = stack.processes("bench-scheduler")
    numbers = range(COST_CALLS)

    def microseconds(work: Callable[[], list[int]]) -> float:
        before = sum(scheduler.cpu_times()[:2])
        assert work() == list(numbers)
        until(
            lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)), "no task"
        )
        return 1e6 * (sum(scheduler.cpu_times()[:2]) - before) / COST_CALLS

    def results(futures: list[Any]) -> list[int]:
        return [future.result() for future in futures]

    with daskstack.model("dev", "bench", outputs=stack.outputs) as model:
        sides: dict[str, Callable[[], list[int]]] = {
            "client.map": lambda: client.gather(client.map(abs, numbers, pure=False)),
            "`map`": lambda: results(model.map("builtins:abs", numbers)),
            "`submit` in a loop": lambda: results([model.submit("builtins:abs", n) for n in numbers]),
            "`map` with a group": lambda: results(model.map("builtins:abs", numbers, group="cpu")),
            "client.submit": lambda: [client.submit(abs, n, pure=False).result() for n in numbers],
            "`submit`, awaiting each": lambda: [model.submit("builtins:abs", n).result() for n in numbers],
        }
        costs: dict[str, list[float]] = {name: [] for name in sides}
        for run in range(COST_RUNS):
            # The two that await each call are slow, and run once.
            for name, work in list(sides.items())[: 4 if run else None]:
                costs[name].append(microseconds(work))
    mapped, awaited = costs.pop("client.map"), costs.pop("client.submit")
    for name, ours in costs.items():
        compare(f"Scheduler CPU for a call by {name}", ours, "client.map", mapped, unit="us", at_most=1.5)
    compare("The last again", ours, "client.submit, awaiting each", awaited, unit="us")
