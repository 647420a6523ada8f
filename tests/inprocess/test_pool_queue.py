"""What a scheduler does with its allowance of a pool, and what it tells its jobs."""

import logging
import os

import pytest
from distributed import wait

from daskstack import WorkerStartError, on
from daskstack.agent.scaling.autoscaler import YIELD_SECONDS
from daskstack.agent.scaling.pool_queue import DEADLOCK_SECONDS
from daskstack.protocol.shares import Allowance, Holder
from daskstack.protocol.units import Trouble
from tests.inprocess.model import CPU, GPU
from tests.support import tasks
from tests.support.tasks import by_value, scale_and_wait
from tests.support.waiting import until, until_equal

SHARED = GPU | {"idle_timeout": "10h"}
FOUR = {"gpus": 4.0}
BEHIND = {"capacity": FOUR, "place": 2, "queue_length": 3, "holders": [Holder("vision", 4, delay="task")]}


@by_value
def held(gate):
    gate.wait()
    return os.environ["DASKSTACK_INSTANCE"]


@pytest.fixture
def news(caplog):
    caplog.set_level(logging.INFO, "daskstack")
    return lambda text: text in caplog.text


def allow(model, allowance):
    model.controller.allowances = {"gpu": allowance} if allowance else {}
    model.do(model.controller.publish)
    model.advance()


def claim(model):
    model.advance()
    return model.controller.demand.claims["gpu"]


@pytest.mark.parametrize("trial", [0, 1])
def test_a_queue_outlasts_start_timeout_and_is_not_learnt_as_a_start(start, news, trial):
    model = start(gpu=SHARED | {"start_timeout": "30s"})
    model.controller.unavailable["gpu"] = Trouble("capacity", "Unschedulable", "Insufficient nvidia.com/gpu")
    allow(model, Allowance(0, trial=trial, **BEHIND))
    client = model.connect()
    future = client.submit(tasks.group)
    until(lambda: claim(model).need == 1, "the claim")
    for _ in range(10):
        model.advance(100)
    until(lambda: news("queued for the cluster (4 GPUs), number 2 of 3 in line"), "the job to be told")
    assert news("It is held by vision (4 workers, finishing a task)") and not news("Insufficient")
    assert len(model.pods("gpu")) == trial and client.cluster.groups()["gpu"]["queued"] == 1

    model.controller.unavailable.clear()
    allow(model, None)
    assert future.result() == "gpu"
    assert claim(model).start_seconds < 30


def test_start_timeout_counts_from_the_end_of_the_queue(start):
    model = start(gpu=SHARED | {"start_timeout": "30s"})
    model.controller.unavailable["gpu"] = None
    allow(model, Allowance(0, **BEHIND))
    future = model.connect().submit(tasks.group)
    until(lambda: claim(model).need == 1, "the claim")
    model.advance(1000)
    allow(model, None)
    model.advance(29)
    assert model.pods("gpu") and future.status == "pending"
    model.advance(2)
    with pytest.raises(WorkerStartError):
        future.result()


def test_a_fallback_takes_the_work_of_a_group_that_queues(start):
    model = start(gpu=SHARED | {"fallback": "spare"}, spare=GPU)
    allow(model, Allowance(0, **BEHIND))
    future = model.connect().submit(tasks.group)
    model.advance_until(future.done, "the fallback")
    assert future.result() == "spare"


def test_an_idle_worker_is_wanted_but_not_needed_and_goes_when_asked(start):
    model = start(gpu=SHARED)
    assert model.connect().submit(tasks.group).result() == "gpu"
    model.advance_until(lambda: claim(model).need == 0, "the worker to count as idle", YIELD_SECONDS)
    assert claim(model).wanted == 1
    allow(model, Allowance(0, waiters=["vision"]))
    until_equal(lambda: model.pods("gpu"), set())
    assert claim(model).wanted == 0


def test_a_worker_that_is_taken_back_finishes_its_task_and_a_cheaper_one_keeps_the_result(start):
    model = start(cpu=CPU, highmem=CPU | {"memory": "100Gi"}, gpu=SHARED)
    client, gate = model.connect(), model.gate()
    future = client.submit(on("gpu")(held), gate)
    (pod,) = until(model.executing, "the task to run")
    allow(model, Allowance(0, waiters=["vision"]))
    until(lambda: claim(model).delay == "task", "the controller to hear of the task")
    model.advance(3600)
    assert model.states("gpu") == ["DRAINING"]
    gate.set()
    until_equal(lambda: model.pods("gpu"), set())
    # With no GPU worker, it could not have been computed again.
    assert future.result() == pod
    assert len(model.pods("cpu")) == 1 and not model.pods("highmem")


def test_without_a_cheaper_group_the_owner_of_the_results_is_told_who_waits(start, news):
    model = start(gpu=SHARED)
    future = model.connect().submit(tasks.group)
    wait(future)
    allow(model, Allowance(0, capacity=FOUR, waiters=["vision", "ranker"]))
    model.advance_until(lambda: news("vision and ranker are waiting for the cluster (4 GPUs)"), "news", 1)
    assert news("Release the results") and claim(model).delay == "results"
    assert future.result() == "gpu"
    del future
    model.advance_until(lambda: not model.pods("gpu"), "the worker to go", 1)


def test_of_two_workers_the_one_without_a_long_task_is_given_back(start):
    model = start(gpu=SHARED)
    client, gates = model.connect(), [model.gate(), model.gate()]
    scale_and_wait(client, 2, "gpu")
    futures, pods = [], []
    for gate in gates:
        futures.append(client.submit(held, gate))
        pods[len(pods) :] = until(lambda: model.executing().keys() - set(pods), "the task to run")
    allow(model, Allowance(1, waiters=["vision"]))
    until_equal(lambda: model.states("gpu"), ["DRAINING", "SERVING"])
    (serving,) = model.do(model.agent.registry.serving, "gpu")
    quick = pods.index(serving.name)
    gates[quick].set()
    gone = futures[quick].result()

    def age_the_task():
        for worker in model.scheduler.workers.values():
            worker.executing = dict.fromkeys(worker.executing, 600)

    until(lambda: model.do(age_the_task) or model.advance(1) or len(model.pods("gpu")) == 1, "one to go")
    assert gone not in model.pods("gpu") and futures[quick].result() == gone


def test_a_deadlock_that_lasts_fails_the_tasks_that_wait(start):
    model = start(cpu=CPU, gpu=SHARED)
    allow(model, Allowance(0, **BEHIND))
    client, gate = model.connect(), model.gate()
    running, future = client.submit(held, gate), client.submit(on("gpu")(tasks.group))
    until(model.executing, "the other group's task to run")
    assert claim(model).need == 1 and not claim(model).is_blocked
    gate.set()
    until(lambda: claim(model).is_blocked, "the controller to hear")
    allow(model, Allowance(0, is_deadlocked=True, **BEHIND))
    model.advance(DEADLOCK_SECONDS - 1)
    assert future.status == "pending"
    model.advance(1)
    with pytest.raises(WorkerStartError, match=r"Deadlock: the cluster \(4 GPUs\) is held by vision"):
        future.result()
    assert running.result() in model.pods("cpu")
