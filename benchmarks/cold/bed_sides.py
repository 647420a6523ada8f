"""How daskstack and the operator each play a job on slow nodes."""

import contextlib
import secrets
import time
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import daskstack
from benchmarks.cold.bed_site import LIMIT_SECONDS, SHAPES, SLEEP_SECONDS, WARM_POOL, Measured, Site
from benchmarks.cold.workloads import DEFAULT_GROUP, Job, Stage
from benchmarks.dask_operator import PERIOD_SECONDS, OperatorSide
from benchmarks.start import SETTLE_SECONDS
from tests.support.waiting import until
from tests.testbed.bed import POOL_LABEL
from tests.testbed.images import PAUSE

WARM, PRESENT = "warm", "present"
_WARM_RUNS = 3


def stack_file(site: Site, jobs: Mapping[str, Job], *, with_warm: bool) -> Any:
    """Models share what they learn of a pool, so each has its own names for the same nodes."""
    pools: dict[str, Any] = {"cpu": {}}
    models: dict[str, Any] = {}

    def on_own_pool(model: str, group: str, nodes: str) -> dict[str, Any]:
        pools[f"{model}-{group}"] = {"node_selector": {POOL_LABEL: nodes}}
        return {"pool": f"{model}-{group}"}

    for model in jobs:
        models[model] = {
            "groups": {name: on_own_pool(model, name, one["pool"]) for name, one in SHAPES.items()}
        }
    for model, warm in ((WARM, 1), (PRESENT, 0)) if with_warm else ():
        models[model] = {"groups": {"gpu": on_own_pool(model, "gpu", WARM_POOL) | {"warm": warm}}}
    groups = {name: {key: one[key] for key in one.keys() - {"pool"}} for name, one in SHAPES.items()}
    file = site.cluster.stack(
        site.namespace, pools=pools, groups=groups, **({"models": models} if models else {})
    )
    file["kubernetes"]["placeholder_image"] = PAUSE
    file["scheduler"]["idle_timeout"] = SLEEP_SECONDS
    return file


def on_daskstack(site: Site, stack: Any, model: str, job: Job) -> Measured:
    """From a model that is asleep, to one that is asleep again. Waking it is not timed."""
    with stack.connect(model, set_as_default=False) as client:
        span = _checked(job, lambda: _as_one_graph(client, job))
    site.wait_for_no_pods({"daskstack/model": model})
    return site.account(*span, {"daskstack/model": model, "daskstack/role": "worker"})


def on_the_operator(site: Site, job: Job) -> Measured:
    """With a new adaptive cluster for each group, deleted after the job as its `idleTimeout` would."""
    lanes = {stage.group: SHAPES[stage.group] for stage in job.stages}
    with contextlib.closing(OperatorSide(site.cluster, site.namespace, lanes)) as side:
        side.create_clusters()
        for lane in lanes:
            side.adapt(lane)
        # So that the job comes in the middle of its period.
        time.sleep(PERIOD_SECONDS / 2)
        if len(lanes) == 1:
            span = _checked(job, lambda: _as_one_graph(side.client(*lanes), job))
        else:
            span = _checked(job, lambda: _handed_on(side, job))
        time.sleep(SLEEP_SECONDS)
    for lane in lanes:
        site.wait_for_no_pods({"dask.org/cluster-name": lane})
    return site.account(*span, {"dask.org/component": "worker"})


def first_gpu_results(site: Site, stack: Any) -> tuple[list[float], list[float]]:
    """With `warm: 1` on a new node, and then without it on the same node, which by then has the image."""
    pulls = len(site.registry.pulls)

    def is_warm() -> bool:
        pods = site.cluster.get(site.namespace, "pods", "daskstack/role=warm").values()
        return any(pod["status"]["phase"] == "Running" for pod in pods)

    def has_pulled() -> bool:
        return len(site.registry.pulls) > pulls

    def wait_for_room() -> None:
        until(has_pulled, "the image to be pulled ahead")
        until(is_warm, "a placeholder to run")

    warm = _first_results(site, stack, WARM, wait_for_room)
    present = _first_results(site, stack, PRESENT, lambda: site.wait_for_no_pods({"daskstack/role": "warm"}))
    if len(site.registry.pulls) != pulls + 1:
        raise RuntimeError(f"One node should have pulled the image once: {site.registry.pulls[pulls:]}")
    site.remove_nodes()
    return warm, present


def _first_results(site: Site, stack: Any, model: str, wait_until_set: Callable[[], None]) -> list[float]:
    job, samples = Job((Stage("predict", "gpu", (0,)),)), []
    with stack.connect(model, set_as_default=False) as client:
        for _ in range(_WARM_RUNS):
            client.cluster.adapt(group="gpu", minimum=0, maximum=SHAPES["gpu"]["max"])
            wait_until_set()
            time.sleep(SETTLE_SECONDS)
            began, ended = _checked(job, lambda: _as_one_graph(client, job))
            samples.append(ended - began)
            client.cluster.scale(0, group="gpu")
            site.wait_for_no_pods({"daskstack/model": model, "daskstack/role": "worker"})
    site.wait_for_no_pods({"daskstack/model": model})
    return samples


def _task() -> Callable[..., int]:
    """Nested, so that it is pickled by value: workers cannot import the benchmarks."""

    def task(seconds: float, number: int, *inputs: int) -> int:
        time.sleep(seconds)
        return number + 1 + 3 * sum(inputs)

    return task


def _checked(job: Job, play: Callable[[], Sequence[int]]) -> tuple[float, float]:
    """When the job began and ended."""
    thread, began = ThreadPoolExecutor(1), time.monotonic()
    try:
        results, ended = thread.submit(play).result(LIMIT_SECONDS), time.monotonic()
    finally:
        # If it is late, it ends with its client.
        thread.shutdown(wait=False)
    task, values = _task(), list[int]()
    for stage, before in job.with_inputs():
        values = [
            task(0, n, *(values[one] for one in stage.inputs(n, before))) for n in range(len(stage.seconds))
        ]
    if list(results) != values:
        raise RuntimeError(f"The job's results are wrong: {results!r:.200}, and not {values!r:.200}.")
    return began, ended


def _as_one_graph(client: Any, job: Job) -> Any:
    graph, keys, token = {}, list[Any](), secrets.randbelow(10**9)
    for stage, before in job.with_inputs():
        task = _task() if stage.group == DEFAULT_GROUP else daskstack.on(stage.group)(_task())
        inputs, keys = keys, [(f"{stage.kind}-{token}", number) for number in range(len(stage.seconds))]
        for number, (key, seconds) in enumerate(zip(keys, stage.seconds, strict=True)):
            graph[key] = (task, seconds, number, *(inputs[one] for one in stage.inputs(number, before)))
    return client.get(graph, keys)


def _handed_on(side: OperatorSide, job: Job) -> list[int]:
    """No graph can span clusters, so the client submits each task as soon as it has that task's inputs."""

    def run(stage: Stage, number: int, inputs: list[Future[int]]) -> Any:
        arguments = stage.seconds[number], number, *(one.result() for one in inputs)
        return side.client(stage.group).submit(_task(), *arguments, key=f"{stage.kind}-{number}").result()

    with ThreadPoolExecutor(sum(len(stage.seconds) for stage in job.stages)) as threads:
        results: list[Future[int]] = []
        for stage, before in job.with_inputs():
            results = [
                threads.submit(run, stage, number, [results[one] for one in stage.inputs(number, before)])
                for number in range(len(stage.seconds))
            ]
        return [one.result() for one in results]
