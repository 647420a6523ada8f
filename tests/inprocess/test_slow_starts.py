"""A real scheduler plans for slow starts, with what it and earlier ones have measured."""

from dataclasses import replace

import dask
import pytest

from daskstack.protocol.memory import Memory, Start, Timing
from daskstack.protocol.scheduler_controller import PoolState
from daskstack.protocol.units import Trouble
from tests.inprocess.model import CPU, GPU
from tests.support import tasks
from tests.support.tasks import wanted
from tests.support.waiting import until, until_equal

NODE_COMING = Trouble("progress", "TriggeredScaleUp")
SLOW = {"cpu": [Start(300, "node")], "gpu": [Start(300, "node")]}


def tell(model, **news):
    model.do(lambda: (vars(model.controller).update(news), model.controller.publish()))


def submit(model, client, function, count, **options):
    futures = client.map(function, range(count), **options)
    until(lambda: futures[-1].key in model.scheduler.tasks, "the tasks to arrive")
    model.advance()
    return futures


def test_untimed_tasks_get_all_their_workers_in_one_start_and_both_times_are_passed_on(start):
    model = start(cpu=CPU)
    model.controller.unavailable["cpu"] = NODE_COMING
    with model.connect() as client:
        futures = submit(model, client, abs, 8)
        until_equal(lambda: len(model.pods("cpu")), 4)
        model.advance(120)
        model.do(lambda: (model.controller.unavailable.clear(), model.controller.reconcile()))
        assert client.gather(futures) == list(range(8))
    learnt = until(
        lambda: model.controller.demand.learnt.tasks and model.controller.demand.learnt, "a report"
    )
    assert learnt.starts == {"cpu": [Start(120, "node")]}
    assert list(learnt.tasks) == ["abs"] and learnt.tasks["abs"].seconds < 1


@pytest.mark.parametrize(("seconds", "expected"), [(0.001, 1), (40, 4)])
def test_a_recalled_duration_decides_before_any_worker_is_here(start, seconds, expected):
    model = start(cpu=CPU)
    tell(model, unavailable={"cpu": NODE_COMING}, memory=Memory(SLOW, {"abs": Timing(seconds, 60)}))
    client = model.connect()
    futures = submit(model, client, abs, 8)
    model.advance(200)
    assert (wanted(client), len(futures)) == ({"cpu": expected}, 8)


@pytest.mark.parametrize(("duration", "expected"), [("1ms", 1), ("1h", 4)])
def test_dasks_default_task_durations_are_honoured(start, duration, expected):
    with dask.config.set({"distributed.scheduler.default-task-durations": {"abs": duration}}):
        model = start(cpu=CPU)
    model.controller.unavailable["cpu"] = None
    client = model.connect()
    futures = submit(model, client, abs, 8)
    assert (wanted(client), len(futures)) == ({"cpu": expected}, 8)


@pytest.mark.parametrize("stale_room", [0, 4])
def test_a_later_stage_is_asked_for_so_that_it_arrives_with_its_inputs(start, stale_room):
    model = start(cpu=CPU, gpu=GPU)
    memory = Memory(SLOW, {"abs": Timing(100, 60), "group": Timing(100, 60)})
    tell(model, unavailable=dict.fromkeys(SLOW, NODE_COMING), memory=memory)
    tell(model, pools={"": PoolState(stale_room)})
    client = model.connect()
    second = client.map(tasks.group, client.map(abs, range(4)), resources={"GPU": 1})
    until(lambda: second[-1].key in model.scheduler.tasks and len(model.pods("cpu")) == 4, "the first stage")
    assert not model.pods("gpu")
    model.advance(99)
    assert wanted(client) == {"cpu": 4, "gpu": 0}
    model.advance(1)
    assert wanted(client) == {"cpu": 4, "gpu": 2}


def test_a_fan_out_behind_one_task_in_the_same_group_needs_no_second_start(start):
    model = start(cpu=CPU)
    model.controller.unavailable["cpu"] = NODE_COMING
    client = model.connect()
    futures = client.map(pow, [client.submit(abs, -2)] * 3, range(3))
    until(lambda: futures[-1].key in model.scheduler.tasks and model.pods("cpu"), "the first pod")
    model.advance(1)
    assert wanted(client) == {"cpu": 3}
    model.do(lambda: (model.controller.unavailable.clear(), model.controller.reconcile()))
    assert client.gather(futures) == [1, 2, 4]


@pytest.mark.parametrize("ending", ["time", "contention", "request"])
def test_an_idle_worker_stays_on_a_node_that_is_paid_for_anyway(start, ending):
    model = start(cpu=CPU)
    shared = PoolState(shared_nodes=frozenset(["node"]))
    tell(model, memory=Memory(SLOW), pools={"": shared}, node="node")
    client = model.connect()
    assert client.submit(tasks.group).result() == "cpu"
    until(lambda: not model.scheduler.tasks, "the result to be released")
    model.advance_until(lambda: wanted(client) == {"cpu": 0}, "the idle timeout")
    model.advance(200)
    assert model.states("cpu") == ["SERVING"]
    assert "their nodes are in use anyway" in client.cluster.groups()["cpu"]["reason"]
    if ending == "time":
        model.advance(100)
    elif ending == "contention":
        tell(model, pools={"": replace(shared, is_contended=True)})
    else:
        client.cluster.scale(0)
    until(lambda: not model.pods("cpu"), "the worker to go")
