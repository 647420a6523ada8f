"""A value from one model to another, and the memory that large calls take in a scheduler. Linux only."""

import concurrent.futures
import contextlib
import functools
import pkgutil
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import psutil
from distributed import wait

import daskstack
from benchmarks.harness import compare, deployed, spread, timed

RUNS = 5
MB = 10**6
JOBS = """
import numpy as np, pandas as pd

def array():
    return np.ones(125_000_000)

def numbers():
    return pd.DataFrame(np.ones((10, 12_500_000)).T, columns=list("abcdefghij"), copy=False)

def gaps():
    frame = numbers()
    frame.iloc[::100] = np.nan
    return frame

def strings():
    return pd.DataFrame({"text": pd.Series([f"{n:050}" for n in range(2_000_000)], dtype=object)})
"""
VALUES = {
    "array": "A 1 GB array",
    "numbers": "A 1 GB frame of numbers",
    "gaps": "The same with missing values",
    "strings": "2 million Python strings",
}


def main() -> None:
    worker = {"cpu": 1, "memory": "8Gi", "max": 1}
    file = {
        "groups": {"cpu": worker | {"min": 1}, "peer": worker | {"min": 1}, "absent": worker},
        "models": {"first": {}, "second": {"groups": ["cpu"]}},
    }
    with deployed(file) as stack:
        (stack.root / "jobs.py").write_text(JOBS)
        first, second = (daskstack.model("dev", name, outputs=stack.outputs) for name in ("first", "second"))
        with first, second:
            _between_models(stack, first, second)
            _through_a_scheduler(stack, first)


def _between_models(stack: Any, first: Any, second: Any) -> None:
    def make(name: str) -> Any:
        return pkgutil.resolve_name(name)()

    def by_ref(name: str, through_driver: list[float], extra: list[float]) -> float:
        ref = first.defer(name).wait()
        second.submit("builtins:len", "awake").result()
        (holder,) = stack.processes("first-cpu")
        with _rise(holder, extra), _traffic(through_driver):
            return timed(lambda: second.submit("builtins:len", ref).result())

    def by_dask(name: str) -> float:
        wait(future := client.submit(make, name, workers=["cpu"], pure=False))
        return timed(lambda: client.submit(len, future, workers=["peer"]).result())

    with stack.connect("first") as client:
        for name, title in VALUES.items():
            through_driver: list[float] = []
            extra: list[float] = []
            pairs = [
                (by_ref(f"jobs:{name}", through_driver, extra), by_dask(f"jobs:{name}")) for _ in range(RUNS)
            ]
            ours, theirs = zip(*pairs, strict=True)
            compare(f"{title} to another model", ours, "by Dask within one model", theirs, at_most=1.5)
            verdict = "met" if max(through_driver) < MB else "MISSED"
            kilobytes = spread([one / 1000 for one in through_driver], "kB")
            print(f"  through the driver: {kilobytes}, goal under 1 MB: {verdict}")
            print(f"  more memory in the holder: {spread(extra, 'MB')}", flush=True)


def _through_a_scheduler(stack: Any, model: Any) -> None:
    (scheduler,) = stack.processes("first-scheduler")
    array, waits = np.ones(600 * MB // 8), []

    def there_and_back() -> None:
        large = model.submit("numpy:asarray", array)
        while not large.done():
            waits.append(1000 * timed(lambda: model.submit("builtins:abs", 1, group="peer").result()))
            time.sleep(0.02)
        assert large.result().shape == array.shape

    def mapped(count: int, size: int, group: str) -> None:
        busy = model.submit("time:sleep", 3)
        futures = model.map("numpy:asarray", [array[: size // 8]] * count, group=group)
        concurrent.futures.wait([busy, *futures])
        assert all(one.result().nbytes == size for one in futures)

    cases: dict[str, Callable[[], None]] = {
        "600 MB there and back": there_and_back,
        "150 x 10 MB there and back, workers busy": functools.partial(mapped, 150, 10 * MB, "cpu"),
        "150 x 10 MB there and back, no worker yet": functools.partial(mapped, 150, 10 * MB, "absent"),
        "10,000 x 30 kB there and back, workers busy": functools.partial(mapped, 10_000, 30_000, "cpu"),
    }
    rest = scheduler.memory_info().rss
    for title, case in cases.items():
        rises: list[float] = []
        with _rise(scheduler, rises, rest):
            seconds = timed(case)
        verdict = "met" if rises[0] <= 100 else "MISSED"
        print(
            f"{title}: {seconds:.1f} s; scheduler {rises[0]:.0f} MB above its rest, goal 100: {verdict}",
            flush=True,
        )
    print(f"A small call beside the 600 MB: {spread(waits, 'ms')}")


@contextlib.contextmanager
def _rise(process: psutil.Process, megabytes: list[float], rest: int | None = None) -> Iterator[None]:
    """By the kernel's own record of the peak, which no sampling would miss."""
    folder = Path("/proc", str(process.pid))
    (folder / "clear_refs").write_text("5")
    rest = rest or process.memory_info().rss
    yield
    peak = int((folder / "status").read_text().partition("VmHWM:")[2].split()[0]) * 1024
    megabytes.append((peak - rest) / MB)


@contextlib.contextmanager
def _traffic(counts: list[float]) -> Iterator[None]:
    """All that this process reads and writes, its TLS sockets included."""
    before = psutil.Process().io_counters()
    yield
    after = psutil.Process().io_counters()
    counts.append(after.read_chars - before.read_chars + after.write_chars - before.write_chars)
