"""Groups grow with their work and with what clients request, and shrink after their idle timeout."""

import asyncio

import pytest

import daskstack
from daskstack.agent.plugin import REDEPLOY_SECONDS
from daskstack.protocol import rpc
from daskstack.protocol.client_scheduler import Scale
from daskstack.protocol.scheduler_controller import ScaleRequest
from daskstack.protocol.units import Trouble
from tests.inprocess.model import CPU, GPU, HIGHMEM, Model
from tests.support import tasks
from tests.support.tasks import wanted
from tests.support.waiting import until, until_equal


def test_a_group_grows_to_its_max_and_returns_to_zero_while_the_default_never_moves(start):
    model = start(cpu=CPU, highmem=HIGHMEM)
    client, gate = model.connect(), model.gate()
    futures = client.map(tasks.blocked, [gate] * 8, range(8), resources={"MEMORY": 70e9})
    until_equal(lambda: list(model.executing().values()), [1, 1])
    gate.set()
    assert len(set(client.gather(futures))) == 2
    del futures
    until(lambda: not model.scheduler.tasks, "the results to be released")
    model.advance(0)
    model.advance(59)
    # The clock has not run through an idle timeout, so these are the most that were ever wanted.
    assert wanted(client) == {"cpu": 0, "highmem": 2}
    model.advance(1)
    until(lambda: not model.pods("highmem"), "the pods to go")
    assert tasks.running(client) == {"cpu": 0, "highmem": 0}


def test_the_next_stage_starts_early_but_not_for_work_that_is_far_off(start):
    model = start(cpu=CPU, gpu=GPU)
    client, gate = model.connect(), model.gate()
    load = client.submit(tasks.blocked, gate)
    infer = client.submit(tasks.group, load, resources={"GPU": 1})
    until(lambda: model.pods("gpu"), "the GPU to be asked for ahead of its task")
    model.advance_until(
        lambda: not model.pods("gpu"), "the GPU to be let go, since the load drags on", step=60
    )
    gate.set()
    assert infer.result() == "gpu"


def test_a_group_that_gets_no_workers_has_its_fallback_do_the_work(start):
    model = start(cpu=CPU | {"fallback": "highmem"}, highmem=HIGHMEM)
    model.controller.unavailable["cpu"] = Trouble("fatal", "CrashLoopBackOff")
    client = model.connect()
    assert set(client.gather(client.map(tasks.group, range(20)))) == {"highmem"}


def test_a_wait_is_explained_and_ends_at_the_start_timeout(start, caplog):
    model = start(cpu=CPU | {"start_timeout": "10m"})
    model.controller.unavailable["cpu"] = Trouble("capacity", "Unschedulable", "0/3 nodes")
    future = model.connect().submit(abs, -1)
    until(lambda: model.pods("cpu"), "a pod")
    model.advance(599)
    news = "daskstack: cpu: 0 of 1 workers, 1 task waiting: waiting for a node, 599 s. Unschedulable: 0/3"
    until(lambda: news in caplog.text, "the news")
    assert future.status == "pending"
    model.advance(1)
    with pytest.raises(daskstack.WorkerStartError, match="within its start_timeout of 600 s"):
        future.result()
    until(lambda: not model.pods("cpu"), "the hopeless pod to go")
    model.advance(1)
    assert model.controller.demand.report.groups["cpu"].failed_starts == 1


def test_the_tasks_of_a_removed_group_fail_once_it_cannot_be_a_rename(start):
    model = start(cpu=CPU, gpu=GPU)
    model.controller.unavailable["gpu"] = None
    future = model.connect().submit(abs, -1, workers=["gpu"])
    until(lambda: model.pods("gpu"), "a pod")
    model.do(lambda: (model.controller.shapes.pop("gpu"), model.controller.publish()))
    model.advance(REDEPLOY_SECONDS)
    assert future.status == "pending"
    model.advance(1)
    with pytest.raises(daskstack.RoutingError, match="no group 'gpu'"):
        future.result()


def test_the_largest_request_wins_and_ends_with_its_client(start):
    model = start(cpu=CPU)
    modest = model.connect()
    modest.cluster.scale(1)
    with model.connect() as greedy:
        greedy.cluster.scale(2)
        assert wanted(modest)["cpu"] == 2
    until_equal(lambda: wanted(modest)["cpu"], 1)
    modest.cluster.scale(0)
    assert model.connect().submit(tasks.group).result() == "cpu"


def test_a_closed_handle_does_not_lift_another_clients_ceiling(start):
    model = start(cpu=CPU)
    idle, busy, gate = model.connect(), model.connect(), model.gate()
    idle.cluster.scale(1)
    idle.cluster.close()
    busy.cluster.scale(1)
    futures = busy.map(tasks.blocked, [gate] * 20, range(20))
    until(lambda: busy.cluster.groups()["cpu"]["demand"] > 1, "the work to call for more workers")
    assert wanted(busy)["cpu"] == 1 and len(futures) == 20


def test_a_timed_request_is_handed_to_the_controller_and_taken_up_by_the_next_scheduler(start):
    first = start(cpu=CPU)
    client = first.connect()
    client.sync(rpc.call, client.scheduler, Scale("shell", "cpu", 2, 2, seconds=3600))
    assert first.controller.demand.scale_requests == [ScaleRequest("shell", "cpu", 2, 2, first.now + 3600)]

    with Model({"cpu": CPU}, first.controller.demand.scale_requests) as second:
        second.advance(3599)
        assert (second.controller.demand.workers, second.controller.demand.idle) == ({"cpu": 2}, False)
        second.advance(1)
        until(lambda: not second.pods("cpu"), "the workers to go")
        assert second.controller.demand.scale_requests == []


def test_a_scheduler_is_idle_after_its_timeout_but_not_with_a_published_dataset(start):
    model = start(cpu=CPU)

    def leave_and_wait(client, seconds):
        client.close()
        until(lambda: client.id not in model.scheduler.clients, "the client to leave")
        model.advance(seconds)
        return model.controller.demand.idle

    client = model.connect()
    client.publish_dataset(kept=client.scatter("value"))
    assert not leave_and_wait(client, 3600)
    client = model.connect()
    assert client.get_dataset("kept").result() == "value"
    client.unpublish_dataset("kept")
    assert not leave_and_wait(client, 59)
    model.advance(1)
    assert model.controller.demand.idle


def test_the_cluster_handle_works_asynchronously(start):
    model = start(cpu=CPU, highmem=HIGHMEM, gpu=GPU)
    model.controller.unavailable["highmem"] = None

    async def use():
        async with model.connect(asynchronous=True) as client:
            cluster = client.cluster
            assert cluster.worker_info["gpu"]["gpus"] == 1
            with pytest.raises(daskstack.ScaleError, match="takes 5 workers, and the max of 'cpu' is 4"):
                cluster.scale(cores=4.5)
            with pytest.raises(TimeoutError, match="has 0 of 1 workers: starting"):
                await cluster.wait_for_workers(1, group="highmem", timeout=0)
            del model.controller.unavailable["highmem"]
            cluster.scale(gpus=1)  # not awaited, as Dask allows
            await cluster.adapt(worker_type="cpu", minimum_memory="1 GB", maximum=1)
            await cluster.wait_for_workers(1, group="gpu")
            await client.wait_for_workers(2)
            assert (await cluster.groups())["cpu"]["wanted"] == 1
            assert "cpu (default)" in cluster._repr_html_()
            assert client.dashboard_link.startswith("http://127.0.0.1:")

    asyncio.run(use())


def test_a_step_that_raises_is_logged_and_scaling_goes_on(start, monkeypatch, caplog):
    model, failures = start(cpu=CPU), [RuntimeError("a bug")]
    tell = model.controller.tell

    async def failing_once(demand):
        if failures:
            raise failures.pop()
        await tell(demand)

    monkeypatch.setattr(model.controller, "tell", failing_once)
    assert model.connect().submit(tasks.group).result() == "cpu"
    assert "The scaling loop failed; restarting it" in caplog.text and "a bug" in caplog.text


def test_a_model_gets_no_more_workers_than_a_scheduler_is_tested_with(start):
    model = start(cpu=CPU | {"max": 5000}, highmem=HIGHMEM | {"max": 1500})
    model.controller.unavailable |= {"cpu": None, "highmem": None}
    client = model.connect()
    with pytest.raises(daskstack.ScaleError, match="takes 2,001 Dask workers, and a model may have 2,000"):
        client.cluster.scale(2001)
    client.cluster.scale(1500, group="highmem")
    client.cluster.scale(1500)
    assert wanted(client) == {"cpu": 500, "highmem": 1500}
    with pytest.raises(daskstack.WorkerStartError, match="may have 2,000 Dask workers in all its groups"):
        client.cluster.wait_for_workers(1500, group="cpu")
