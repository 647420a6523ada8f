"""Groups grow and shrink on real Dask processes. Each test has a model of its own."""

import asyncio
import logging
import os
import signal
import socket
import time

import psutil
import pytest
from distributed import Event, wait
from distributed.client import FutureCancelledError
from distributed.comm import get_address_host_port

import daskstack
from tests.support import tasks
from tests.support.waiting import until, until_equal

QUICK = {"idle_timeout": "0.5s"}
BROKEN = {"worker_args": ["--worker-class", "no_such_module.Worker"]}
GROUPS = {
    "cpu": {"memory": "2Gi", "max": 4, "idle_timeout": "10m"},
    "highmem": {"cpu": 4, "memory": "100Gi", "max": 2, "idle_timeout": "10m"},
    "gpu": {"memory": "128Gi", "gpus": 1, "max": 2, "idle_timeout": "10m"},
}
MODELS = {
    "pipeline": {},
    "s1": {"groups": {"cpu": {}, "highmem": QUICK}},
    "tiny": {"groups": {"cpu": {"max": 50}}},
    "stages": {"groups": {"cpu": {}, "gpu": QUICK}},
    "handover": {"groups": {"cpu": {}, "gpu": QUICK}},
    "crashing": {"groups": {"cpu": {}, "gpu": BROKEN, "highmem": BROKEN | {"fallback": "gpu"}}},
    "spot": {"groups": {"cpu": BROKEN | {"fallback": "highmem"}, "highmem": {}}},
    "notice": {"groups": {"cpu": {"max": 1}}},
    "small": {"groups": {"cpu": {"memory": "400Mi"}}},
    "crowded": {"groups": ["cpu"]},
    "sleepy": {"groups": ["cpu"], "scheduler": {"idle_timeout": "0.5s"}},
    "dead": {
        "groups": ["cpu"],
        "scheduler": {"dask_config": {"distributed.scheduler.preload": ["no_such_module"]}},
    },
    **{name: {} for name in ("s2", "s3", "s6", "s9", "undo", "jobs", "handle", "shell", "heal", "away")},
}


@pytest.fixture(scope="module")
def stack(module_workspace):
    sleepy = {"idle_timeout": "1s"}  # so that finished tests' workers do not pile up
    module_workspace.up({"scheduler": sleepy, "groups": GROUPS, "models": MODELS})
    return module_workspace


def wanted(client):
    return {name: state["wanted"] for name, state in client.cluster.groups().items()}


def scale_and_wait(client, count, group="cpu"):
    client.cluster.scale(count, group=group)
    client.cluster.wait_for_workers(count, group=group, timeout=120)


def test_each_stage_of_the_readme_pipeline_starts_and_runs_on_its_own_group(stack):
    def load(name):
        return [daskstack.current_group()]

    def process(trail):
        return [*trail, daskstack.current_group()]

    def aggregate(trails):
        return {(*trail, daskstack.current_group()) for trail in trails}

    with stack.connect("pipeline") as client:
        assert tasks.running(client) == {"cpu": 0, "highmem": 0, "gpu": 0}
        data = [client.submit(load, fn) for fn in "abcdef"]
        processed = [client.submit(process, d, resources={"GPU": 1}) for d in data]
        final = client.submit(aggregate, processed, resources={"MEMORY": 70e9})
        assert final.result() == {("cpu", "gpu", "highmem")}
        # With every group running, plain tasks and the children of GPU tasks still keep to the default.
        assert set(client.gather(client.map(tasks.group, [*processed, *range(60)]))) == {"cpu"}
        assert client.submit(tasks.group, resources={"MEMORY": 1e9}).result() == "cpu"
        assert (
            client.submit(tasks.group, "only fits a GPU worker", resources={"MEMORY": 120e9}).result()
            == "gpu"
        )


def test_s1_a_group_grows_to_its_max_and_returns_to_zero_while_the_default_never_moves(stack):
    with stack.connect("s1") as client:
        gate, most_cpu = Event(), 0
        futures = client.map(tasks.blocked, [gate] * 8, range(8), resources={"MEMORY": 70e9})

        def highmem_at_work():
            nonlocal most_cpu
            most_cpu = max(most_cpu, wanted(client)["cpu"])
            return sum(map(bool, client.processing().values()))

        until_equal(highmem_at_work, 2)
        gate.set()
        assert len(set(client.gather(futures))) == 2
        del futures
        until_equal(lambda: tasks.running(client), {"cpu": 0, "highmem": 0})
        assert most_cpu == 0
        until(lambda: not stack.processes("s1-highmem"), "the workers' processes to end")


def test_ten_thousand_tiny_tasks_start_few_workers(stack):
    with stack.connect("tiny") as client:
        futures = client.map(time.sleep, [0.001] * 10_000, pure=False)
        wait(futures)
        # The idle window is long, so this is the most that were ever wanted.
        assert wanted(client)["cpu"] <= 10


def test_the_next_stage_starts_early_but_not_for_work_that_is_far_off(stack):
    with stack.connect("stages") as client:
        gate = Event()
        load = client.submit(tasks.blocked, gate)
        infer = client.submit(tasks.group, load, resources={"GPU": 1})
        until(lambda: wanted(client)["gpu"] == 1, "the GPU to be asked for ahead of its task")
        until(lambda: wanted(client)["gpu"] == 0, "the GPU to be let go, since the load drags on")
        gate.set()
        assert infer.result() == "gpu"


def test_s2_shrinking_one_group_leaves_the_other_alone(stack):
    with stack.connect("s2") as client:
        client.cluster.scale(2, group="highmem")
        scale_and_wait(client, 4)
        client.cluster.wait_for_workers(2, group="highmem")
        highmem = tasks.instances(client, "highmem")
        values = client.scatter(list(range(40)))
        client.cluster.scale(1)
        until(lambda: len(tasks.instances(client, "cpu")) == 1, "three workers to go")
        assert tasks.instances(client, "highmem") == highmem
        assert client.gather(values) == list(range(40))
        assert not any(client.has_what()[address] for address in highmem)


def test_s3_the_last_holder_stays_and_says_why(stack, caplog):
    with stack.connect("s3") as client, caplog.at_level(logging.WARNING, "daskstack"):
        scale_and_wait(client, 4)
        values = client.scatter(list(range(600)))
        assert sum(map(bool, client.has_what().values())) == 4
        client.cluster.scale(1)
        until(lambda: len(tasks.instances(client, "cpu")) == 1, "one worker to be left")
        client.cluster.scale(0)
        until(lambda: "of results are still wanted" in caplog.text, "the caller to be told")
        assert client.gather(values) == list(range(600))
        del values
        until(lambda: not tasks.instances(client, "cpu"), "the last worker to go with its results")


def test_an_idle_gpu_worker_hands_its_result_to_a_cheaper_worker_and_goes(stack):
    with stack.connect("handover") as client:
        result = client.submit(lambda: os.urandom(16), resources={"GPU": 1})
        first = result.result()
        until_equal(
            lambda: (tasks.running(client), tasks.instances(client, "gpu")), ({"cpu": 1, "gpu": 0}, {})
        )
        assert result.result() == first  # a recomputed one would differ


def test_a_drain_lets_the_running_task_finish_and_new_demand_cancels_it(stack):
    with stack.connect("undo") as client:
        scale_and_wait(client, 2)
        before, gate = tasks.instances(client, "cpu"), Event()
        futures = client.map(tasks.blocked, [gate] * 2, range(2))
        until(
            lambda: (
                client.run(lambda dask_worker: len(dask_worker.state.executing)) == dict.fromkeys(before, 1)
            ),
            "both",
        )
        client.cluster.scale(1)
        until_equal(lambda: client.cluster.groups()["cpu"]["draining"], 1)
        client.cluster.scale(2)
        until_equal(lambda: tasks.running(client)["cpu"], 2)
        gate.set()
        assert len(set(client.gather(futures))) == 2
        assert tasks.instances(client, "cpu") == before


def test_s6_sigterm_saves_scattered_data_and_blames_no_task(stack):
    with stack.connect("s6") as client:
        scale_and_wait(client, 1)
        value, gate = client.scatter("irreplaceable"), Event()
        backlog = client.map(tasks.blocked, [gate] * 20, range(20), resources={"MEMORY": 1})
        # More often than Dask lets a task lose its worker.
        for _ in range(4):
            (address,) = client.who_has([value])[value.key]
            process = psutil.Process(client.run(os.getpid, workers=[address])[address])
            process.send_signal(signal.SIGTERM)
            until(lambda: set(client.who_has([value])[value.key]) - {address}, "the value to be copied")  # noqa: B023
            gate.set()
            process.wait(60)
        assert value.result() == "irreplaceable"
        assert len(client.gather(backlog)) == 20
        assert (
            client.run_on_scheduler(
                lambda dask_scheduler: sum(t.suspicious for t in dask_scheduler.tasks.values())
            )
            == 0
        )


def test_on_short_notice_what_cannot_be_recomputed_moves_first(stack):
    def record_arrivals(dask_scheduler):
        add_replica, dask_scheduler.arrivals = dask_scheduler.add_replica, []
        dask_scheduler.add_replica = lambda task, worker: (
            dask_scheduler.arrivals.append(task.key),
            add_replica(task, worker),
        )

    with stack.connect("notice") as client:
        computed = client.map(bytes, range(10**6, 10**6 + 20))
        wait(computed)
        scattered = client.scatter(["a", "b"])
        client.run_on_scheduler(record_arrivals)
        process = psutil.Process(client.submit(os.getpid).result())
        process.send_signal(signal.SIGTERM)
        process.wait(60)
        kept = {future.key for future in (*computed, *scattered)}
        arrivals = [
            key
            for key in client.run_on_scheduler(lambda dask_scheduler: dask_scheduler.arrivals)
            if key in kept
        ]
        assert set(arrivals[:2]) == {future.key for future in scattered} and set(arrivals) == kept


def test_s9_a_task_that_holds_the_gil_finishes(stack):
    def hold_the_gil():
        import ctypes

        ctypes.PyDLL(None).sleep(4)
        return os.getpid()

    with stack.connect("s9") as client:
        pid = client.submit(os.getpid).result()
        assert client.submit(hold_the_gil).result() == pid


def test_s8_workers_that_crash_fail_their_tasks_with_their_last_lines(stack):
    with stack.connect("crashing") as client:
        doomed = client.submit(tasks.group, resources={"GPU": 1})
        with pytest.raises(daskstack.WorkerStartError, match=r"(?s)'gpu' cannot start.*no_such_module"):
            client.submit(str, doomed).result()
        with pytest.raises(daskstack.WorkerStartError, match="no_such_module"):
            client.cluster.wait_for_workers(1, group="gpu")
        assert client.submit(tasks.group, "unharmed").result() == "cpu"


def test_a_group_that_gets_no_workers_is_stood_in_for(stack):
    with stack.connect("spot") as client:
        assert set(client.gather(client.map(tasks.group, range(20)))) == {"highmem"}


def test_a_scheduler_that_cannot_start_says_why(stack):
    with pytest.raises(daskstack.ConnectError, match=r"(?s)'dead' cannot start.*no_such_module"):
        stack.connect("dead")


def test_a_scheduler_whose_port_another_program_took_says_so(stack):
    host, port = get_address_host_port(stack.outputs["daskstack"]["models"]["crowded"]["address"])
    with socket.create_server((host, port)), pytest.raises(daskstack.ConnectError, match="already in use"):
        stack.connect("crowded")


def test_an_out_of_memory_kill_is_reported_with_the_limit(stack, caplog):
    def glutton():
        hoard = b"x" * (500 * 2**20)
        time.sleep(60)
        return len(hoard)

    with (
        stack.connect("small") as client,
        pytest.raises(daskstack.OutOfMemoryError, match="limit is 400.00 MiB"),
    ):
        client.submit(glutton).result()
    assert "ran out of memory" in caplog.text


def test_a_model_sleeps_when_unused_but_not_on_a_published_dataset(stack):
    def state():
        return tasks.status(stack)["sleepy"]["state"]

    with stack.connect("sleepy") as client:
        client.publish_dataset(kept=client.scatter("value"))
    with stack.connect("s9"):
        pass
    until(lambda: tasks.status(stack)["s9"]["state"] == "asleep", "a model with a longer timeout to sleep")
    assert state() == "awake"
    with stack.connect("sleepy") as client:
        assert client.get_dataset("kept").result() == "value"
        client.unpublish_dataset("kept")
    until_equal(state, "asleep")
    until(lambda: not stack.processes("sleepy"), "the model's processes to end")
    with stack.connect("sleepy") as client:
        assert client.submit(abs, -1).result() == 1


def test_the_largest_ask_wins_and_ends_with_its_job(stack):
    with stack.connect("jobs") as modest:
        modest.cluster.scale(1)
        with stack.connect("jobs") as greedy:
            greedy.cluster.scale(2)
            assert wanted(modest)["cpu"] == 2
        until_equal(lambda: wanted(modest)["cpu"], 1)
        modest.cluster.scale(0)
        with stack.connect("jobs") as silent:
            assert silent.submit(tasks.group).result() == "cpu"


def test_the_cluster_handle_works_asynchronously(stack):
    async def use():
        async with stack.connect("handle", asynchronous=True) as client:
            cluster = client.cluster
            assert cluster.worker_info["gpu"]["gpus"] == 1
            with pytest.raises(daskstack.ScaleError, match="takes 5 workers, and the max of 'cpu' is 4"):
                cluster.scale(cores=4.5)
            with pytest.raises(TimeoutError, match="has 0 of 1 workers: starting"):
                await cluster.wait_for_workers(1, group="highmem", timeout=0)
            cluster.scale(gpus=1)  # not awaited, as Dask allows
            await cluster.adapt(worker_type="cpu", minimum_memory="1 GB", maximum=1)
            await cluster.wait_for_workers(1, group="gpu")
            await client.wait_for_workers(2)
            assert (await cluster.groups())["cpu"]["wanted"] == 1
            assert "cpu (default)" in cluster._repr_html_()
            assert client.dashboard_link.startswith("http://127.0.0.1:")

    asyncio.run(use())


def test_the_shells_scale_holds_until_it_is_ended(stack):
    def workers():
        return tasks.status(stack)["shell"]["groups"]["gpu"]["running"]

    assert (
        "shell/gpu is held at 1 worker until"
        in stack.cli("scale", "dev", "shell", 1, "--group", "gpu").stdout
    )
    until_equal(workers, 1)
    stack.cli("scale", "dev", "shell", 1, "--group", "gpu", "--for", "1s")
    until_equal(workers, 0)


def test_a_killed_worker_and_a_killed_scheduler_come_back(stack):
    with stack.connect("heal") as client:
        scale_and_wait(client, 1)
        os.kill(client.submit(os.getpid, pure=False).result(), signal.SIGKILL)
        until(lambda: client.submit(os.getpid, pure=False).exception() is None, "a new worker")
        for fate in (signal.SIGKILL, signal.SIGTERM):
            worker = client.submit(os.getpid, pure=False).result()
            lost = client.submit(tasks.blocked, Event(), pure=False)
            os.kill(client.run_on_scheduler(os.getpid), fate)
            with pytest.raises(FutureCancelledError, match="scheduler-connection-lost"):
                lost.result()
            until_equal(lambda: client.status, "running")
            assert client.submit(os.getpid, pure=False).result() == worker  # it rejoined in place


def test_work_goes_on_while_the_controller_is_down_and_it_comes_back(stack):
    keeper, controller = sorted(
        (one for one in stack.processes() if {"keeper", "controller"} & set(one.cmdline())),
        key=lambda one: "keeper" not in one.cmdline(),
    )
    with stack.connect("away") as client:
        worker = client.submit(os.getpid).result()
        keeper.suspend()
        try:
            controller.kill()
            with stack.connect("away") as second:
                assert second.submit(os.getpid, pure=False).result() == worker
            needs_scaling = client.submit(tasks.group, resources={"GPU": 1})
            until(
                lambda: "controller" in client.cluster.groups()["gpu"]["reason"], "the wait to be explained"
            )
        finally:
            keeper.resume()
        assert needs_scaling.result() == "gpu"
        assert client.submit(os.getpid, pure=False).result() == worker
