"""On the test cluster: `usage` against the pods' own lifetimes, which a watch of its own records.

The workers live for seconds. The controller is killed twice, and the second time it stays away while a
worker's pod is deleted.
"""

import contextlib
import json
import statistics
import subprocess
import tempfile
import time
from collections.abc import Iterator
from typing import IO

from benchmarks.harness import cluster_and_namespace, deployed, process_in
from tests.support.cluster import epoch
from tests.support.tasks import scale_and_wait
from tests.support.waiting import until, until_equal

WAVES, WORKERS, TASK_SECONDS, OUTAGE_SECONDS = 6, 3, 1, 10
MOST_ERROR = 0.02
_WORKERS, _CONTROLLER = "daskstack/role=worker", "daskstack/role=controller"


def main() -> int:
    cluster, namespace = cluster_and_namespace()
    groups = {"cpu": {"pool": "cpu", "memory": "1Gi", "max": WORKERS}}

    def pods(selector: str) -> list[str]:
        return list(cluster.get(namespace, "pods", selector))

    def set_controllers(count: int) -> None:
        cluster.kubectl(namespace, "scale", "deployment", "-l", _CONTROLLER, f"--replicas={count}")

    with (
        deployed(cluster.stack(namespace, groups=groups, models={"model": {}})) as stack,
        tempfile.TemporaryFile("w+") as seen,
    ):
        with _watching(cluster.kubeconfig, namespace, seen), stack.connect() as client:
            for wave in range(WAVES):
                scale_and_wait(client, WORKERS)
                if wave in (WAVES // 3, 2 * WAVES // 3):
                    process_in(pods(_CONTROLLER)[0], "controller").kill()
                if wave == 2 * WAVES // 3:
                    set_controllers(0)
                    until_equal(lambda: pods(_CONTROLLER), [])
                    cluster.kubectl(namespace, "delete", "pod", pods(_WORKERS)[0])
                    time.sleep(OUTAGE_SECONDS)
                    set_controllers(1)
                client.gather(client.map(time.sleep, [TASK_SECONDS] * WORKERS, pure=False))
                client.cluster.scale(0)
                until(lambda: not pods(_WORKERS), "the workers to go")
            report = json.loads(stack.cli("usage", "dev", "--by", "job", "--json").stdout)
        lives = _lifetimes(seen)
    counted, busy = report["total"]["worker_hours"] * 3600, report["rows"][0]["worker_hours"] * 3600
    error = counted / sum(lives) - 1
    print(
        f"{len(lives)} pods, of {statistics.median(lives):g} s at the median, lived {sum(lives):g} s; "
        f"usage has {counted:.2f} s; error {error:+.2%}, goal within {MOST_ERROR:.0%}: "
        f"{'met' if abs(error) <= MOST_ERROR else 'MISSED'}\n"
        f"the job's tasks slept for {WAVES * WORKERS * TASK_SECONDS} s; usage gives it {busy:.1f} s",
        flush=True,
    )
    return int(abs(error) > MOST_ERROR)


@contextlib.contextmanager
def _watching(kubeconfig: str, namespace: str, into: IO[str]) -> Iterator[None]:
    times = "{.status.startTime} {.status.containerStatuses[0].state.terminated.finishedAt}"
    line = ["kubectl", "--kubeconfig", kubeconfig, "--namespace", namespace, "get", "pods", "-l", _WORKERS]
    with subprocess.Popen(
        [*line, "--watch", "-o", f'jsonpath={{.metadata.name}} {times}{{"\\n"}}'], stdout=into
    ) as watch:
        try:
            yield
        finally:
            watch.terminate()


def _lifetimes(seen: IO[str]) -> list[float]:
    """From when a node took each pod until its container ended. A pod's last status may have lost that."""
    seen.seek(0)
    rows = [row for row in map(str.split, seen) if len(row) == 3 and "null" not in row]
    return list({name: epoch(ended) - epoch(began) for name, began, ended in rows}.values())


if __name__ == "__main__":
    raise SystemExit(main())
