"""daskstack beside dask-kubernetes' operator and the floor, on one cluster."""

import contextlib
import math
import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

from distributed import Event

from benchmarks import bursts
from benchmarks.dask_operator import PERIOD_SECONDS, REQUIREMENT, OperatorSide, environment
from benchmarks.harness import cluster_and_namespace, compare, deployed, spread
from benchmarks.pod_log import PodLog
from benchmarks.sides import IDLE_SECONDS, DaskstackSide, FloorSide, Side
from benchmarks.start import SETTLE_SECONDS
from tests.support import tasks
from tests.support.waiting import until

RUNS = 3
LIMIT_SECONDS = 60
IDLE_LIMIT_SECONDS = 180
# Enough for Dask's own estimate, which the operator follows, to ask for eight workers at once.
BACKLOG = 100

# By side. A wait that reached its limit is infinite.
Samples = dict[str, list[float]]


def prepare() -> None:
    environment()


def main() -> None:
    cluster, namespace = cluster_and_namespace()
    with contextlib.ExitStack() as opened:

        def closing(thing: Any) -> Any:
            return opened.enter_context(contextlib.closing(thing))

        stack = opened.enter_context(deployed(DaskstackSide.stack_file(cluster, namespace)))
        log, operator = closing(PodLog(cluster, namespace)), closing(OperatorSide(cluster, namespace))
        ours, floor = closing(DaskstackSide(stack)), closing(FloorSide(cluster, namespace))
        operator.create_clusters()
        sides = [ours, operator, floor]
        print(f"{REQUIREMENT}; daskstack's idle timeout is {IDLE_SECONDS} s")
        _row("zero workers to first result", _first_results(sides, log, "cpu"))
        _row("a GPU task from zero", _first_results(sides, log, "gpu"))
        _by_hand(sides, log, _object_lister(cluster, namespace))
        _by_demand(ours, operator, log)
        _on_the_trace(sides, log)


def _first_results(sides: Sequence[Side], log: PodLog, lane: str) -> Samples:
    samples: Samples = defaultdict(list)
    for run, side in _turns(sides):
        side.adapt(lane)
        if isinstance(side, OperatorSide):
            # Its wait depends on when in its period a task comes, so the runs cover the period evenly.
            time.sleep(PERIOD_SECONDS * (run + 0.5) / RUNS)
        assert not log.count(side.labels(lane)), f"{side.name} has a worker already"
        samples[side.name].append(_first_result(side, lane))
        _empty(side, log, lane)
    return samples


def _first_result(side: Side, lane: str) -> float:
    began = time.monotonic()
    future = side.client(lane).submit(abs, -1, pure=False, resources=side.resources(lane))
    side.expect(lane, 1)
    try:
        future.result(LIMIT_SECONDS)
        return time.monotonic() - began
    except TimeoutError:
        return math.inf
    finally:
        future.cancel()


def _by_hand(sides: Sequence[Side], log: PodLog, list_objects: Callable[[], set[str]]) -> None:
    up, down, objects = (defaultdict[str, list[float]](list) for _ in range(3))
    for run, side in _turns(sides):
        before = set() if run else list_objects()
        began = time.monotonic()
        side.scale("eight", 8)
        up[side.name].append(_until_eight(side, began))
        if not run:
            objects[side.name].append(len(list_objects() - before) / 8)
        time.sleep(SETTLE_SECONDS)
        down[side.name].append(_empty(side, log, "eight"))
    _row("0 to 8 workers, by scale(8)", up)
    _row("8 workers to no pods, by scale(0)", down)
    _row("Kubernetes objects per worker", objects, unit="objects")


def _by_demand(ours: Side, operator: Side, log: PodLog) -> None:
    def until_gone(side: Side, began: float) -> float:
        return _until(lambda: not log.count(side.labels("eight")), began, IDLE_LIMIT_SECONDS)

    up = {ours.name: [_clear_a_backlog(ours)]}
    down = {ours.name: [until_gone(ours, time.monotonic())]}
    up[operator.name] = [_clear_a_backlog(operator)]
    _row("0 to 8 workers, for a backlog", up)
    down[operator.name] = [until_gone(operator, time.monotonic())]
    _row("8 workers to no pods, from the last task", down, limit=IDLE_LIMIT_SECONDS)


def _on_the_trace(sides: Sequence[Side], log: PodLog) -> None:
    """One side after another, so that none waits for another's GPUs or cores."""
    _report_trace({side.name: bursts.play(side, log) for side in sides})


def _report_trace(played: Mapping[str, bursts.Played]) -> None:
    ours, unit = played["daskstack"], "worker-seconds"
    used = {name: [one.worker_seconds if one.is_complete else math.inf] for name, one in played.items()}
    _row("bursty trace", used, unit=unit, limit=bursts.LIMIT_SECONDS)
    _row("a burst to its last result, mean", {name: [one.seconds_per_burst] for name, one in played.items()})
    ideal = bursts.BUSY_SECONDS + bursts.IDLE_WINDOWS
    fixed = sum(bursts.LIMITS.values()) * max(ours.finished.values())
    compare("bursty trace", used["daskstack"], "busy time plus idle windows", [ideal], unit=unit, at_most=1.3)
    compare("bursty trace", used["daskstack"], "fixed groups sized for the peak", [fixed], unit=unit)
    bursts.draw(ours, played["operator"])


def _clear_a_backlog(side: Side) -> float:
    """Its tasks last until eight workers have joined. Returns the time that took, as the last task ends."""
    client = side.client("eight")
    gate: Any = Event(client=client)
    side.adapt("eight")
    time.sleep(PERIOD_SECONDS / 2)
    began = time.monotonic()
    futures = client.map(tasks.blocked, [gate] * BACKLOG, range(BACKLOG))
    seconds = _until_eight(side, began)
    gate.set()
    if math.isfinite(seconds):
        client.gather(futures)
    client.cancel(futures)
    return seconds


def _turns(sides: Sequence[Side]) -> Iterator[tuple[int, Side]]:
    return ((run, side) for run in range(RUNS) for side in sides)


def _until_eight(side: Side, began: float) -> float:
    return _until(lambda: len(side.client("eight").nthreads()) >= 8, began)


def _empty(side: Side, log: PodLog, lane: str) -> float:
    """The time until the pods are gone. However long that is, the next turn waits for it."""

    def is_empty() -> bool:
        return not log.count(side.labels(lane))

    began = time.monotonic()
    side.scale(lane, 0)
    seconds = _until(is_empty, began)
    until(is_empty, f"the pods of {side.name} to go")
    time.sleep(SETTLE_SECONDS)
    return seconds


def _until(condition: Callable[[], bool], began: float, limit: float = LIMIT_SECONDS) -> float:
    while not condition():
        if time.monotonic() - began > limit:
            return math.inf
        time.sleep(0.05)
    return time.monotonic() - began


def _object_lister(cluster: Any, namespace: str) -> Callable[[], set[str]]:
    """Of every kind that the cluster has, but for events."""
    kinds = cluster.kubectl(namespace, "api-resources", "--namespaced", "--verbs=list", "-o", "name").split()
    counted = ",".join(kind for kind in kinds if kind.partition(".")[0] != "events")
    return lambda: set(cluster.kubectl(namespace, "get", counted, "-o", "name").split())


def _row(title: str, samples: Samples, *, unit: str = "s", limit: float = LIMIT_SECONDS) -> None:
    def cell(values: list[float]) -> str:
        finite = list(filter(math.isfinite, values))
        late = f"not within {limit:g} s in {len(values) - len(finite)} of {len(values)}"
        return ", and ".join([spread(finite, unit)] * bool(finite) + [late] * (finite != values))

    is_ahead = statistics.median(samples["daskstack"]) < statistics.median(samples["operator"])
    cells = "; ".join(f"{name} {cell(values)}" for name, values in samples.items())
    print(f"{title}: {cells}: {'ahead' if is_ahead else 'BEHIND'}", flush=True)
