"""Stock Dask on this machine, started with the arguments and TLS of a daskstack model, less the agent."""

import contextlib
import os
import socket
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from distributed import Client

from benchmarks.harness import deployed
from daskstack.host.stack_folder import Recipe, StackFolder
from tests.support.waiting import until

WORKERS = {"cpu": 1, "gpu": 1}


@contextlib.contextmanager
def twins(threads: int) -> Iterator[tuple[Any, Any, Any]]:
    """A model; stock Dask on the same workers; and on the CPU worker alone, where plain tasks belong."""
    groups = {"cpu": {"cpu": threads}, "gpu": {"cpu": threads, "gpus": threads}}
    fixed = {name: group | {"min": WORKERS[name], "max": WORKERS[name]} for name, group in groups.items()}
    with (
        deployed({"scheduler": {"memory": "4Gi"}, "groups": fixed, "models": {"bench": {}}}) as stack,
        stack.connect("bench") as ours,
        _twin(stack, "bench", WORKERS, ours.security) as stock,
        _twin(stack, "bench", {"cpu": WORKERS["cpu"]}, ours.security) as stock_cpu,
    ):
        ours.wait_for_workers(sum(WORKERS.values()))
        yield ours, stock, stock_cpu


def wait_until_empty(client: Any) -> None:
    until(
        lambda: not client.run_on_scheduler(lambda dask_scheduler: len(dask_scheduler.tasks)),
        "an empty scheduler",
    )


@contextlib.contextmanager
def _twin(stack: Any, model: str, workers: dict[str, int], security: Any) -> Iterator[Any]:
    units = StackFolder(Path(stack.outputs["daskstack"]["local"]["folder"])).units
    address = stack.outputs["daskstack"]["models"][model]["address"]
    with socket.create_server(("127.0.0.1", 0)) as probe:
        old_port, port = address.rpartition(":")[2], str(probe.getsockname()[1])
    names = [
        f"dev-{model}-scheduler",
        *(f"dev-{model}-{group}-worker" for group, count in workers.items() for _ in range(count)),
    ]
    processes = []
    try:
        for name in names:
            recipe = Recipe.read(units / f"{name}.json")
            command = [
                part.replace(old_port, port) if part in (old_port, address) else part
                for part in recipe.command
            ]
            del command[command.index("--preload") : command.index("--preload") + 2]
            quiet: Any = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
            processes.append(
                subprocess.Popen(command, env=os.environ | recipe.environment, cwd=sys.prefix, **quiet)
            )
        client: Any
        with Client(address.replace(old_port, port), security=security, set_as_default=False) as client:
            client.wait_for_workers(sum(workers.values()))
            yield client
    finally:
        for process in processes:
            process.kill()
            process.wait()
