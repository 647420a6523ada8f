"""What takes real processes: pickles between them, signals, crashes and restarts."""

import os
import signal
import socket
import time

import dask
import dask.array as da
import psutil
import pytest
from distributed import Event, wait, worker_client
from distributed.client import FutureCancelledError
from distributed.comm import get_address_host_port

import daskstack
from daskstack import on
from daskstack.agent.instances.health import SILENCE_SECONDS
from tests.support import tasks
from tests.support.dask_config import NO_SAMPLING
from tests.support.tasks import scale_and_wait, wanted
from tests.support.waiting import until, until_equal

BROKEN = {"worker_args": ["--worker-class", "no_such_module.Worker"]}
GROUPS = {
    "cpu": {"memory": "2Gi", "max": 4, "idle_timeout": "10m"},
    "highmem": {"cpu": 4, "memory": "100Gi", "max": 2, "idle_timeout": "10m"},
    "gpu": {"memory": "128Gi", "gpus": 1, "max": 2, "idle_timeout": "10m"},
}
MODELS = {
    "plain": {"groups": {"cpu": {"max": 50}, "highmem": {}, "gpu": {}}},
    "broken": {"groups": {"cpu": {"memory": "400Mi"}, "gpu": BROKEN}},
    "crowded": {"groups": ["cpu"]},
    "dead": {
        "groups": ["cpu"],
        "scheduler": {"dask_config": {"distributed.scheduler.preload": ["no_such_module"]}},
    },
}


@pytest.fixture(scope="module")
def stack(module_workspace):
    # The key that once turned daskstack's hooks off is still accepted.
    dask_config = NO_SAMPLING | {"daskstack.private-hooks": False}
    settings = {"scheduler": {"idle_timeout": "0.5s"}, "dask_config": dask_config}
    module_workspace.up(settings | {"groups": GROUPS, "models": MODELS})
    return module_workspace


@pytest.fixture(scope="module")
def client(stack):
    """Keeps `plain` awake, so that its tests share their workers."""
    with stack.connect("plain") as client:
        yield client


def scale_to(client, count, group="cpu"):
    scale_and_wait(client, count, group)
    until(lambda: len(tasks.instances(client, group)) == count, "the other workers to go")


def test_each_stage_of_the_readme_pipeline_starts_and_runs_on_its_own_group(client):
    def load(name):
        return [daskstack.current_group()]

    def process(trail):
        return [*trail, daskstack.current_group()]

    def aggregate(trails):
        return {(*trail, daskstack.current_group()) for trail in trails}

    assert tasks.running(client) == {"cpu": 0, "highmem": 0, "gpu": 0}
    data = [client.submit(load, fn) for fn in "abcdef"]
    processed = [client.submit(process, d, resources={"GPU": 1}) for d in data]
    final = client.submit(aggregate, processed, resources={"MEMORY": 70e9})
    assert final.result() == {("cpu", "gpu", "highmem")}
    # With every group running, plain tasks and the children of GPU tasks still keep to the default.
    assert set(client.gather(client.map(tasks.group, [*processed, *range(60)]))) == {"cpu"}
    assert client.submit(tasks.group, resources={"MEMORY": 1e9}).result() == "cpu"
    assert client.submit(tasks.group, "only fits a GPU worker", resources={"MEMORY": 120e9}).result() == "gpu"


def test_tasks_submitted_from_tasks_are_routed(client):
    def orchestrate(infer):
        with worker_client() as inner:
            with on("highmem"):
                scored = inner.submit(daskstack.current_group)
            return daskstack.current_group(), inner.submit(infer).result(), scored.result()

    infer = on("gpu")(lambda: daskstack.current_group())
    assert client.submit(orchestrate, infer).result() == ("cpu", "gpu", "highmem")


def test_marks_survive_fusion_and_the_way_to_another_process(client):
    def step(block):
        return block * 10 + {"cpu": 1, "gpu": 2, "highmem": 3}.get(daskstack.current_group(), 0)

    array = (
        da.zeros(8, chunks=2, dtype=int).map_blocks(on(gpus=1)(step), dtype=int).map_blocks(step, dtype=int)
    )
    with on("highmem"):
        array = array.map_blocks(step, dtype=int)
    with dask.annotate(workers=["gpu"]):
        array = array.map_blocks(step, dtype=int)
    assert set(client.compute(array).result()) == {2132}


def test_thousands_of_tiny_tasks_start_few_workers(client):
    futures = client.map(time.sleep, [0.001] * 2_000, pure=False)
    wait(futures)
    # The idle window is long, so this is the most that were ever wanted.
    assert wanted(client)["cpu"] <= 10


def test_sigterm_saves_scattered_data_and_blames_no_task(client):
    for group in ("gpu", "highmem"):
        scale_to(client, 0, group)
    scale_to(client, 1)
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


def test_a_task_that_holds_the_gil_is_not_taken_for_lost(client, tmp_path):
    def hold_the_gil(path):
        import ctypes

        ctypes.PyDLL(None).open(bytes(path), os.O_RDONLY)  # returns when the test opens the other end
        return os.getpid()

    def longest_silence(dask_scheduler):
        return max(time.time() - worker.last_seen for worker in dask_scheduler.workers.values())

    scale_to(client, 1)
    os.mkfifo(pipe := tmp_path / "pipe")
    pid, future = client.submit(os.getpid, pure=False).result(), client.submit(hold_the_gil, pipe)
    until(
        lambda: client.run_on_scheduler(longest_silence) > SILENCE_SECONDS + 1,
        "the silence to look like a loss",
    )
    os.close(os.open(pipe, os.O_WRONLY))
    assert future.result() == pid


def test_workers_that_crash_fail_their_tasks_with_their_last_lines(stack):
    with stack.connect("broken") as client:
        doomed = client.submit(tasks.group, resources={"GPU": 1})
        with pytest.raises(daskstack.WorkerStartError, match=r"(?s)'gpu' cannot start.*no_such_module"):
            client.submit(str, doomed).result()
        with pytest.raises(daskstack.WorkerStartError, match="no_such_module"):
            client.cluster.wait_for_workers(1, group="gpu")
        assert client.submit(tasks.group, "unharmed").result() == "cpu"
        until(lambda: tasks.metrics(stack)['failed_starts_total{model="broken",group="gpu"}'], "its count")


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
        stack.connect("broken") as client,
        pytest.raises(daskstack.OutOfMemoryError, match="limit is 400.00 MiB"),
    ):
        client.submit(glutton).result()
    assert "ran out of memory" in caplog.text
    figures = tasks.metrics(stack)
    assert figures['oom_kills_total{model="broken",group="cpu"}'] >= 1
    assert figures["certificate_expiry_timestamp_seconds"] == int(
        stack.outputs["daskstack"]["tls"]["expires"]
    )


def test_the_shells_scale_outlasts_a_scheduler_and_holds_until_it_is_ended(stack):
    def workers():
        return tasks.status(stack)["broken"]["groups"]["cpu"]["wanted"]

    assert "broken/cpu is held at 1 worker until" in stack.cli("scale", "dev", "broken", 1).stdout
    (scheduler,) = stack.processes("broken-scheduler")
    scheduler.kill()
    scheduler.wait(60)
    # Without the request, the new scheduler would allow the declared range.
    with (
        stack.connect("broken") as client,
        pytest.raises(daskstack.WorkerStartError, match="held at 1 workers at most"),
    ):
        client.cluster.wait_for_workers(2, group="cpu")
    assert workers() == 1
    stack.cli("scale", "dev", "broken", 1, "--for", "1s")
    until_equal(workers, 0)


def test_an_unused_model_sleeps_and_wakes_again(stack):
    until_equal(lambda: tasks.status(stack)["broken"]["state"], "asleep")
    until(lambda: not stack.processes("broken"), "the model's processes to end")
    with stack.connect("broken") as client:
        assert client.submit(abs, -1).result() == 1


def test_a_killed_worker_and_a_killed_scheduler_come_back(client):
    for group in ("gpu", "highmem"):
        scale_to(client, 0, group)
    scale_to(client, 1)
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


def test_work_goes_on_while_the_controller_is_down_and_it_comes_back(stack, client):
    keeper, controller = sorted(
        (one for one in stack.processes() if {"keeper", "controller"} & set(one.cmdline())),
        key=lambda one: "keeper" not in one.cmdline(),
    )
    scale_to(client, 0, "gpu")
    client.cluster.adapt("gpu")
    worker = client.submit(os.getpid, pure=False).result()
    keeper.suspend()
    try:
        controller.kill()
        with stack.connect("plain") as second:
            assert second.submit(os.getpid, pure=False).result() == worker
        needs_scaling = client.submit(tasks.group, resources={"GPU": 1}, pure=False)
        until(lambda: "controller" in client.cluster.groups()["gpu"]["reason"], "the wait to be explained")
    finally:
        keeper.resume()
    assert needs_scaling.result() == "gpu"
    assert client.submit(os.getpid, pure=False).result() == worker
