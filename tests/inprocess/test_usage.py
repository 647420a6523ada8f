"""Whose a worker's time is. The model's clock moves only when a test says so, so the seconds are exact."""

import logging
import os
from collections import Counter

import pytest
from distributed import Client, fire_and_forget, wait, worker_client

import daskstack
from daskstack.protocol.constants import JOB_VARIABLE, USER_VARIABLE
from daskstack.protocol.identity import Identity
from daskstack.runtime.identity import own_identity
from tests.inprocess.model import CPU
from tests.support import tasks
from tests.support.tasks import by_value
from tests.support.waiting import until, until_equal

ONE_WORKER = CPU | {"min": 1, "max": 1, "threads": 4}


class Bill:
    """What the controller is told."""

    def __init__(self, model):
        self._model, self._charges, self.peaks, tell = model, {}, [], model.controller.tell

        async def note(demand):
            await tell(demand)
            if tally := demand.tally and model.controller.demand.tally:
                self._charges |= {(one.hour, one.size, one.who): one for one in tally.charges}
                self.peaks += tally.peaks

        model.controller.tell = note

    def jobs(self):
        return self._model.do(
            lambda: self._model.agent.usage.tell_soon() or {one[2] for one in self._charges}
        )

    def seconds(self):
        def read():
            # The clock stands still, so the next tally would never be due.
            self._model.agent.usage.tell_soon()
            totals = Counter()
            for one in self._charges.values():
                totals[f"{one.who.user}/{one.who.job}"] += one.seconds
            return {who: round(seconds, 3) for who, seconds in totals.items() if seconds}

        return self._model.do(read)


@pytest.fixture
def connect(monkeypatch):
    def as_job(model, user):
        with monkeypatch.context() as patch:
            patch.setenv(USER_VARIABLE, user)
            patch.setenv(JOB_VARIABLE, f"{user}-1")
            return model.connect()

    return as_job


def running(model, count):
    until_equal(lambda: sum(model.executing().values()), count)


@by_value
def fail_after(gate):
    gate.wait()
    raise ValueError("no")


@by_value
def submit_and_leave(gate):
    with worker_client() as client:
        fire_and_forget(client.submit(tasks.blocked, gate, key="child"))


def test_jobs_on_one_worker_share_its_time_while_their_tasks_still_run(start, connect):
    model = start(cpu=ONE_WORKER)
    bill, ann, bob = Bill(model), connect(model, "ann"), connect(model, "bob")
    anns_gate, bobs_gate = model.gate(), model.gate()
    failing = ann.submit(fail_after, anns_gate)
    running(model, 1)
    model.advance(100)
    three = bob.map(tasks.blocked, [bobs_gate] * 3, range(3))
    running(model, 4)
    model.advance(4000)
    until_equal(bill.seconds, {"ann/ann-1": 100 + 1000, "bob/bob-1": 3000})

    bobs_gate.set()
    wait(three)
    model.advance(7)
    anns_gate.set()
    wait(failing)
    model.advance(500)
    until_equal(bill.seconds, {"ann/ann-1": 1107, "bob/bob-1": 3000})
    assert max(one.peak.memory for one in bill.peaks) > 20 * 2**20


def test_a_task_that_takes_more_of_a_worker_pays_more(start, connect):
    model = start(cpu=ONE_WORKER)
    bill, ann, bob, gate = Bill(model), connect(model, "ann"), connect(model, "bob"), model.gate()
    large = ann.submit(tasks.blocked, gate, 1, resources={"MEMORY": 1.5 * 2**30})
    small = bob.submit(tasks.blocked, gate, 2)
    running(model, 2)
    model.advance(40)
    until_equal(bill.seconds, {"ann/ann-1": 30, "bob/bob-1": 10})
    assert max(one.peak.asked_memory for one in bill.peaks) == 1.5 * 2**30
    assert large.status == small.status == "pending"


def test_a_job_pays_for_what_it_leaves_running_and_for_the_tasks_of_its_tasks(start, connect, caplog):
    caplog.set_level(logging.INFO, "distributed.daskstack")
    logging.getLogger("distributed.daskstack").addHandler(caplog.handler)
    model = start(cpu=ONE_WORKER)
    bill, ann = Bill(model), connect(model, "ann")
    until_equal(lambda: [one.who.job for one in model.controller.demand.jobs], ["ann-1"])
    wait(ann.submit(submit_and_leave, model.gate()))
    running(model, 1)
    ann.close()
    until_equal(lambda: model.controller.demand.jobs, [])
    logging.getLogger("distributed.daskstack").removeHandler(caplog.handler)
    model.advance(30)
    until_equal(bill.seconds, {"ann/ann-1": 30})
    assert "of ann (job ann-1) has connected" in caplog.text
    assert "of ann (job ann-1) has left" in caplog.text


def test_a_pinned_task_is_paid_for_even_once_it_is_abandoned(start, connect):
    model = start(cpu=ONE_WORKER)
    bill, ann, gate = Bill(model), connect(model, "ann"), model.gate()
    ann.wait_for_workers(1)
    future = ann.submit(tasks.blocked, gate, workers=list(ann.nthreads()))
    running(model, 1)
    model.advance(10)
    until_equal(bill.seconds, {"ann/ann-1": 10})
    future.cancel()
    until(lambda: not model.scheduler.tasks, "the scheduler to forget it")
    model.advance(1)
    until_equal(bill.seconds, {"ann/ann-1": 11})


def test_reserved_workers_are_paid_for_once_whether_or_not_they_work(start, connect):
    model = start(cpu=CPU | {"idle_timeout": "never"})
    bill, ann, gate = Bill(model), connect(model, "ann"), model.gate()
    with ann.cluster.reserve(2):
        model.advance(10)
        future = ann.submit(tasks.blocked, gate)
        running(model, 1)
        model.advance(20)
        gate.set()
        wait(future)
    model.advance(100)
    # A worker's reports come in order, so that of the reserved task has come once this one has.
    bob, gate = connect(model, "bob"), model.gate()
    both = [bob.submit(tasks.blocked, gate, one, workers=[one]) for one in bob.nthreads()]
    running(model, len(both))
    model.advance(1)
    until_equal(bill.seconds, {"ann/ann-1": 60, "bob/bob-1": 2})


def test_a_plain_client_is_unknown_unless_a_jobs_launcher_has_named_it(start):
    model = start(cpu=ONE_WORKER)
    bill, gate = Bill(model), model.gate()
    options = {"address": model.scheduler.address, "security": model.scheduler.security}
    label = Identity("backtest-7", "ann, b", "back]test.py").label
    with Client(**options) as unnamed, Client(**options, name=label) as named:
        futures = [unnamed.submit(tasks.blocked, gate, 1), named.submit(tasks.blocked, gate, 2)]
        running(model, 2)
        model.advance(0.5)
        gate.set()
        assert len(wait(futures[1]).done) == 1
        until_equal(bill.seconds, {"unknown/unknown": 0.25, "ann, b/backtest-7": 0.25})


def test_a_process_is_one_job_in_all_its_clients_and_calls(start):
    model = start(cpu=ONE_WORKER)
    bill, gate, me = Bill(model), model.gate(), own_identity()
    with daskstack.model("dev", "model", outputs=model.outputs) as handle:
        assert handle.submit("os:getpid").result() == os.getpid()
    until_equal(bill.jobs, {me})
    clients = [model.connect(), model.connect(name="mine")]
    futures = [client.submit(tasks.blocked, gate, client.id) for client in clients]
    running(model, len(futures))
    model.advance(3)
    until_equal(bill.seconds, {f"{me.user}/{me.job}": 3})
    assert "mine" in clients[1].id
