"""From zero workers, and from asleep, to a first result; and from eight idle workers back to none."""

import functools
import statistics
import time
from typing import Any

from distributed import Event

from benchmarks.floor import Floor
from benchmarks.harness import cluster_and_namespace, compare, deployed, timed
from tests.support import tasks
from tests.support.waiting import until

RUNS = 9
SLOW_RUNS = 3
IDLE_SECONDS = 3
# Kubernetes finishes with a pod in the background, which would slow whichever side came next.
SETTLE_SECONDS = 1.5
GROUPS: dict[str, dict[str, Any]] = {
    "cpu": {"pool": "cpu", "cpu": 1, "memory": "2Gi", "max": 8},
    "highmem": {"pool": "highmem", "cpu": 8, "memory": "100Gi"},
    "gpu": {"pool": "gpu", "cpu": 4, "memory": "24Gi", "gpus": 1},
}
RESOURCES = {"cpu": None, "highmem": {"MEMORY": 70e9}, "gpu": {"GPU": 1}}


def main() -> None:
    cluster, namespace = cluster_and_namespace()
    models = {
        "awake": {"groups": {name: {"idle_timeout": 0.2} for name in GROUPS}},
        "asleep": {"groups": ["cpu"], "scheduler": {"idle_timeout": 0.2}},
        "eight": {"groups": {"cpu": {"idle_timeout": IDLE_SECONDS}}},
    }

    def no_pods(selector: str) -> None:
        until(lambda: not cluster.get(namespace, "pods", selector), "pods to go")

    def settle(selector: str) -> None:
        no_pods(selector)
        time.sleep(SETTLE_SECONDS)

    with deployed(cluster.stack(namespace, groups=GROUPS, models=models)) as stack:
        floor = Floor(cluster, namespace, GROUPS)
        floors: dict[str, list[float]] = {name: [] for name in GROUPS}
        with stack.connect("awake") as client:
            for name in GROUPS:
                ours = []
                for _ in range(RUNS):
                    floors[name].append(timed(functools.partial(floor.first_result, name)))
                    floor.empty(name)
                    time.sleep(SETTLE_SECONDS)
                    ours.append(timed(functools.partial(_first_result, client, name)))
                    settle("daskstack/role=worker")
                compare(f"zero workers to first result, {name}", ours, "floor", floors[name], at_most=1.25)

        woken = []
        for _ in range(RUNS):
            began = time.perf_counter()
            with stack.connect("asleep") as client:
                _first_result(client, "cpu")
                woken.append(time.perf_counter() - began)
            settle("daskstack/model=asleep")
        compare("asleep to first result", woken, "floor", floors["cpu"], at_most=3.5)

        beyond_timeout = []
        with stack.connect("eight") as client:
            for _ in range(SLOW_RUNS):
                _occupy_eight_workers(client)
                beyond_timeout.append(timed(lambda: _wait_for_no_workers(client, no_pods)) - IDLE_SECONDS)
                time.sleep(SETTLE_SECONDS)
        title = f"8 idle workers to no pods, beyond the idle timeout of {IDLE_SECONDS} s"
        compare(title, beyond_timeout, "floor", [statistics.median(floors["cpu"])], at_most=3)
        floor.client.close()


def _first_result(client: Any, group: str) -> None:
    client.submit(abs, -1, pure=False, resources=RESOURCES[group]).result()


def _occupy_eight_workers(client: Any) -> None:
    """Returns as the last task ends, which is when the idle window begins."""
    gate: Any = Event(client=client)
    futures = client.map(tasks.blocked, [gate] * 8, range(8))
    until(lambda: sum(map(bool, client.processing().values())) == 8, "eight busy workers")
    time.sleep(SETTLE_SECONDS)
    gate.set()
    client.gather(futures)


def _wait_for_no_workers(client: Any, no_pods: Any) -> None:
    # Asking the scheduler is cheap; kubectl would compete with the pods for two cores.
    until(lambda: not client.nthreads(), "the workers to leave")
    no_pods("daskstack/model=eight,daskstack/role=worker")
