"""What tasks print reaches the job that owns them, and no other."""

import sys
import warnings

import dask
import distributed
import pytest
from distributed import worker_client

import daskstack
from daskstack.agent.jobs import capture
from daskstack.protocol.jobs import OUTPUT_TOPIC
from tests.inprocess.model import CPU, GPU
from tests.support.waiting import until


@pytest.fixture
def model(start):
    return start(cpu=CPU, gpu=GPU)


@pytest.fixture
def capturing(monkeypatch):
    """To be called in the test, since pytest replaces the streams after its fixtures."""

    def begin():
        for owner, name in ((sys, "stdout"), (sys, "stderr"), (warnings, "showwarning")):
            monkeypatch.setattr(owner, name, getattr(owner, name))
        capture.install()

    return begin


def listen(client):
    """The lines that a client is sent from now on."""
    lines = []
    client.subscribe_topic(OUTPUT_TOPIC, lambda event: lines.extend(text for _, text in event[1]["lines"]))
    return lines


def shown(text):
    return [line for line in text.splitlines() if line.startswith(("[cpu]", "[gpu]"))]


def warn():
    warnings.warn("stale data", stacklevel=1)


def test_lines_are_shown_with_their_group_before_the_result_and_stay_in_the_log(model, capturing, capsys):
    @daskstack.on("gpu")
    def talk():
        print("epoch", 1)
        print("10%\r50%\r100%\n\x1b[2J", file=sys.stderr)
        print("no end", end="")

    capturing()
    model.connect().submit(talk).result()
    out, err = capsys.readouterr()
    assert out == "epoch 1\nno end[gpu] epoch 1\n[gpu] no end\n"
    assert shown(err) == ["[gpu] 100%", r"[gpu] \x1b[2J"]
    assert not model.do(model.scheduler.get_events, OUTPUT_TOPIC)


def test_a_job_gets_only_its_own_lines_and_those_of_its_tasks_tasks(model, capturing):
    def parent():
        with worker_client() as inner:
            inner.submit(print, "child").result()

    capturing()
    mine, other = model.connect(), model.connect()
    my_lines, other_lines = listen(mine), listen(other)
    mine.submit(parent).result()
    other.submit(print, "other").result()
    mine.submit(print, "mine").result()
    assert (my_lines, other_lines) == (["child", "mine"], ["other"])


def test_a_running_task_is_heard_by_every_job_that_submitted_it(model, capturing):
    def talk(begin, end):
        begin.wait()
        print("working")
        end.wait()

    capturing()
    clients, gates = [model.connect(), model.connect()], [model.gate(), model.gate()]
    heard = list(map(listen, clients))
    futures = [client.submit(talk, *gates, key="shared") for client in clients]
    until(lambda: model.executing() and len(model.scheduler.tasks["shared"].who_wants) == 2, "both")
    gates[0].set()
    until(lambda: heard == [["working"], ["working"]], "the line")
    assert not any(future.done() for future in futures)


@pytest.mark.filterwarnings("default")
def test_each_job_gets_a_warning_once(model, capturing):
    capturing()
    for _ in range(2):
        with model.connect() as client:
            lines = listen(client)
            for _ in range(2):
                client.submit(warn, pure=False).result()
        assert [line.partition(": ")[2] for line in lines] == ["UserWarning: stale data"]


def test_a_flood_is_cut_and_every_dropped_line_is_counted(model, capturing):
    capturing()
    with model.connect() as client:
        lines = listen(client)
        client.submit(print, "x" * 10**5 + "\nline" * 1499).result()
        client.submit(print, "\n".join(["more"] * 30)).result()
        model.now += 1
        client.submit(print, "later").result()
    assert lines[:1000] == ["x" * 2000 + "... (cut)", *["line"] * 999]
    assert [line.partition(" dropped")[0] for line in lines[1000:]] == [
        "... 500 lines",
        "... 30 lines",
        "later",
    ]


def test_lines_do_not_pile_up_for_a_client_that_has_stopped_reading(model, capturing, monkeypatch):
    capturing()
    client = model.connect()
    lines = listen(client)
    # Its connection seems never to get a batch out.
    monkeypatch.setattr("daskstack.agent.dask_internals.job_hooks.batches_sent", lambda *_: 0)
    for _ in range(4):
        client.submit(print, "\n".join(["line"] * 600), pure=False).result()
        model.now += 10
    assert lines.count("line") == 1000 and lines[1000].startswith("... 200 lines dropped")


def test_a_call_by_name_is_heard_by_its_caller(model, capturing, caplog):
    capturing()
    with daskstack.model("dev", "model", outputs=model.outputs) as handle:
        handle.submit("builtins:print", "hello", group="gpu").result()
    assert "daskstack: model/gpu: hello" in caplog.messages


def test_dasks_own_print_is_not_repeated_and_a_job_can_opt_out(model, capturing, capsys):
    capturing()
    model.connect().submit(distributed.print, "by Dask").result()
    with dask.config.set({"daskstack.task-output": False}):
        model.connect().submit(print, "unwanted").result()
    assert shown(capsys.readouterr().out) == []
