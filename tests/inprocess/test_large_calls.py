"""Large values and many calls: what a scheduler holds of them is bounded."""

import asyncio
import concurrent.futures
import threading

import numpy as np
import pytest

from daskstack import PayloadError, RemoteError
from daskstack.agent.by_name import caller
from daskstack.protocol import transfers
from daskstack.runtime.by_name import lanes, session
from tests.inprocess import called
from tests.inprocess.called import name
from tests.inprocess.model import CPU, Model
from tests.support.waiting import until, until_equal

SECONDS = 60
MB = 2**20


@pytest.fixture(scope="module")
def model():
    with Model({"cpu": CPU | {"max": 1, "cpu": 2}}) as model:
        yield model


@pytest.fixture
def handle(model):
    with called.handle(model) as handle:
        yield handle


@pytest.fixture
def gate():
    with called.gate() as gate:
        yield gate


def argument_bytes(model):
    """Of each of the scheduler's tasks."""

    def count():
        specs = (task.run_spec.args for task in model.scheduler.tasks.values())
        return [sum(len(one) for one in spec if isinstance(one, bytes)) for spec in specs]

    return model.do(count)


def test_arguments_wait_in_the_driver_while_there_is_no_worker(start, monkeypatch):
    monkeypatch.setattr(session, "SCHEDULER_BYTES", 100_000)
    model = start(cpu=CPU | {"max": 1})
    model.controller.unavailable["cpu"] = None
    sizes, buffer = [2 * MB] * 3 + [20_000] * 30, np.zeros(2 * MB, "u1")

    def refilled():
        for size in sizes:
            buffer[:] += 1
            yield buffer[:size]

    with called.handle(model) as handle:
        futures = handle.map("numpy:sum", refilled())
        until(lambda: len(argument_bytes(model)) == len(sizes), "every call to be a task")
        assert 80_000 < sum(argument_bytes(model)) <= 100_000
        del model.controller.unavailable["cpu"]
        assert [one.result(SECONDS) for one in futures] == [n * size for n, size in enumerate(sizes, 1)]
        # The budget is whole again.
        ref = handle.defer("builtins:len", bytes(30_000)).wait(SECONDS)
        until_equal(lambda: [size // 1000 for size in argument_bytes(model)], [30])
        assert ref.result(SECONDS) == 30_000


def test_a_reader_that_stalls_holds_up_its_sender_and_no_other_call(model, handle, monkeypatch):
    fill, loop, relayed = transfers._fill, model._loop, []
    is_stalled, goes_on = threading.Event(), threading.Event()

    async def counted(comm, chunk):
        if asyncio.get_running_loop() is loop:
            relayed.append(len(chunk))
        elif not goes_on.is_set():
            is_stalled.set()
            await asyncio.to_thread(goes_on.wait)
        await fill(comm, chunk)

    monkeypatch.setattr(transfers, "_fill", counted)
    large = handle.submit("numpy:arange", 16 * MB)
    try:
        assert is_stalled.wait(SECONDS)
        # Each takes several turns of the scheduler's loop, and the relay moves a chunk in each while it can.
        assert [handle.submit("builtins:abs", -n).result(SECONDS) for n in range(50)] == list(range(50))
        # The rest is what the sockets' own buffers can hold.
        assert max(relayed) == transfers.CHUNK_BYTES and sum(relayed) < 48 * MB
    finally:
        goes_on.set()
    assert large.result(SECONDS).sum() == 8 * MB * (16 * MB - 1) and sum(relayed) > 128 * MB


def test_results_that_a_caller_has_no_room_for_wait_on_their_worker(handle, monkeypatch):
    monkeypatch.setattr(caller, "UNREAD_BYTES", 0)
    download, downloads = lanes.Lanes.download, []
    monkeypatch.setattr(lanes.Lanes, "download", lambda *given: downloads.append(1) or download(*given))
    assert [one.result(SECONDS) for one in handle.map("operator:neg", range(20))] == [-n for n in range(20)]
    assert len(downloads) == 20


def test_an_upload_that_breaks_is_sent_again(handle, monkeypatch):
    write, breaks = transfers.write, []

    async def break_once(comm, pieces):
        monkeypatch.setattr(transfers, "write", write)
        await write(comm, [pieces[0][:MB]])
        breaks.append(comm.abort())

    monkeypatch.setattr(transfers, "write", break_once)
    sent = np.arange(MB).reshape(1024, -1).T
    np.testing.assert_array_equal(handle.submit("numpy:transpose", sent).result(SECONDS), sent.T)
    assert breaks


def test_a_map_has_no_more_tasks_than_its_window(model, handle, gate):
    futures = handle.map(name(called.after), [gate.name] * 30, range(30), window=1)
    until(model.executing, "the first call to start")
    assert futures[5].cancel() and handle.submit("builtins:abs", -1).result(SECONDS) == 1
    until_equal(lambda: len(argument_bytes(model)), 1)
    gate.set()
    assert not concurrent.futures.wait(futures, SECONDS).not_done
    assert [one.result() for one in futures if not one.cancelled()] == [n for n in range(30) if n != 5]


def test_a_function_that_takes_window_still_gets_it(model, handle, gate):
    for window in (7, "7D", 0):
        assert handle.map(name(called.rolling), [1], window=window)[0].result(SECONDS) == [1, window]
    with called.gate() as opened:
        opened.set()
        handle.map(name(called.rolling_after), [opened.name, *[gate.name] * 5], window=1)
        until_equal(lambda: len(argument_bytes(model)), 5)
    gate.set()
    with pytest.raises(RemoteError, match="window=0 is not a number of calls"):
        handle.map("builtins:abs", [1], window=0)[0].result(SECONDS)


def test_a_map_that_is_refused_leaves_no_call(model, handle, gate):
    with pytest.raises(PayloadError):
        handle.map(name(called.after), [gate.name] * 2, [1, object()])
    assert handle.submit("builtins:abs", -1).result(SECONDS) == 1
    until_equal(lambda: argument_bytes(model), [])


@pytest.mark.parametrize(("calls", "workers"), [(3, 1), (3000, 3)])
def test_the_calls_behind_a_window_grow_the_group_as_far_as_the_window_can_use(start, gate, calls, workers):
    model, function = start(cpu=CPU | {"max": 8}), name(called.after)
    model.do(lambda: [model.agent._load.timings.finished(function, 0.1) for _ in range(600)])
    model.controller.unavailable["cpu"] = None
    with called.handle(model) as handle:
        handle.map(function, [gate.name] * calls, range(calls), window=3)
        until(lambda: len(argument_bytes(model)) == 3, "the window to fill")
        until_equal(lambda: model.advance() or len(model.pods("cpu")), workers)
    until(lambda: not +model.agent._load.held_back, "the caller's backlog to go with it")
