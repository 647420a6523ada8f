"""A second job's wait beside a backlog, how two backlogs share a group, and what that costs."""

import time
import uuid
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from distributed import Client

from benchmarks.harness import compare
from benchmarks.stock import twins, wait_until_empty
from daskstack.protocol.client_scheduler import NEWS_TOPIC
from tests.support.waiting import until

THREADS = 2
TASK_SECONDS = 3
# Stock Dask's wait grows with this, and ours does not.
BACKLOG = 5 * THREADS
SPLIT_SECONDS = 8
CHAIN_STEPS = 300
GPU = {"resources": {"GPU": 1}}


def main() -> None:
    with twins(THREADS) as (ours, stock, stock_cpu):
        plain, gpu = (ours, stock_cpu), (ours, stock)
        for kind, sides, options, count in (
            # Dask lets a single plain task pass its queue, but not a map that is large enough to join it.
            ("one plain task", plain, {}, 1),
            ("the first of a plain map", plain, {}, 5 * THREADS),
            ("one GPU task", gpu, GPU, 1),
        ):
            waits, stock_waits = _on_each(sides, _waits, options, count)
            compare(f"second job's wait, {kind}", waits, "stock", stock_waits)
            verdict = "met" if max(waits) <= 2 * TASK_SECONDS else "MISSED"
            print(f"the longest of those waits, goal at most {2 * TASK_SECONDS} s: {verdict}", flush=True)
        for kind, sides, options, lengths in (
            ("plain tasks of 1 s and 0.1 s", plain, {}, (1, 0.1)),
            ("GPU tasks of 0.25 s", gpu, GPU, (0.25, 0.25)),
        ):
            part, stock_part = _on_each(sides, _split, options, lengths)
            print(
                f"second job's part of the busy time, {kind}: {part:.0%}; stock {stock_part:.0%}", flush=True
            )
        # Turns lose here: the first job must share, and a thread idles between a chain's steps.
        (first, both), (stock_first, stock_both) = _on_each(plain, _beside_a_chain)
        compare("a backlog's time beside a later job's chain", [first], "stock", [stock_first])
        compare("time until both are done", [both], "stock", [stock_both])


def _on_each(sides: Sequence[Any], measure: Callable[..., Any], *arguments: Any) -> list[Any]:
    """Side by side, since the tasks only sleep. `measure` gets two new jobs."""

    def run(side: Any) -> Any:
        with _job(side) as first, _job(side) as second:
            result = measure(first, second, *arguments)
        wait_until_empty(side)
        # Stock Dask cannot stop the tasks that were running.
        until(lambda: not any(side.run(lambda dask_worker: len(dask_worker.active_keys)).values()), "quiet")
        return result

    with ThreadPoolExecutor() as pool:
        return list(pool.map(run, sides))


def _job(side: Any) -> Any:
    client = Client(side.scheduler.address, security=side.security, set_as_default=False)
    client.subscribe_topic(NEWS_TOPIC, lambda event: None)
    return client


def _submit(client: Any, count: int, seconds: float, options: dict[str, Any]) -> list[Any]:
    """Each result is when its task began and ended."""

    def task(_: int) -> tuple[float, float]:
        began = time.time()
        # In steps, or a cancelled one would have its worker restarted.
        while (left := began + seconds - time.time()) > 0:
            time.sleep(min(left, 0.1))
        return began, time.time()

    futures: list[Any] = client.map(task, range(count), key=f"task{uuid.uuid4().hex}", **options)
    return futures


def _waits(first: Any, second: Any, options: dict[str, Any], count: int) -> list[float]:
    """The second job asks just after tasks have begun, and again while the backlog saturates the group."""
    backlog = _submit(first, BACKLOG, TASK_SECONDS, options)
    waits: list[float] = []
    while sum(not future.done() for future in backlog) > 2 * THREADS:
        time.sleep(0.3)
        asked = time.time()
        waits.append(min(second.gather(_submit(second, count, 0, options)))[0] - asked)
    return waits


def _split(first: Any, second: Any, options: dict[str, Any], lengths: Sequence[float]) -> float:
    backlogs = {}
    for job, seconds in zip((first, second), lengths, strict=True):
        backlogs[job] = _submit(job, round(2 * THREADS * SPLIT_SECONDS / seconds), seconds, options)
        time.sleep(0.5)
    since = time.time()
    time.sleep(SPLIT_SECONDS + max(lengths))
    spans = (job.gather([future for future in futures if future.done()]) for job, futures in backlogs.items())
    earlier, later = (
        sum(max(min(end, since + SPLIT_SECONDS) - max(began, since), 0) for began, end in own)
        for own in spans
    )
    return float(later / (earlier + later))


def _beside_a_chain(first: Any, second: Any) -> tuple[float, float]:
    """Seconds until a backlog is done, and until a job of tiny steps that follow one another is too."""
    began, backlog = time.time(), _submit(first, 4 * THREADS, 1, {})
    time.sleep(0.5)
    graph = {("step", i): (abs, ("step", i - 1) if i else 0) for i in range(CHAIN_STEPS)}
    second.get(graph, ("step", CHAIN_STEPS - 1))
    ended = max(end for _, end in first.gather(backlog))
    return ended - began, time.time() - began
