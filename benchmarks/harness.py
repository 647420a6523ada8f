"""Timing, printing, and the stacks that benchmarks run on."""

import contextlib
import logging
import secrets
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import psutil

from tests.support.cluster import Cluster
from tests.support.workspace import Workspace
from tests.testbed import cache


def timed(action: Callable[[], object]) -> float:
    began = time.perf_counter()
    action()
    return time.perf_counter() - began


def spread(samples: Sequence[float], unit: str = "s") -> str:
    digits = ",.0f" if statistics.median(samples) >= 100 else ".3g"
    extremes = f" ({min(samples):{digits}} to {max(samples):{digits}})" if len(samples) > 1 else ""
    return f"{statistics.median(samples):{digits}} {unit}{extremes}"


def compare(
    title: str,
    ours: Sequence[float],
    baseline_name: str,
    baseline: Sequence[float],
    *,
    unit: str = "s",
    at_most: float | None = None,
    at_least: float | None = None,
) -> None:
    """Print medians with their extremes, and the ratio of the medians against its goal."""
    ratio = statistics.median(ours) / statistics.median(baseline)
    goal = ""
    if at_most is not None:
        goal = f", goal at most {at_most:g}: {'met' if ratio <= at_most else 'MISSED'}"
    if at_least is not None:
        goal = f", goal at least {at_least:g}: {'met' if ratio >= at_least else 'MISSED'}"
    print(
        f"{title}: {spread(ours, unit)}; {baseline_name} {spread(baseline, unit)}; ratio {ratio:.2f}{goal}",
        flush=True,
    )


@contextlib.contextmanager
def deployed(stack: dict[str, Any]) -> Iterator[Any]:
    logging.getLogger("daskstack").setLevel(logging.ERROR)
    with tempfile.TemporaryDirectory() as folder, Workspace(Path(folder) / "project") as workspace:
        workspace.up(stack)
        yield workspace


def environment_with(name: str, requirements: Sequence[str]) -> Path:
    """A cached virtual environment for a baseline."""

    def build(folder: Path) -> None:
        uv = [sys.executable, "-m", "uv", "--quiet"]
        subprocess.run([*uv, "venv", "--no-project", "--python", sys.executable, folder], check=True)
        install = ["pip", "install", "--compile-bytecode", "--python", str(folder)]
        subprocess.run([*uv, *install, *requirements], check=True)

    return Path(cache.ensure(cache.entry(name, [sys.base_prefix, requirements]), build))


def cluster_and_namespace() -> tuple[Any, str]:
    return Cluster.named_by_environment(), f"bench-{secrets.token_hex(3)}"


def process_in(pod: str, program: str) -> psutil.Process:
    """The test cluster's pods are processes of this machine."""
    (process,) = (
        one
        for one in psutil.process_iter(["environ"])
        if (one.info["environ"] or {}).get("HOSTNAME") == pod and program in one.cmdline()
    )
    return process
