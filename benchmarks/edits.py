"""From saving a file to its result on `local`, beside Ray's `working_dir`; and what unchanged code costs."""

import contextlib
import json
import os
import secrets
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.edited_project import FILES, RUNS, Project, variables_for
from benchmarks.harness import compare, deployed, environment_with
from tests.support.waiting import until

RAY = "ray[default]==2.61.0"
CONNECT_RUNS = 21
# Either side tidies up after a job, which would slow whichever came next.
SETTLE_SECONDS = 2
_RAY_VARIABLES = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
_RAY_JOB = """
import ray
from ranker import core

ray.init(runtime_env={"working_dir": "."}, logging_level="error")
print(ray.get(ray.remote(core.version).remote()))
"""
_CONNECTS = """
import json, sys, time
import daskstack

began = time.perf_counter()
connect = daskstack.connect  # imports Dask
loaded = time.perf_counter() - began

def seconds():
    began = time.perf_counter()
    with connect("dev", sys.argv[1], code=sys.argv[1] == "bench"):
        return time.perf_counter() - began

first = seconds()
print(json.dumps([1000 * one for one in (loaded + first, first, seconds())]))
"""
_CONNECT_CASES = ("A script's connect", "The same, with Dask imported before", "A second connect")


def main() -> None:
    ray = environment_with("ray", [RAY])
    # Ray is installed with its bytecode, and an editable daskstack must write its own.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    file = {"groups": {"cpu": {"min": 1, "max": 1}}, "models": {"bench": {}, "plain": {}}}
    with tempfile.TemporaryDirectory() as folder, deployed(file) as stack:
        project, ours = Project(Path(folder)), variables_for(stack)
        (project.folder / "on_ray.py").write_text(_RAY_JOB)
        (project.folder / "connects.py").write_text(_CONNECTS)
        with _ray_head(ray) as theirs:
            _reruns(project, {"daskstack": (ours,), "Ray": (theirs, str(ray / "bin/python"), "on_ray.py")})
        _connects(project, ours)


def _reruns(project: Project, sides: dict[str, tuple[Any, ...]]) -> None:
    seconds: dict[tuple[str, str], list[float]] = {}
    for run in range(RUNS + 1):
        project.edit()
        for case in ("after an edit", "unchanged"):
            for side, arguments in sides.items():
                taken = project.rerun(*arguments)
                seconds.setdefault((side, case), []).extend([taken] if run else [])
                time.sleep(SETTLE_SECONDS)
    for case in ("after an edit", "unchanged"):
        compare(f"A rerun, {case}", seconds["daskstack", case], "Ray", seconds["Ray", case], at_most=1)
    edited, unchanged = (
        statistics.median(seconds["daskstack", case]) for case in ("after an edit", "unchanged")
    )
    print(f"An edit adds {edited - unchanged:.2f} s, goal at most 3")


def _connects(project: Project, variables: dict[str, str]) -> None:
    def connects(model: str) -> list[float]:
        command = [sys.executable, "connects.py", model]
        return list(
            json.loads(subprocess.check_output(command, cwd=project.folder, env=os.environ | variables))
        )

    runs = [(connects("bench"), connects("plain")) for _ in range(CONNECT_RUNS + 1)][1:]
    for index, which in enumerate(_CONNECT_CASES):
        with_code, without = ([run[side][index] for run in runs] for side in (0, 1))
        title = f"{which}, {FILES} unchanged files"
        compare(title, with_code, "code=False", without, unit="ms", at_most=1.1)


@contextlib.contextmanager
def _ray_head(environment: Path) -> Iterator[dict[str, str]]:
    """Yields the variables with which a job finds it."""
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    with tempfile.TemporaryDirectory() as folder:
        variables = _RAY_VARIABLES | {"RAY_ADDRESS": f"127.0.0.1:{port}", "RAY_TMPDIR": folder}
        variables |= {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": secrets.token_hex(32)}
        options = [
            "--node-ip-address=127.0.0.1",
            f"--port={port}",
            "--num-cpus=1",
            "--include-dashboard=false",
        ]
        # As a module, since the environment's scripts name the folder in which it was built.
        command = [str(environment / "bin/python"), "-m", "ray.scripts.scripts", "start", "--head", "--block"]
        with subprocess.Popen(
            [*command, *options], env=os.environ | variables, stdout=subprocess.DEVNULL
        ) as head:
            try:
                until(lambda: list(Path(folder).glob("ray/ray_current_cluster")), "Ray to start")
                yield variables
            finally:
                head.terminate()
