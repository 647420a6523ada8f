"""On the test cluster's four GPUs, with no `capacity`: a wait beside a backlog, and six models' shares."""

import contextlib
import statistics
import time
import uuid
from typing import Any

from benchmarks.cold.session import Run
from benchmarks.harness import cluster_and_namespace, deployed, spread
from benchmarks.sharing import GPUS, Fairness, shares_of
from tests.support.tasks import running
from tests.support.waiting import until_equal

RUNS, TASK_SECONDS = 7, 3
MODELS, SHARING_SECONDS, STARTS_PER_TASK = 6, 1200, 10
_GROUPS = {
    # It takes the results of GPU workers that are given back.
    "cpu": {"pool": "cpu", "memory": "1Gi", "max": 1},
    "gpu": {"pool": "gpu", "memory": "1Gi", "gpus": 1, "max": GPUS},
}


def main() -> int:
    (cluster, namespace), shares = cluster_and_namespace(), shares_of(MODELS)
    file = cluster.stack(namespace, groups=_GROUPS, models={name: {"share": shares[name]} for name in shares})
    with deployed(file) as stack, contextlib.ExitStack() as jobs:
        clients = {name: jobs.enter_context(stack.connect(name, set_as_default=False)) for name in shares}
        first, second = clients["model1"], clients["model2"]

        def from_zero(backlog: int) -> float:
            until_equal(lambda: len(cluster.get(namespace, "pods", "daskstack/group=gpu")), backlog)
            until_equal(lambda: running(first)["gpu"], backlog)
            asked = time.time()
            began: float = _submit(second, 1, 0)[0].result()
            second.cluster.scale(0, "gpu")
            until_equal(lambda: running(second)["gpu"], 0)
            second.cluster.close()
            return began - asked

        starts = [from_zero(0) for _ in range(RUNS)]
        backlog = _submit(first, 1000, TASK_SECONDS)
        waits = [from_zero(GPUS) for _ in range(RUNS)]
        first.cancel(backlog)
        start = statistics.median(starts)
        goal = TASK_SECONDS + 2 * start
        verdict = f"goal at most {goal:.3g} s: {'met' if max(waits) <= goal else 'MISSED'}"
        print(f"a start: {spread(starts)}; beside a backlog: {spread(waits)}; {verdict}", flush=True)
        fairness = _share(clients, shares, STARTS_PER_TASK * start)
        print(f"{MODELS} models with tasks of {STARTS_PER_TASK * start:.1f} s: {fairness}", flush=True)
    return not fairness.is_met or max(waits) > goal


def _submit(client: Any, count: int, seconds: float) -> list[Any]:
    def task(_: int) -> float:
        began = time.time()
        time.sleep(seconds)
        return began

    name = f"train{uuid.uuid4().hex}"
    futures: list[Any] = client.map(task, range(count), key=name, resources={"GPU": 1})
    return futures


def _share(clients: dict[str, Any], shares: dict[str, float], seconds: float) -> Fairness:
    """Each scheduler's log of finished tasks would show one that was computed twice."""
    for client in clients.values():
        # The first call starts that log.
        client.get_task_stream()
    count = round(GPUS * SHARING_SECONDS / seconds)
    backlogs = [_submit(client, count, seconds) for client in clients.values()]
    since = time.time()
    time.sleep(SHARING_SECONDS + 2 * seconds)
    runs = {
        name: [
            Run(task["key"], span["start"], span["stop"] - span["start"])
            for task in client.get_task_stream(start=since)
            for span in task["startstops"]
            if span["action"] == "compute"
        ]
        for name, client in clients.items()
    }
    del backlogs
    return Fairness.of(runs, shares, since, since + SHARING_SECONDS)
