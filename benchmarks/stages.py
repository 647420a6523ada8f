"""A cpu, gpu, highmem pipeline from zero, where every worker takes ten more seconds to start."""

import time
from typing import Any

from benchmarks.harness import cluster_and_namespace, compare, deployed, timed
from benchmarks.start import GROUPS, RESOURCES
from tests.support.waiting import until

RUNS = 3
DELAY_SECONDS = 10
TASK_SECONDS = 0.2


def main() -> None:
    cluster, namespace = cluster_and_namespace()
    delay = {
        "distributed.worker.preload": [f"import time\ndef dask_setup(worker): time.sleep({DELAY_SECONDS})"]
    }
    file = cluster.stack(namespace, groups=GROUPS, models={"slow": {"dask_config": delay}})
    # Every run gets a new scheduler, which has seen no start and timed no task.
    file["scheduler"]["idle_timeout"] = 0.2
    with deployed(file) as stack:

        def from_zero(stages: list[str]) -> float:
            with stack.connect("slow") as client:
                seconds = timed(lambda: _pipeline(client, stages))
            until(lambda: not cluster.get(namespace, "pods", "daskstack/model=slow"), "the model to sleep")
            return seconds - len(stages) * TASK_SECONDS

        pairs = [(from_zero(["cpu"]), from_zero(["cpu", "gpu", "highmem"])) for _ in range(RUNS)]
    one, three = zip(*pairs, strict=True)
    compare("three stages from zero, less their work", three, "one start", one, at_most=1.5)


def _pipeline(client: Any, stages: list[str]) -> None:
    def stage(previous: object) -> None:
        time.sleep(TASK_SECONDS)

    future = None
    for group in stages:
        future = client.submit(stage, future, key=f"{group}-stage", resources=RESOURCES[group])
    assert future is not None
    future.result()
