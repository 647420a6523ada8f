"""Jobs that share a scheduler take turns. The test ends each task itself, and moves the clock as it does."""

import threading
import uuid
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field

import dask
import numpy as np
import pytest
from distributed import fire_and_forget, get_worker, worker_client
from distributed.core import Status

from daskstack import on
from daskstack.agent.jobs import time_shares
from daskstack.protocol.units import Trouble
from tests.support.waiting import until

ONE = {"cpu": 1, "min": 1, "max": 1}


@dataclass(eq=False)
class Run:
    job: str
    index: int
    worker: str
    ends_at: float
    may_end: threading.Event = field(default_factory=threading.Event)


class Day:
    current = None

    def __init__(self, model):
        self.model, self.started, self.is_over = model, [], False
        Day.current = self

    def play(self, tasks):
        """End so many tasks, each when it is due. Returns the jobs of those that started meanwhile."""
        before = len(self.settle().started)
        for _ in range(tasks):
            run = min(self.running(), key=lambda run: run.ends_at)
            self.model.now = max(self.model.now, run.ends_at)
            run.may_end.set()
            self.settle()
        return "".join(run.job for run in self.started[before:])

    def running(self):
        return [run for run in self.started if not run.may_end.is_set()]

    def settle(self, *futures):
        """Wait until the scheduler has the futures, and nothing more happens without a task's end."""
        until(lambda: all(future.key in self.model.scheduler.tasks for future in futures), "the graphs")
        until(lambda: self.model.do(self._is_still), "the workers to start what they can")
        return self

    def _is_still(self):
        scheduler, executing = self.model.scheduler, 0
        for pod in self.model.controller.pods.values():
            if not pod.worker or pod.worker.address not in scheduler.workers:
                return False
            state, assigned = pod.worker.state, scheduler.workers[pod.worker.address].processing
            tasks = {*state.ready, *state.constrained, *state.executing, *state.long_running}
            if {task.key for task in tasks} != {task.key for task in assigned}:
                return False
            if (state.ready or state.constrained) and not state.executing:
                return False
            executing += len(state.executing)
        is_busy = self.model.agent._router.slices._under_way or scheduler.extensions["stealing"].in_flight
        return executing == len(self.running()) > 0 and not is_busy

    def end(self):
        self.is_over = True
        for run in self.started:
            run.may_end.set()


def work(index, job, seconds=3, *_):
    day = Day.current
    day.started.append(run := Run(job, index, get_worker().name, day.model.now + seconds))
    if not day.is_over:
        run.may_end.wait()
    return index


@pytest.fixture
def begin(start):
    def begin(**groups):
        day = Day(model := start(**groups or {"cpu": ONE}))
        return day, model.connect(), model.connect()

    yield begin
    Day.current.end()


def root_tasks(client, job, count, seconds=3, **options):
    return client.map(work, range(count), job=job, seconds=seconds, key=f"{job}{uuid.uuid4().hex}", **options)


def one_by_one(client, job, count, seconds=3, **options):
    """Each has a name of its own, so Dask takes none for a root task."""
    keys = [f"{job}{uuid.uuid4().hex}" for _ in range(count)]
    return [client.submit(work, i, job, seconds, key=key, **options) for i, key in enumerate(keys)]


def on_gpu(client, job, count, seconds=3, **options):
    return root_tasks(client, job, count, seconds, resources={"GPU": 1}, **options)


def marked(client, job, count, seconds=3, **options):
    with on("gpu"):
        return root_tasks(client, job, count, seconds, **options)


GPU = {"cpu": {"max": 1}, "gpu": {"cpu": 4, "gpus": 1, "min": 1, "max": 1}}
PAIRS = [
    pytest.param({}, root_tasks, root_tasks, id="queued"),
    pytest.param({}, one_by_one, root_tasks, id="queued behind a full worker"),
    pytest.param({}, root_tasks, one_by_one, id="many small graphs"),
    pytest.param(GPU, marked, on_gpu, id="routed"),
]


@pytest.mark.parametrize(("groups", "first", "second"), PAIRS)
def test_a_later_job_starts_next_and_then_has_every_other_turn(begin, groups, first, second):
    day, a, b = begin(**groups)
    backlog = first(a, "a", 16)
    assert day.settle(*backlog).play(3) == "aaa"
    later = second(b, "b", 8)
    assert day.settle(*later).play(6) == "bababa"
    day.end()
    assert a.gather(backlog) == [*range(16)] and b.gather(later) == [*range(8)]


@pytest.mark.parametrize(("groups", "first", "second"), PAIRS[::3])
def test_turns_are_of_equal_time(begin, groups, first, second):
    day, a, b = begin(**groups)
    day.settle(*(backlog := first(a, "a", 9, seconds=4)))
    later = second(b, "b", 20, seconds=1)
    assert day.settle(*later, *backlog).play(10) == "bbbbabbbba"


@pytest.mark.parametrize(("groups", "first", "second"), [*PAIRS[:2], PAIRS[3]])
def test_priorities_hold_within_and_across_jobs_and_leave_no_debt(begin, groups, first, second):
    day, a, b = begin(**groups)
    day.settle(*(futures := first(a, "a", 9)))
    for name, priority in (("l", -1), ("b", 0), ("h", 1)):
        futures += second(b, name, 5, priority=priority)
        day.settle(*futures)
    assert day.play(11) == "hhhhh" + "ababab"


def test_each_job_gets_half_of_a_workers_threads(begin):
    day, a, b = begin(cpu=ONE | {"cpu": 4})
    day.settle(*(futures := root_tasks(a, "a", 30, seconds=10)))
    futures += root_tasks(b, "b", 30, seconds=1)
    day.settle(*futures).play(4)
    for _ in range(5):
        assert Counter(run.job for run in day.running()) == {"a": 2, "b": 2}
        day.play(1)


def test_jobs_that_wait_for_the_first_worker_take_turns_on_it(begin):
    day, a, b = begin(cpu={"cpu": 1, "max": 1})
    day.model.controller.unavailable["cpu"] = Trouble("capacity", "NotTriggerScaleUp")
    futures = one_by_one(a, "a", 12) + root_tasks(b, "b", 12)
    until(lambda: len(day.model.scheduler.tasks) == len(futures), "the graphs")
    day.model.controller.unavailable.clear()
    day.model.advance()
    assert day.settle().play(6) in ("ababab", "bababa")


def test_a_jobs_tasks_spread_to_workers_that_are_busy_with_anothers(begin):
    day, a, b = begin(cpu=ONE | {"min": 3, "max": 3})
    model, futures = day.model, []
    a.wait_for_workers(3)
    # An idle worker that may take none of them must not stop the others from doing so.
    with model.connect().cluster.reserve(1) as reserved, ThreadPoolExecutor(1) as outside_the_block:
        busy = [model.scheduler.workers[address] for address in a.nthreads().keys() - reserved]
        for worker in busy:
            futures += outside_the_block.submit(root_tasks, a, "a", 8, workers=[worker.address]).result()
        until(lambda: all(worker.executing for worker in busy), "their heartbeats")
        # All of the later job's tasks go to the other worker.
        model.pause(pod := model.do(model.agent.registry.record_at, busy[0].address).name)
        futures += outside_the_block.submit(one_by_one, b, "b", 24).result()
        day.settle(*futures)
        model.do(setattr, model.worker(pod), "status", Status.running)
        until(lambda: busy[0] in model.scheduler.running, "the end of the pause")
        model.advance()
        day.play(8)
    assert list(Counter(run.worker for run in day.started if run.job == "b").values()) == [2, 2]


def test_tasks_that_a_task_submits_share_the_turns_of_its_job(begin):
    def parent():
        with worker_client() as client:
            return client.gather(root_tasks(client, "a", 6))

    day, a, b = begin()
    gathered = a.submit(parent)
    until(lambda: len(day.model.scheduler.tasks) == 7, "the subtasks")
    own = root_tasks(a, "x", 6)
    day.settle(*own)
    later = root_tasks(b, "b", 8)
    assert day.settle(*later).play(6) == "bababa"
    day.end()
    assert gathered.result() == [*range(6)]


def test_work_that_a_job_left_behind_keeps_its_turns_and_no_more(begin):
    day, a, b = begin()
    fire_and_forget(futures := root_tasks(a, "a", 12))
    day.settle(*futures)
    a.close()
    later = root_tasks(b, "b", 8)
    assert day.settle(*later).play(6) == "bababa"


@pytest.mark.parametrize("options", [{}, {"workers": ["cpu"]}], ids=["queued", "on a worker"])
def test_a_key_from_deep_in_anothers_backlog_is_not_waited_for(begin, options):
    day, a, b = begin()
    backlog = a.map(work, range(20), job="a", key=[("shared", i) for i in range(20)], **options)
    day.settle(*backlog)
    key = day.model.do(lambda: max(day.model.scheduler.tasks.values(), key=lambda task: task.priority).key)
    wanted = b.submit(work, key[1], job="a", key=key, **options)
    until(lambda: len(day.model.scheduler.tasks[key].who_wants) == 2, "the second graph")
    day.play(2)
    assert wanted.result(timeout=60) == key[1]
    day.end()
    assert a.gather(backlog) == [*range(20)]
    assert sorted(run.index for run in day.started) == [*range(20)]


def pipeline(client, job, count):
    """Fast loaders of large blocks, and a slow step on a GPU."""
    loads = [dask.delayed(np.ones)(1_000_000, dask_key_name=(f"load{job}", i)) for i in range(count)]
    steps = [
        dask.delayed(on("gpu")(work))(i, job, 3, load, dask_key_name=(f"step{job}", i))
        for i, load in enumerate(loads)
    ]
    return client.compute(steps)


def test_pipelines_take_turns_and_each_is_held_to_its_own_backlog(begin):
    day, a, b = begin(cpu=ONE, gpu=ONE | {"gpus": 1})

    def stored():
        tasks = day.model.scheduler.tasks
        return day.model.do(lambda: Counter(key[0] for key, task in tasks.items() if task.state == "memory"))

    futures = pipeline(a, "a", 30)
    day.settle(*futures)
    futures += pipeline(b, "b", 30)
    assert day.settle(*futures).play(6) == "bababa"
    assert 0 < stored()["loada"] <= 6 and 0 < stored()["loadb"] <= 6
    day.end()
    assert b.gather(futures[30:]) == [*range(30)]


def test_a_jobs_own_order_stays_dasks(begin):
    day, a, b = begin()
    day.settle(*(futures := root_tasks(a, "a", 20)))
    firsts = [dask.delayed(work)(i, "f", dask_key_name=("first", i)) for i in range(12)]
    futures += b.compute([dask.delayed(work)(first, "s") for first in firsts], optimize_graph=False)
    own = day.settle(*futures).play(16).replace("a", "")
    assert len(own) == 8
    # No more results wait for their next step than the two tasks that Dask gives a thread.
    assert all(own[:end].count("f") - own[:end].count("s") <= 2 for end in range(9))


def test_a_job_of_short_steps_keeps_its_turn_from_one_to_the_next(begin, monkeypatch):
    monkeypatch.setattr(time_shares, "_HOLD_PART", 100)
    monkeypatch.setattr(time_shares, "_LONGEST_HOLD_SECONDS", 100)
    day, a, b = begin()
    day.settle(*(futures := root_tasks(a, "a", 9, seconds=4)))
    chain = 0
    for _ in range(12):
        chain = dask.delayed(work)(chain, "b", 1)
    futures.append(b.compute(chain, optimize_graph=False))
    assert day.settle(*futures).play(10) == "bbbbabbbba"


def test_a_thread_is_not_held_for_a_job_that_has_no_more(begin):
    day, a, b = begin()
    day.settle(*(futures := root_tasks(a, "a", 9)))
    futures += one_by_one(b, "b", 1, seconds=1)
    assert day.settle(*futures).play(3) == "baa"


def test_two_trainings_start_in_the_same_order_on_every_worker(begin):
    day, a, b = begin(cpu=ONE | {"min": 2, "max": 2})
    a.wait_for_workers(2)
    # Each worker has just served another of the two jobs, so by turns they would choose differently.
    futures, addresses = [], list(a.nthreads())
    for client, address in zip((a, b), addresses, strict=True):
        futures += root_tasks(client, "x", 2, workers=[address])
        day.settle(*futures)
    for client, job in ((a, "a"), (b, "b")):
        futures += [one_by_one(client, job, 1, workers=[address], fifo_timeout=0)[0] for address in addresses]
        day.settle(*futures)
    day.play(6)
    for worker in {run.worker for run in day.started}:
        assert [run.job for run in day.started if run.worker == worker and run.job != "x"] == ["a", "b"]
