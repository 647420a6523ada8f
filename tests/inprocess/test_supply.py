"""A worker that cannot work is no supply. Another starts, it is replaced when safe, and jobs are told."""

import os
import re

import pytest
from distributed import get_worker, secede, wait

import daskstack
from daskstack.agent.instances.health import REJOIN_AFTER_SILENCE_SECONDS
from daskstack.agent.scaling.pinned_waits import ABSENT_SECONDS
from daskstack.protocol.units import Trouble
from tests.inprocess.model import CPU, GPU
from tests.support import tasks
from tests.support.tasks import scale_and_wait
from tests.support.waiting import until, until_equal

ONE = CPU | {"max": 1}


def told(model, caplog, text):
    """Within five seconds of the agent's clock, as the invariant has it."""
    for _ in range(5):
        model.advance(1)
    until(lambda: any(text in one.message for one in caplog.records if one.name == "daskstack"), text, 20)


def holder_of_a_value(model):
    client = model.connect()
    value = client.scatter(secret := os.urandom(16))
    (pod,) = model.pods("cpu")
    return client, pod, lambda: value.result() == secret


def test_a_paused_worker_is_no_supply_and_gives_back_its_tasks(start, caplog):
    model = start(cpu=CPU | {"threads": 2})
    client, gate = model.connect(), model.gate()
    running = client.submit(tasks.blocked, gate)
    (pod,) = until(model.executing, "the task to start")
    model.pause(pod, tell_scheduler=False)
    stuck = client.submit(tasks.instance)
    until(lambda: stuck.key in model.worker(pod).state.tasks, "the task to reach the paused worker")
    model.do(model.worker(pod)._send_worker_status_change, "test")
    until(lambda: not model.scheduler.running, "the pause to be known")
    told(model, caplog, f"{pod} is paused")
    assert stuck.result() != pod
    assert client.cluster.groups()["cpu"]["blocked"] == 1
    gate.set()
    assert running.result() == f"cpu-worker-{pod[-5:]}"


@pytest.mark.parametrize("most", [1, 3])
def test_a_worker_that_stays_paused_is_replaced_and_its_results_are_kept(start, caplog, most):
    model = start(cpu=CPU | {"max": most})
    client, pod, value_is_kept = holder_of_a_value(model)
    model.pause(pod)
    future = client.submit(abs, -1)
    told(model, caplog, "of its memory is held outside Dask's results")
    model.advance_until(future.done, "the task to run", step=1)
    assert future.result() == 1
    model.advance_until(lambda: model.states("cpu") == ["SERVING"], "one sound worker to be left")
    assert value_is_kept()


def test_a_worker_is_not_replaced_while_its_results_have_nowhere_to_go(start, caplog):
    model = start(cpu=ONE | {"start_timeout": "10m"})
    client, pod, value_is_kept = holder_of_a_value(model)
    model.controller.unavailable["cpu"] = Trouble("capacity", "Unschedulable", "0/1 nodes")
    model.pause(pod)
    future = client.submit(abs, -1)
    news = re.compile(r"Another worker: waiting for a node, \d+ s.*\. Unschedulable: 0/1 nodes")
    model.advance_until(lambda: news.search(caplog.text), "the news", step=2)
    model.advance(600)
    with pytest.raises(daskstack.WorkerStartError, match="could work within its start_timeout.*is paused"):
        future.result()
    assert value_is_kept()


def test_a_frozen_worker_is_no_supply_and_is_killed_once_dask_drops_it(start, caplog):
    model = start(cpu=CPU)
    client = model.connect()
    scale_and_wait(client, 1)
    client.cluster.adapt()
    (pod,) = model.pods("cpu")
    model.do(model.controller.freeze, pod)
    first = client.submit(tasks.instance, 1)
    until(lambda: any(client.processing().values()), "the task to be given to the frozen worker")
    told(model, caplog, f"{pod} does not answer")
    assert client.submit(tasks.instance, 2).result() != pod
    model.scheduler.worker_ttl = 60
    model.do(model.scheduler.check_worker_ttl)
    assert first.result() != pod
    model.advance(REJOIN_AFTER_SILENCE_SECONDS)
    until(lambda: pod not in model.pods("cpu"), "its pod to be killed")
    assert f"lost {pod}, which did not answer" in caplog.text


def test_a_worker_that_answers_again_serves_again(start):
    model = start(cpu=ONE)
    client, pod, _ = holder_of_a_value(model)
    model.do(model.controller.fall_silent, pod)
    model.advance(1)
    future = client.submit(tasks.instance)
    assert (model.states("cpu"), future.status) == (["BLOCKED"], "pending")
    model.do(model.worker(pod).periodic_callbacks["heartbeat"].start)
    assert future.result() == pod


def test_a_worker_that_a_client_retired_does_not_keep_its_place(start, caplog):
    model = start(cpu=ONE)
    client = model.connect()
    scale_and_wait(client, 1)
    assert client.retire_workers(list(client.nthreads()), close_workers=False, remove=False)
    future = client.submit(abs, -1)
    model.advance_until(future.done, "the task to run", step=1)
    assert future.result() == 1 and "which was retired by a client" in caplog.text


def test_the_end_of_a_lifetime_is_a_drain(start):
    model = start(cpu=ONE)
    client, pod, value_is_kept = holder_of_a_value(model)
    running = client.submit(tasks.blocked, gate := model.gate())
    until(model.executing, "the task to start")
    model.controller.pods[pod].agent.expire()
    until_equal(lambda: model.states("cpu"), ["REPLACING", "SERVING"])
    gate.set()
    until(lambda: pod not in model.pods("cpu"), "the old worker to go")
    assert value_is_kept() and running.result() == f"cpu-worker-{pod[-5:]}"
    assert model.controller.demand.surge == frozenset()


@tasks.by_value
def seceded(gate):
    secede()
    gate.wait()
    return get_worker().name


def test_a_second_worker_takes_a_task_whose_gpu_a_seceded_task_holds(start):
    model = start(cpu=CPU, gpu=GPU)
    client, gate = model.connect(), model.gate()
    parent = client.submit(seceded, gate, resources={"GPU": 1})
    (pod,) = until(model.executing, "the parent to start")
    assert client.submit(tasks.instance, resources={"GPU": 1}).result() != pod
    gate.set()
    wait(parent)
    until_equal(lambda: model.states("gpu"), ["SERVING", "SERVING"])


def test_at_its_max_a_group_says_what_holds_its_gpu_and_runs_what_needs_none(start, caplog):
    model = start(cpu=CPU, gpu=GPU | {"max": 1})
    client, gate = model.connect(), model.gate()
    parent = client.submit(seceded, gate, resources={"GPU": 1})
    (pod,) = until(model.executing, "the parent to start")
    waiting = client.submit(tasks.instance, 1, resources={"GPU": 1})
    until(lambda: model.scheduler.unrunnable, "the task to be kept off the worker")
    told(model, caplog, "has its GPU held by a task that has seceded")
    assert "at its `max` of 1" in caplog.text
    assert client.submit(tasks.instance, 2, workers=["gpu"]).result() == pod
    # No task awaits it, so its turn will come.
    model.advance(0)
    model.advance(3600)
    gate.set()
    assert waiting.result() == pod and parent.result()


def test_a_job_is_told_once_that_its_tasks_wait_their_turn_and_so_is_a_later_job(start, caplog):
    model = start(cpu=ONE)
    client, gate = model.connect(), model.gate()
    futures = client.map(tasks.blocked, [gate] * 3, range(3))
    until(model.executing, "a task to start")
    told(model, caplog, news := "every worker is busy. The group is at its `max` of 1")
    model.advance(100)
    futures.append(model.connect().submit(abs, -1))

    def times_told():
        return sum(news in one.message for one in caplog.records if one.name == "daskstack")

    until(lambda: times_told() > 1, "the later job to be told")
    model.advance(100)
    assert times_told() == 2


def test_a_task_that_insists_on_a_worker_that_has_gone_is_told_so_and_fails(start, caplog):
    model = start(cpu=ONE)
    client = model.connect()
    scale_and_wait(client, 1)
    (address,), (pod,) = client.nthreads(), model.pods("cpu")
    model.do(model.controller.kill, pod, "Error")
    future = client.submit(abs, -1, workers=[address])
    until(lambda: model.scheduler.unrunnable, "the task to arrive")
    told(model, caplog, f"1 task waiting for the worker {address}, which is not connected")
    model.advance(ABSENT_SECONDS)
    with pytest.raises(daskstack.RoutingError, match="name its group instead"):
        future.result()


@pytest.mark.parametrize(("workers", "group"), [(None, "cpu"), (["gpu"], "gpu"), ("gpu*", "gpu")])
def test_a_direct_scatter_starts_its_group(start, workers, group):
    model = start(cpu=CPU, gpu=GPU)
    client = model.connect()
    value = client.scatter("value", workers=workers, direct=True)
    assert set(client.who_has([value])[value.key]) == set(tasks.instances(client, group)) != set()
    assert value.result() == "value"
    with pytest.raises(daskstack.RoutingError, match="Did you mean 'gpu'"):
        client.scatter("value", workers=["gpus"], direct=True)


def test_a_task_that_only_prefers_an_absent_worker_starts_another(start):
    client = start(cpu=CPU).connect()
    assert (
        client.submit(tasks.group, workers=["tls://127.0.0.1:1"], allow_other_workers=True).result() == "cpu"
    )


def test_a_task_that_waits_for_one_busy_worker_of_several_is_told_so(start, caplog):
    model = start(cpu=CPU)
    client = model.connect()
    scale_and_wait(client, 2)
    futures = client.map(tasks.blocked, [model.gate()] * 2, range(2), workers=[min(client.nthreads())])
    until(model.executing, "one of them to start")
    told(model, caplog, "waiting: their workers are fetching their inputs, or are busy with other tasks")
    assert [future.status for future in futures] == ["pending"] * 2


def test_the_tasks_of_a_group_that_is_held_at_zero_are_told_so_and_fail_in_the_end(start, caplog):
    model = start(cpu=CPU | {"start_timeout": "10m"})
    client = model.connect()
    client.cluster.scale(0)
    future = client.submit(abs, -1)
    until(lambda: model.scheduler.tasks, "the task to arrive")
    told(model, caplog, "held at 0 workers by scale()")
    model.advance(600)
    with pytest.raises(daskstack.WorkerStartError, match="start_timeout of 600 s: held at 0 workers"):
        future.result()


def test_releasing_a_scattered_value_spares_an_equal_one_that_overtakes_the_release(start, monkeypatch):
    model = start(cpu=CPU)
    client, late = model.connect(), []
    first = client.scatter("value")
    with monkeypatch.context() as patch:
        patch.setattr(client, "_send_to_scheduler", late.append)
        first.release()
        until(lambda: late, "the release")
    second = client.scatter("value")
    for message in late:
        client._send_to_scheduler(message)
    assert client.submit(str.upper, second).result() == "VALUE"
    assert client.scatter("value", hash=True).key == client.scatter("value", None, False, None, True).key
