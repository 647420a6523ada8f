"""`cluster.reserve`: all or none, exclusive, and fixed."""

import asyncio
import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import dask
import dask.array
import dask.bag
import numpy as np
import pytest
from distributed import get_worker, wait, worker_client

import daskstack
from daskstack import ScaleError, WorkerLostError, WorkerStartError, WorkerTimeoutError, on
from daskstack.agent.reservations.rules import deadlocked
from daskstack.protocol.shares import Allowance
from daskstack.protocol.units import OUT_OF_MEMORY, Trouble
from tests.inprocess.controller import Pod
from tests.inprocess.model import CPU, GPU
from tests.support import tasks
from tests.support.tasks import by_value
from tests.support.waiting import until


@by_value
def address(*_):
    return get_worker().address


@by_value
def held_at(gate, *_):
    gate.wait()
    return get_worker().address


@pytest.fixture
def news(caplog):
    caplog.set_level(logging.WARNING, "daskstack")
    return lambda text: any(text in record.getMessage() for record in caplog.records)


class Holder:
    """Another thread, which reserves and then stays in its block."""

    def __init__(self, model, client, *args, **options):
        self.addresses, self.error, self._over = None, None, model.gate()
        self._thread = threading.Thread(target=self._hold, args=[client.cluster.reserve(*args, **options)])
        asked = len(reservations(model))
        self._thread.start()
        until(lambda: len(reservations(model)) > asked or self.error, "the request")

    def _hold(self, reservation):
        try:
            with reservation as self.addresses:
                self._over.wait()
        except daskstack.DaskStackError as error:
            self.error = error

    def granted(self):
        return until(lambda: self.addresses or self.error, "an answer")

    def end(self):
        self._over.set()
        self._thread.join()


def reservations(model):
    return model.do(list, model.agent._reservations)


def pod_at(model, where):
    return model.do(model.agent.registry.record_at, where).name


def test_a_blocks_work_runs_on_its_workers_which_outlast_the_idle_timeout(start):
    model = start(cpu=CPU, gpu=GPU | {"max": 3})
    client = model.connect()
    client.cluster.wait_for_workers(3, group="gpu")
    earlier = [dask.delayed(address)(n) for n in range(8)]
    with client.cluster.reserve(2, group="gpu") as addresses:
        assert len(set(addresses)) == 2
        assert set(client.gather(client.map(address, range(30)))) == set(addresses)
        assert set(dask.compute(*earlier)) <= set(addresses)
        assert set(dask.bag.range(20, npartitions=10).map(address).compute()) <= set(addresses)
        shuffled = dask.array.ones((8, 8), chunks=(1, 8)).rechunk((8, 1), method="p2p").persist()
        wait(shuffled)
        assert {one for holders in client.who_has(shuffled).values() for one in holders} <= set(addresses)
        assert client.submit(on("cpu")(tasks.group)).result() == "cpu"
        data = client.scatter(list(range(6)))
        later = dask.delayed(tasks.group)()

        model.advance_until(lambda: len(model.pods("gpu")) == 2, "the third worker to go", step=100)
        model.advance(1000)
        assert {one for holders in client.who_has(data).values() for one in holders} == set(addresses)
        assert [client.submit(address, workers=[one]).result() for one in addresses] == addresses
        del data, shuffled
    model.advance_until(lambda: not model.pods("gpu"), "the workers to go", step=100)
    assert later.compute() == "gpu"


def test_other_jobs_grow_the_group_beside_it(start):
    model = start(cpu=CPU | {"max": 3})
    client, other = model.connect(), model.connect()
    holder = Holder(model, client, 2)
    addresses = holder.granted()
    loose = other.map(address, range(20), workers=addresses, allow_other_workers=True)
    beside = set(other.gather([*other.map(address, range(100)), *loose]))
    assert len(beside) == 1 and beside.isdisjoint(addresses)
    data = other.scatter([1, 2, 3], broadcast=True)
    assert {one for holders in other.who_has(data).values() for one in holders} == beside
    holder.end()
    assert holder.error is None


def test_another_jobs_running_task_is_waited_for_and_the_rest_wait_for_the_end(start, news):
    model = start(cpu=CPU, gpu=GPU | {"max": 1, "start_timeout": 100})
    client, other, gate = model.connect(), model.connect(), model.gate()
    running = other.submit(on("gpu")(held_at), gate)
    until(model.executing, "the task to start")
    unstarted = other.map(on("gpu")(address), range(5))
    holder = Holder(model, client, 1, "gpu")
    model.advance_until(lambda: news("waiting to reserve 1 worker: another job's 'held_at"), "the reason")
    assert holder.addresses is None

    gate.set()
    assert holder.granted() == [running.result()]
    pinned = other.submit(address, workers=holder.addresses)
    with ThreadPoolExecutor() as threads:
        scattering = threads.submit(other.scatter, 7, workers="gpu")
        for text in (
            "5 tasks waiting: its workers are reserved",
            "another job has reserved",
            "scatter is wait",
        ):
            model.advance_until(lambda: news(text), text, step=200)  # noqa: B023
        assert {one.status for one in [*unstarted, pinned]} == {"pending"} and not scattering.done()
        holder.end()
        assert set(other.gather([*unstarted, pinned])) == set(holder.addresses)
        assert scattering.result().result() == 7


def test_the_jobs_earlier_work_runs_on_them_when_there_is_no_other_worker(start):
    model = start(cpu=CPU | {"max": 1})
    client, other, gate = model.connect(), model.connect(), model.gate()
    earlier = client.map(held_at, [gate] * 30, range(30))
    until(model.executing, "a task to start")
    with client.cluster.reserve(1) as addresses, ThreadPoolExecutor() as threads:
        foreign = other.map(address, range(30))
        gate.set()
        assert client.submit(set, earlier).result() == set(addresses)
        assert threads.submit(lambda: client.submit(address, "thread").result()).result() == addresses[0]
        assert {one.status for one in foreign} == {"pending"}
    assert set(other.gather(foreign)) == set(addresses)


def test_reservations_take_turns_and_one_that_could_deadlock_fails_at_once(start, news):
    model = start(cpu=CPU | {"max": 3})
    first, second, third = model.connect(), model.connect(), model.connect()
    with first.cluster.reserve(2) as outer:
        with first.cluster.reserve(1) as inner:
            assert set(first.gather(first.map(address, range(9)))) == set(inner) and inner[0] not in outer
        large, small = Holder(model, second, 3), Holder(model, third, 1)
        for text in (
            "other reservations hold 2 of the 3",
            "reservations of 3 workers were asked for earlier",
        ):
            model.advance_until(lambda: news(text), text)  # noqa: B023
        with pytest.raises(ScaleError, match="Reserve all the workers in one call"), first.cluster.reserve(1):
            pass
        assert large.addresses is small.addresses is None
    assert len(large.granted()) == 3 and small.addresses is None
    second.close()
    assert len(small.granted()) == 1
    large.end(), small.end()
    assert large.error is small.error is None


def test_another_thread_waits_for_its_own_jobs_reservation_and_the_block_itself_may_not(start):
    model, elsewhere = start(cpu=CPU | {"max": 1}), start(cpu=CPU)
    client, far = model.connect(), elsewhere.connect()
    with client.cluster.reserve(1) as addresses:
        with pytest.raises(ScaleError, match="holds one"), client.cluster.reserve(1, timeout=600):
            pass
        with far.cluster.reserve(1):
            with (
                pytest.raises(ScaleError, match="holds one"),
                model.connect().cluster.reserve(1, timeout=600),
            ):
                pass
            patient = Holder(model, client, 1)
            model.advance()
            assert patient.addresses is patient.error is None
    assert patient.granted() == addresses
    patient.end()


def test_a_coroutine_cannot_wait_for_its_own_reservation_through_another_client(start):
    model = start(cpu=CPU | {"max": 1})

    async def job():
        async with (
            model.connect(asynchronous=True) as one,
            model.connect(asynchronous=True) as other,
            one.cluster.reserve(1),
            other.cluster.reserve(1),
        ):
            pass

    with pytest.raises(ScaleError, match="holds one"):
        asyncio.run(asyncio.wait_for(job(), 60))


def test_of_two_jobs_that_need_each_others_reserved_group_the_later_fails(start):
    model = start(cpu=CPU | {"max": 1}, gpu=GPU | {"max": 1})
    first, second, bystander, gate = model.connect(), model.connect(), model.connect(), model.gate()
    with first.cluster.reserve(1, "gpu"):
        busy = first.submit(held_at, gate)
        with second.cluster.reserve(1, "cpu"):
            earlier, later = first.submit(on("cpu")(tasks.group)), second.submit(on("gpu")(tasks.group))
            innocent = bystander.submit(on("gpu")(abs), -1)
            until(lambda: model.do(len, model.scheduler.unrunnable) == 3, "the tasks to wait")
            # A job whose reserved workers are busy may yet end its block.
            model.advance(100), model.advance(100)
            assert model.do(len, model.scheduler.unrunnable) == 3
            gate.set(), busy.result()
            model.advance_until(later.done, "the later job's task to fail")
            with pytest.raises(ScaleError, match="reserved every worker of 'gpu'.* waits for 'cpu'"):
                later.result()
        assert earlier.result() == "cpu"
    assert innocent.result() == 1


@pytest.mark.parametrize(
    ("waits", "expected"),
    [
        ({"a": ["b"], "b": ["c"], "c": ["a"]}, "abc"),
        ({"a": ["b"], "b": ["c"]}, ""),
        ({"a": ["b"], "b": ["a"], "behind": ["a"]}, "ab"),
        ({"a": ["bc"], "b": ["a"]}, ""),
        ({"a": ["c", "b"], "b": ["a"]}, "ab"),
    ],
)
def test_only_the_jobs_of_a_circle_that_nobody_else_could_end_are_deadlocked(waits, expected):
    assert deadlocked({job: list(map(frozenset, some)) for job, some in waits.items()}) == set(expected)


def test_it_follows_the_controllers_allowance(start):
    model, elsewhere = start(cpu=CPU), start(cpu=CPU)
    client, other = model.connect(), model.connect()

    def allow(**allowances):
        model.controller.allowances = allowances
        model.do(model.controller.publish)

    client.cluster.wait_for_workers(2)
    busy = other.map(held_at, [gate := model.gate()] * 2, range(2))
    allow(cpu=Allowance(1, is_behind_reservation=True, most=3))
    with pytest.raises(ScaleError, match="room for 3 at most"), client.cluster.reserve(4):
        pass
    with (
        elsewhere.connect().cluster.reserve(1),
        pytest.raises(ScaleError, match="holds one"),
        client.cluster.reserve(2),
    ):
        pass
    holder = Holder(model, client, 2)
    gate.set()
    wait(busy)
    model.advance()
    assert holder.addresses is None and not model.do(lambda: model.agent._reservations.addresses)
    assert model.controller.demand.claims["cpu"].need == 2
    allow(cpu=Allowance(2))
    assert len(holder.granted()) == 2
    holder.end()


@pytest.mark.parametrize(
    ("asked", "message"),
    [
        ({"n": 5}, "the max of 'cpu' is 4"),
        ({"n": 2, "group": "gpu"}, "room for 1 at most"),
        ({"n": 3}, "held at 2 workers at most"),
        ({"n": 0}, "whole number"),
        ({"n": 1.5}, "whole number"),
        ({"n": "gpu"}, "whole number"),
        ({"n": 1, "group": "gup"}, "no group 'gup'"),
        ({"n": 1, "group": ["cpu", "gpu"]}, "of one group"),
        ({"n": 1, "timeout": -1}, "is not a time"),
    ],
)
def test_one_that_cannot_be_fails_at_once(start, asked, message):
    model = start(cpu=CPU, gpu=GPU)
    model.controller.shapes["gpu"] = replace(model.controller.shapes["gpu"], capacity={"gpus": 1})
    model.do(model.controller.publish)
    client = model.connect()
    client.cluster.adapt(maximum=2)
    with pytest.raises(ScaleError, match=message), client.cluster.reserve(**asked):
        pass
    assert not model.controller.pods


def test_a_wait_that_fails_leaves_nothing_held(start, monkeypatch):
    model = start(cpu=CPU, gpu=GPU)
    client = model.connect()
    client.cluster.wait_for_workers(1, group="gpu")
    model.controller.unavailable["gpu"] = Trouble("capacity", "Unschedulable", "Insufficient nvidia.com/gpu")
    holder = Holder(model, client, 2, "gpu", timeout="5m")
    model.advance_until(lambda: holder.error, "the timeout", step=100)
    assert isinstance(holder.error, WorkerTimeoutError)
    assert "2 workers of 'gpu' in 300 s" in str(holder.error) and "Insufficient" in str(holder.error)

    holder = Holder(model, client, 2, "gpu")
    model.advance_until(lambda: holder.error, "the start_timeout", step=1000)
    assert isinstance(holder.error, WorkerStartError)

    def interrupt(function, *arguments):
        monkeypatch.undo()
        asyncio.run_coroutine_threadsafe(function(*arguments), client.loop.asyncio_loop)
        until(lambda: reservations(model), "the request")
        raise KeyboardInterrupt

    monkeypatch.setattr(client, "sync", interrupt)
    with pytest.raises(KeyboardInterrupt), client.cluster.reserve(2, "gpu"):
        pass
    assert reservations(model) == []
    model.advance_until(lambda: not model.pods("gpu"), "the workers to go", step=100)


@pytest.mark.parametrize("cause", ["ran out of memory", "was told to stop"])
def test_a_lost_member_is_reported(start, news, cause):
    model = start(cpu=CPU)
    client, gate = model.connect(), model.gate()
    with pytest.raises(WorkerLostError, match=cause), client.cluster.reserve(2) as (lost, kept):
        pod = pod_at(model, lost)
        ranks = [client.submit(held_at, gate, n, workers=[lost]) for n in range(2)]
        until(model.executing, "a task to start")
        if cause == "was told to stop":
            model.do(model.controller.delete, pod)
        else:
            model.do(model.controller.kill, pod, OUT_OF_MEMORY)
        error = next(iter(wait(ranks, return_when="FIRST_COMPLETED").done)).exception()
        assert isinstance(error, WorkerLostError) and pod in str(error) and lost in str(error)
        until(lambda: news(f"The reserved worker {pod}"), "the news")
        gate.set()
        assert set(client.gather(client.map(address, range(10)))) == {kept}
        assert client.submit(address, client.scatter(1)).result() == kept
        model.do(model.controller.kill, pod_at(model, kept))
        assert "no worker left" in str(client.submit(address, "last").exception())


def test_drains_and_scale_pass_the_members_by(start):
    model = start(cpu=CPU, gpu=GPU | {"max": 3})
    client, other = model.connect(), model.connect()
    holder = Holder(model, client, 2, "gpu")
    addresses = holder.granted()
    other.cluster.scale(1)
    other.cluster.wait_for_workers(1, group="cpu")
    result = other.submit(on("gpu")(address))
    assert result.result() not in addresses
    client.cluster.scale(0, "gpu"), other.cluster.scale(0, "gpu")
    model.advance_until(lambda: len(model.pods("gpu")) == 2, "the third worker to go", step=100)
    assert list(other.who_has([result])[result.key]) == list(tasks.instances(other, "cpu"))
    model.advance(1000)
    assert set(tasks.instances(other, "gpu")) == set(addresses)
    holder.end()
    assert holder.error is None


def test_a_worker_with_another_jobs_actor_is_passed_over(start):
    model = start(cpu=CPU)
    client, other = model.connect(), model.connect()
    other.cluster.wait_for_workers(1)
    actor = other.submit(dict, actor=True)
    wait(actor)
    with client.cluster.reserve(1) as addresses:
        assert addresses[0] not in other.who_has([actor])[actor.key]


def test_an_asynchronous_client_in_an_on_block(start):
    model = start(cpu=CPU, gpu=GPU)

    async def job():
        async with model.connect(asynchronous=True) as client:
            with pytest.raises(ScaleError, match="async with"), client.cluster.reserve(1):
                pass
            with on(gpus=1):
                async with client.cluster.reserve(2) as addresses:
                    assert set(await client.gather(client.map(address, range(8)))) == set(addresses)
                    assert await client.submit(tasks.group) == "gpu"
            assert reservations(model) == []
            client.cluster._scheduler.version = 3
            with pytest.raises(ScaleError, match="earlier release"):
                async with client.cluster.reserve(1):
                    pass

    asyncio.run(job())


@by_value
def parent(gate):
    gate.wait()
    with worker_client() as inner:
        return set(inner.gather(inner.map(address, range(6), pure=False)))


def test_tasks_of_tasks_belong_to_their_job(start):
    model = start(cpu=CPU | {"max": 1}, gpu=GPU)
    client, other, gate = model.connect(), model.connect(), model.gate()
    foreign = other.submit(parent, gate)
    until(model.executing, "the task to start")
    holder = Holder(model, client, 1)
    until(lambda: model.do(lambda: model.agent._reservations.addresses), "the worker to be set aside")
    gate.set()
    # The awaited task needs the worker that was set aside.
    assert foreign.result(60) == set(holder.granted())
    holder.end()
    client.cluster.wait_for_workers(2, group="gpu")
    with client.cluster.reserve(1, "gpu") as addresses:
        assert client.submit(parent, gate).result() == set(addresses)


def test_the_backlog_beside_it_neither_throttles_it_nor_misses_its_fallback(start):
    model = start(cpu=CPU, gpu=GPU | {"max": 1})
    client, other = model.connect(), model.connect()

    def pipeline(length):
        return [dask.delayed(on("gpu")(len))(dask.delayed(on("cpu")(np.ones))(length)) for _ in range(12)]

    def states():
        return [(task.prefix.name, task.state) for task in model.scheduler.tasks.values()]

    waiting = pipeline(500_000)
    with client.cluster.reserve(1, "gpu"), ThreadPoolExecutor() as threads:
        backlog = other.compute(waiting)
        until(lambda: model.do(states).count(("len", "no-worker")) >= 3, "a backlog")
        assert client.submit(sum, client.compute(pipeline(5))).result(60) == 60
        flexible = threads.submit(other.submit, on("gpu", fallback="cpu")(tasks.group)).result()
        assert flexible.result(60) == "cpu"
        assert {one.status for one in backlog} == {"pending"}
    assert other.gather(backlog) == [500_000] * 12


def test_it_has_every_process_of_an_instance_and_ends_with_its_connection(start):
    model = start(cpu=CPU | {"max": 1})
    controller = model.controller
    controller.shapes["cpu"] = replace(controller.shapes["cpu"], processes=2)
    model.do(controller.publish)
    holder = Holder(model, client := model.connect(), 1)
    (pod,) = until(lambda: model.do(model.agent.registry.serving, "cpu"), "the first process")
    model.advance()
    assert holder.addresses is None

    second = Pod("cpu", pod.pod)
    model.do(lambda: controller.start_container(second) or setattr(second.worker, "name", "second"))
    assert set(holder.granted()) == {model.worker(pod.name).address, second.worker.address}

    waiting = model.connect().submit(address)
    model.do(model.scheduler.client_comms[client.id].comm.abort)
    assert waiting.result(60) in holder.addresses
    holder.end()
    assert "ended early" in str(holder.error)
    model.do(controller.close_container, second)


@by_value
def stamp(*_):
    began = time.monotonic()
    time.sleep(0.01)
    return get_worker().address, began


@pytest.mark.parametrize("group", ["cpu", "gpu"])
def test_no_task_of_a_backlog_starts_on_a_member(start, group):
    model = start(cpu=CPU | {"max": 3}, gpu=GPU | {"max": 3, "cpu": 2})
    client, other = model.connect(), model.connect()
    other.cluster.wait_for_workers(3, group=group)
    everywhere = list(tasks.instances(other, group))
    foreign = [
        *other.map(stamp if group == "cpu" else on("gpu")(stamp), range(150)),
        *other.map(stamp, range(150, 200), workers=[group, *everywhere]),
    ]
    wait(foreign[0])
    with client.cluster.reserve(2, group) as addresses:
        began = time.monotonic()
        foreign += other.map(stamp, range(200, 220), workers=everywhere)
        foreign += other.map(stamp, range(220, 250))
        own = client.map(stamp, range(30), pure=False)
        stamps = other.gather(foreign)
        assert {where for where, _ in client.gather(own)} == set(addresses)
    assert {where for where, when in stamps if when > began} == set(everywhere) - set(addresses)
