"""Demand, targets, scale requests and the choice of pods, on a fake clock."""

import itertools
import math
import random
from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskstack.agent.instances.pods import MOST_LEAVING, choose_pods
from daskstack.agent.instances.record import InstanceRecord, State
from daskstack.agent.instances.scale_down import Candidate, cheaper_group_for_results, choose_to_drain, room
from daskstack.agent.routing import routes
from daskstack.agent.scaling.demand import Batch, TaskLoad, Workforce, workers_needed
from daskstack.agent.scaling.estimates import Timings
from daskstack.agent.scaling.forecast import Capacity, Step, forecast
from daskstack.agent.scaling.scale_requests import ScaleRequests
from daskstack.agent.scaling.starts import Outlook, Starts, StartTimes
from daskstack.agent.scaling.target import Bounds, Target
from daskstack.agent.scaling.wait_reasons import Narrator, Wait
from daskstack.controller.replicas import ABSENCE_SECONDS, Attention, sizes
from daskstack.errors import ScaleError
from daskstack.protocol.memory import Timing
from daskstack.protocol.reports import SchedulerReport
from daskstack.protocol.scheduler_controller import Demand, ScaleRequest
from daskstack.protocol.units import Declaration, Instance, Shape, Trouble, Unit
from daskstack.runtime import worker_counts

GIB = 2**30
CPU = Shape("cpu", default=True, cores=2, threads=2, memory=6 * GIB, resources={"MEMORY": 6 * GIB}, max=50)
HIGHMEM = Shape("highmem", cores=8, threads=8, memory=100 * GIB, resources={"MEMORY": 100 * GIB}, max=4)
GPU = Shape("gpu", cores=4, memory=24 * GIB, gpus=1, resources={"MEMORY": 24 * GIB, "GPU": 1}, max=4)
SHAPES = {shape.name: shape for shape in (CPU, HIGHMEM, GPU)}


def demand(workers=None, idle=False):
    return Demand(workers or {}, frozenset(), idle, SchedulerReport("scheduler", 0, {}))


def need(shape, count, seconds, *, resources=(), serving=0, start=60, stored=0, evidence=100):
    load = TaskLoad()
    load.add(Batch(count, routes.share(resources, shape), Timing(seconds, evidence)))
    return workers_needed(shape, load, [], Workforce(serving, Outlook(start, start), shape.max, 0, stored))


def test_demand_follows_backlog_durations_and_what_a_worker_admits():
    assert need(CPU, 0, 1) == 0
    assert need(CPU, 10_000, 0.001) == 1
    assert need(CPU, 10_000, None) == 2
    assert need(CPU, 10**7, 0.004) == 2
    assert need(CPU, 10_000, 1.5, evidence=1.5) == 4
    assert need(CPU, 600, 0.5) == 3
    assert need(CPU, 60, 2) == 10
    assert need(CPU, 6, 3600) == 3
    assert need(HIGHMEM, 3, 3600) == 1
    assert need(HIGHMEM, 3, 3600, resources=(("MEMORY", 70e9),)) == 3
    assert need(CPU, 8, 0.1, serving=4) == 4


def test_memory_pressure_adds_workers_only_while_there_is_work():
    assert need(CPU, 50, 0.01, serving=2, stored=11 * GIB) == 4
    assert need(CPU, 0, 0.01, serving=2, stored=11 * GIB) == 0


def test_estimates_ignore_one_outlier_but_follow_tasks_that_all_run_long():
    timings = Timings({})
    assert timings.estimate("fit", []) == Timing(None, 0)
    assert timings.estimate("fit", [0.1, 5]) == Timing(10, 5)
    for seconds in (0.25, 0.25, 60):
        timings.finished("fit", seconds)
    assert timings.estimate("fit", [0.1, 30]) == Timing(0.25, 60.5)
    assert timings.estimate("fit", [20, 30]) == Timing(40, 20)


@pytest.mark.parametrize(("load_seconds", "expected"), [(1, [0, 91, 92]), (3600, [0, 3690, 3691])])
def test_the_forecast_adds_the_start_of_each_stage_to_the_work_ahead(load_seconds, expected):
    steps = {
        "load": Step("cpu", 1, load_seconds, []),
        "infer": Step("gpu", 1, 1, ["load"]),
        "reduce": Step("highmem", 1, 1, ["infer"]),
    }
    forecast(["reduce"], steps.get, dict.fromkeys(SHAPES, Capacity(0, (90,))))
    assert [step.ready_in for step in steps.values()] == expected


def test_starting_pods_count_as_supply_and_nothing_shrinks_before_a_quiet_window():
    target, arrivals, backlog, history = Target(), [], 0.0, []
    for now in range(900):
        backlog += 44 * (now < 400 and now % 20 == 0)
        serving = sum(arrival <= now for arrival in arrivals)
        load = TaskLoad()
        load.add(Batch(math.ceil(backlog), 1, Timing(0.9, 100)))
        outlook = Outlook(90, 90, tuple(arrival - now for arrival in arrivals[serving:]))
        needed = workers_needed(CPU, load, [], Workforce(serving, outlook, 50))
        wanted = target.update(needed, Bounds(0, 50), 60, now)
        arrivals = (arrivals + [now + 90] * wanted)[:wanted]
        backlog = max(backlog - serving / 0.9, 0)
        history.append((needed, wanted))
    assert max(wanted for _, wanted in history) <= 5
    for now, (_, wanted) in enumerate(history):
        assert wanted >= max(needed for needed, _ in history[max(now - 59, 0) : now + 1])
    assert history[-1] == (0, 0)


def test_workers_that_a_lower_ceiling_removed_return_only_for_a_new_need():
    target, free, held = Target(), Bounds(0, 4), Bounds(1, 1)
    history = [(4, free), (0, free), (0, held), (0, free), (3, free)]
    wanted = [target.update(need, bounds, 60, now) for now, (need, bounds) in enumerate(history)]
    assert wanted == [4, 4, 1, 1, 3]


@pytest.mark.parametrize("seed", range(40))
def test_a_simulated_group_keeps_its_invariants(seed):
    """Random demand, start delays and lost pods, through the scheduler's and the controller's decisions."""
    dice = random.Random(seed)
    low = dice.choice([0, 0, 1, 2])
    shape = replace(
        CPU,
        threads=dice.randint(1, 4),
        min=low,
        max=low + dice.randint(1, 12),
        idle_timeout=dice.choice([10, 60]),
    )
    scheduler, group = (
        Unit("scheduler", Declaration.of_scheduler("model"), 1),
        Unit("group", Declaration.of_group("model", shape)),
    )
    target, starts, names = Target(), Starts(StartTimes()), map(str, itertools.count())
    seconds, slowest = dice.choice([1, 5, 40]), dice.choice([2, 30, 120])
    pods, queue, submitted, finished, history = (
        [],
        [],
        0,
        0,
        [],
    )  # a pod is [arrival, its tasks' seconds left, name]
    for now in range(20_000):
        if now < 600 and dice.random() < 0.02:
            queue += [seconds] * (burst := dice.randint(1, 25))
            submitted += burst
        if now < 600 and pods and dice.random() < 0.01:
            queue += [seconds] * len(pods.pop(dice.randrange(len(pods)))[1])
        serving = [pod for pod in pods if pod[0] <= now]
        for _, running, _ in serving:
            finished += running.count(1)
            running[:] = [left - 1 for left in running if left > 1]
            while queue and len(running) < shape.threads:
                running.append(queue.pop())
        load = TaskLoad()
        timing = Timing(seconds if finished else None, finished * seconds)
        load.add(Batch(len(queue) + sum(len(pod[1]) for pod in pods), 1 / shape.threads, timing))
        starts.follow(
            shape, [Instance(pod[2]) for pod in pods if pod[0] > now], {pod[2] for pod in serving}, now
        )
        outlook = starts.outlook(shape, now, is_node_awaited=False)
        needed = workers_needed(shape, load, [], Workforce(len(serving), outlook, shape.max))
        wanted = target.update(needed, ScaleRequests().bounds(shape, []), shape.idle_timeout, now)
        replicas = sizes([scheduler, group], Attention(demand({"cpu": wanted})), now)["group"]
        # Busy pods drain before they go.
        pods.sort(key=lambda pod: (not pod[1], pod[0]))
        pods = [pod for index, pod in enumerate(pods) if index < replicas or pod[1]]
        pods += [[now + dice.randint(1, slowest), [], next(names)] for _ in range(replicas - len(pods))]
        history.append(replicas)

        assert shape.min <= replicas <= shape.max and len(pods) <= shape.max
        assert replicas or not load.tasks
        if now and replicas < history[-2]:
            assert min(history[max(now - int(shape.idle_timeout), 0) : now]) > replicas, "it flapped"
        if now > 600 and finished == submitted and len(pods) == shape.min:
            break
    assert (finished, history[-1], len(pods)) == (submitted, shape.min, shape.min)


def test_the_largest_request_wins_and_a_client_without_one_is_not_starved():
    requests = ScaleRequests()
    requests.add(ScaleRequest("a", "cpu", 2, 2))
    requests.add(ScaleRequest("operator", "cpu", 5, 5, until=100))
    assert requests.bounds(CPU, ["a"]) == Bounds(5, 5)
    assert requests.bounds(CPU, ["a", "silent"]) == Bounds(5, 50)
    assert requests.bounds(GPU, []) == Bounds(0, 4)
    requests.expire(100)
    assert requests.bounds(replace(CPU, min=3), ["a"]) == Bounds(3, 3)
    requests.release("a")
    assert not requests


candidates = st.lists(
    st.tuples(st.integers(0, 3), st.integers(0, 5 * GIB), st.booleans()), min_size=1, max_size=8
)


@given(candidates, st.integers(1, 8), st.integers(0, 8 * GIB))
def test_drained_results_always_fit_on_the_remaining_workers(drawn, surplus, elsewhere):
    group = [
        Candidate(f"w{i}", tasks, size, size, "actor" if tied else None)
        for i, (tasks, size, tied) in enumerate(drawn)
    ]
    surplus = min(surplus, len(group))
    outcome = choose_to_drain(CPU, group, surplus, elsewhere)
    leaving = [candidate for candidate in group if candidate.name in outcome.to_drain]
    space = elsewhere + sum(
        room(CPU, candidate.stored_bytes) for candidate in group if candidate not in leaving
    )
    assert sum(candidate.unique_bytes for candidate in leaving) <= space
    assert not any(candidate.blocked_reason for candidate in leaving)
    assert len(leaving) == surplus or outcome.reason


CRASH = Trouble("failing", "CrashLoopBackOff")


def record(name, state, phase="running", trouble=None):
    return InstanceRecord(name, "cpu", State[state], pod=Instance(name, phase, trouble=trouble))


@pytest.mark.parametrize(
    ("wanted", "records", "replicas", "deleted"),
    [
        (1, [("a", "SERVING"), ("b", "DRAINING")], 2, ""),
        (1, [("a", "SERVING"), ("b", "DRAINED")], 1, "b"),
        (0, [("a", "TERMINATING")], 1, "a"),
        (0, [("a", "TERMINATING"), ("b", "STARTING")], 1, "a"),
        (2, [("a", "SERVING"), ("b", "STARTING"), ("c", "STARTING", "pending")], 2, "c"),
        (1, [("a", "RESTARTING", "running", CRASH)], 1, "a"),
        # One that has never started keeps its count of crashes, by which the group is given up.
        (1, [("a", "STARTING", "running", CRASH)], 1, ""),
        (1, [("a", "STARTING", "stopping"), ("b", "STARTING", "pending")], 1, ""),
    ],
)
def test_which_pods_are_deleted(wanted, records, replicas, deleted):
    assert choose_pods(wanted, [record(*one) for one in records])[:2] == (replicas, set(deleted))


def test_a_large_scale_down_deletes_its_pods_a_part_at_a_time():
    records = [
        record(f"p{index}", "DRAINED", "stopping" if index >= 260 else "running") for index in range(300)
    ]
    for one in records:
        one.workers = ["connected"]
    replicas, deleted, _ = choose_pods(0, records)
    assert (replicas, len(deleted)) == (300 - MOST_LEAVING, MOST_LEAVING)
    assert deleted >= {one.name for one in records if one.is_deleted}


pods = st.tuples(
    st.sampled_from([state.name for state in State]),
    st.sampled_from(["pending", "running", "stopping"]),
    st.sampled_from([None, CRASH]),
)


@given(st.integers(0, 8), st.lists(pods, max_size=8))
def test_no_working_pod_is_deleted_and_kubernetes_is_never_left_to_choose(wanted, drawn):
    records = [record(f"p{index}", *one) for index, one in enumerate(drawn)]
    replicas, deleted, killed = choose_pods(wanted, records)
    at_work = ("SERVING", "BLOCKED", "REPLACING", "DRAINING", "RESUMING")
    working = {one.name for one in records if one.state.name in at_work}
    assert killed == {one.name for one in records if one.state is State.DROPPED} <= deleted
    kept = [one for one in records if one.pod.phase != "stopping" and one.name not in deleted]
    assert not deleted & working
    assert len(kept) <= replicas and wanted <= replicas <= max(wanted, len(working), 1)


def test_results_move_only_to_a_group_that_saves_money():
    assert cheaper_group_for_results(GPU, 10 * GIB, SHAPES) == CPU
    assert cheaper_group_for_results(HIGHMEM, GIB, SHAPES) == CPU
    assert cheaper_group_for_results(HIGHMEM, 80 * GIB, SHAPES) is None
    assert cheaper_group_for_results(CPU, 1, SHAPES) is None


def test_a_wait_fails_only_without_workers_and_for_good_cause():
    wait = Wait(GPU, serving=0, target=2, ceiling=4, tasks=3, seconds=10, trouble=None)
    adding = replace(wait, trouble=Trouble("progress", "TriggeredScaleUp", "0->1"), seconds=300)
    stockout = replace(wait, trouble=Trouble("capacity", "FailedScaleUp", "GCE out of resources"))
    broken = replace(wait, trouble=Trouble("fatal", "InvalidImageName"))
    assert (
        str(adding)
        == "gpu: 0 of 2 workers, 3 tasks waiting: waiting for a node, 300 s. TriggeredScaleUp: 0->1"
    )
    assert [one.is_stalled for one in (wait, adding, stockout, broken)] == [False, False, True, True]
    assert [bool(one.failure) for one in (wait, adding, stockout, broken)] == [False, False, False, True]
    assert "out of resources" in replace(stockout, seconds=GPU.start_timeout).failure
    assert not replace(broken, serving=1).failure


def test_the_narrator_skips_quick_starts_and_reminds_of_long_waits():
    narrator = Narrator()
    assert [
        now for now in range(100, 170) if narrator.should_tell("pulling" if now > 110 else "starting", now)
    ] == [103, 111, 141]


def test_the_controller_clamps_sleeps_and_does_not_pay_for_a_lost_scheduler_for_ever():
    units = [
        Unit("s", Declaration.of_scheduler("m", idle_timeout=60), 1),
        Unit("g", Declaration.of_group("m", GPU), 3),
    ]
    assert sizes(units, Attention(demand({"gpu": 99})), 0) == {"s": 1, "g": 4}
    assert sizes(units, Attention(demand(idle=True)), 0) == {"s": 0, "g": 0}
    assert sizes(units, Attention(demand(idle=True), wakes=1), 0) == {"s": 1, "g": 3}
    assert sizes(units, Attention(demand(idle=True), last_wake=0), 1) == {"s": 1, "g": 3}
    assert sizes(units, Attention(), ABSENCE_SECONDS - 1) == {"s": 1, "g": 3}
    assert sizes(units, Attention(), ABSENCE_SECONDS) == {"s": 0, "g": 0}


def test_amounts_round_up_to_workers_and_limits_down():
    assert worker_counts.workers_for(CPU, None, cores=99) == 50
    assert worker_counts.workers_for(HIGHMEM, None, memory="1 TB") == 10
    assert worker_counts.workers_for(replace(GPU, gpus=2), None, gpus=3) == 2
    assert worker_counts.workers_within(CPU, None, 5, None) == 2
    assert worker_counts.spread(SHAPES, {"cpu": 0, "gpu": 2, "highmem": 0}, 3) == {"cpu": 1, "gpu": 2}
    for wrong in (
        {"count": -1},
        {"count": "3"},
        {"count": None, "memory": "lots"},
        {"count": None, "gpus": 1},
    ):
        with pytest.raises(ScaleError):
            worker_counts.workers_for(CPU, **wrong)


shapes = st.lists(
    st.tuples(st.integers(1, 200), st.integers(0, 2), st.integers(0, 2)), min_size=1, max_size=5
)


@given(shapes, st.integers(0, 220), st.integers(0, 2))
def test_the_default_group_wins_then_the_smallest_and_a_gpu_only_if_needed(drawn, memory, gpus):
    groups = {
        f"g{i}": Shape(
            f"g{i}",
            i == 0,
            memory=size,
            gpus=count,
            max=most,
            resources={"MEMORY": size} | ({"GPU": count} if count else {}),
        )
        for i, (size, count, most) in enumerate(drawn)
    }
    asked = (("MEMORY", memory), *[("GPU", gpus)] * bool(gpus))
    able = [one for one in groups.values() if one.memory >= memory and one.gpus >= gpus]
    if any(one.default or not one.gpus for one in able):
        able = [one for one in able if one.default or not one.gpus]
    able = [one for one in able if one.max]
    route = routes.choose(routes.Requirements(resources=asked), groups)
    assert bool(route.refusal) == (not able)
    if able:
        (chosen,) = (groups[name] for name in route.groups)
        assert chosen.default if able[0].default else chosen.size == min(one.size for one in able)
