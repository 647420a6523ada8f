"""What `connect` and calls by name cost, beside a plain client of the same scheduler."""

from typing import Any

import numpy as np
from distributed import Client

import daskstack
from benchmarks.harness import compare, deployed, timed

RUNS = 15
ARRAY_RUNS = 15
ARRAY_BYTES = 100_000_000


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
