"""A start's progress, on its way from a scheduler to its jobs."""

import json
import math

import pytest

import daskstack
from daskstack.agent.news import News
from daskstack.protocol.client_scheduler import NEWS_TOPIC
from daskstack.protocol.messages import decode
from daskstack.protocol.progress import PROGRESS_TOPIC, ProgressReport
from daskstack.protocol.units import Trouble
from daskstack.runtime.by_name import session
from daskstack.runtime.progress import ProgressView
from tests.inprocess.model import CPU
from tests.support.terminal import Terminal
from tests.support.waiting import until

NODE, IMAGE = Trouble("progress", "TriggeredScaleUp", "0->1"), Trouble("progress", "Pulling", "big")
SENTENCE = "cpu: 0 of 1 workers, 1 task waiting: waiting for a node, 3 s. TriggeredScaleUp: 0->1"


@pytest.fixture
def model(start):
    model = start(cpu=CPU)
    model.controller.unavailable["cpu"] = NODE
    return model


def await_step(model, words):
    until(
        lambda: model.controller.demand and words in model.controller.demand.report.groups["cpu"].reason,
        words,
    )


def await_no_client(model):
    """A caller's client is in the scheduler, and must close before that does."""
    until(lambda: not model.scheduler.client_comms, "the caller's client to close")


def told(caplog):
    return [one.message.removeprefix("daskstack: ") for one in caplog.records if one.name == "daskstack"]


def test_passing_time_is_no_news(model, caplog):
    client, reports = model.connect(), []
    client.subscribe_topic(PROGRESS_TOPIC, lambda event: reports.append(decode(event[1], ProgressReport)))
    future = client.submit(abs, -1)
    await_step(model, "waiting for a node")
    demand = model.controller.demand
    for _ in range(40):
        model.advance(1)
    assert model.controller.demand == demand
    assert client.cluster.groups()["cpu"]["reason"] == "waiting for a node. TriggeredScaleUp: 0->1"
    model.controller.unavailable["cpu"] = IMAGE
    await_step(model, "pulling the image")
    del model.controller.unavailable["cpu"]
    model.do(model.controller.reconcile)
    assert future.result() == 1
    until(lambda: not reports[-1].starts, "the end of the start")

    steps = [(start.doing, start.seconds) for report in reports for start in report.starts]
    assert [one for one in steps if one[0] != "starting"] == [
        ("waiting for a node", 0),
        ("pulling the image", 40),
    ]
    assert len(steps) <= 4
    assert told(caplog) == [
        SENTENCE,
        SENTENCE.replace("3 s", "33 s"),
        "cpu: 0 of 1 workers, 1 task waiting: pulling the image, 40 s. Pulling: big",
    ]
    # What a client of an earlier release hears.
    assert [text for _, text in client.get_events(NEWS_TOPIC)] == told(caplog)
    assert not client.get_events(PROGRESS_TOPIC)


def test_a_later_job_hears_how_far_the_start_has_come_and_counts_follow_slowly(model, monkeypatch):
    first, shown = model.connect(), []
    futures = [first.submit(abs, -1)]
    first.cluster.adapt(maximum=1)
    await_step(model, "waiting for a node")
    model.advance(20)
    monkeypatch.setattr(
        ProgressView, "show", lambda view, starts, *_: shown.extend(one for one in starts if one.group)
    )
    model.connect()
    until(lambda: shown, "the later job to hear")
    assert [(one.seconds, one.tasks) for one in shown] == [(20, 1)]
    for number in range(2, 8):
        futures.append(first.submit(abs, -number))
        until(lambda: first.cluster.groups()["cpu"]["waiting_tasks"] == len(futures), "the task")
        model.advance(1)
    until(lambda: len(shown) >= 5, "both jobs to hear")
    assert sorted({(one.seconds, one.tasks) for one in shown}) == [(20, 1), (20, 2), (25, 6)]


def test_a_caller_of_an_earlier_release_gets_only_sentences(model, monkeypatch, caplog):
    call, heard = session.Call, []
    monkeypatch.setattr(session, "WITH_JOBS", math.inf)
    monkeypatch.setattr(session, "Call", lambda *fields, **newer: call(*fields))
    monkeypatch.setattr(
        ProgressView, "show", lambda view, starts, *_: heard.extend(one for one in starts if one.group)
    )
    with daskstack.model("dev", "model", outputs=model.outputs) as handle:
        handle.submit("builtins:abs", -1)
        await_step(model, "waiting for a node")
        model.advance(3)
        assert until(lambda: told(caplog), "the news") == [f"model/{SENTENCE}"] and not heard
    await_no_client(model)


def job_on_a_terminal(model, tmp_path, work):
    (outputs := tmp_path / "outputs.json").write_text(json.dumps(model.outputs))
    connect = "daskstack.connect('dev', 'model', code=False)"
    program = f"import daskstack\nconnect = lambda: {connect}\n{work}\npause()"
    return Terminal(program, DASKSTACK_OUTPUTS=str(outputs))


@pytest.mark.parametrize(
    "work",
    ["connect().submit(abs, -1)", "daskstack.model('dev', 'model').submit('builtins:abs', -1)"],
    ids=["task", "call"],
)
def test_a_terminal_shows_one_line_and_keeps_only_the_trouble(model, tmp_path, work):
    opening = r"daskstack: (model/)?cpu: 0 of 1 workers, 1 task waiting: waiting for a node, \d+ s"
    with job_on_a_terminal(model, tmp_path, f"print({work}.result())") as terminal:
        await_step(model, "waiting for a node")
        model.advance(3)
        terminal.shows(opening)
        model.controller.unavailable["cpu"] = Trouble("capacity", "FailedScaleUp", "no stock")
        await_step(model, "no stock")
        model.advance(3)
        terminal.shows(lasting := rf"{opening}\. FailedScaleUp: no stock", rf"{opening}\. FailedScaleUp")
        model.advance(30)
        del model.controller.unavailable["cpu"]
        terminal.shows(lasting, "1")
    await_no_client(model)


def test_closing_a_client_clears_its_line(model, tmp_path):
    work = "with connect() as client:\n  future = client.submit(abs, -1)\n  pause()\nos.write(1, b'closed')"
    with job_on_a_terminal(model, tmp_path, work) as terminal:
        # Another job keeps the start going.
        model.connect().cluster.scale(1)
        terminal.shows(r"daskstack: cpu: 0 of 1 workers.*")
        terminal.resume()
        terminal.shows("closed")


def test_a_terminal_gets_the_sentences_of_a_scheduler_of_an_earlier_release(model, tmp_path, monkeypatch):
    monkeypatch.setattr(News, "show", lambda *_: None)
    with job_on_a_terminal(model, tmp_path, "future = connect().submit(abs, -1)") as terminal:
        await_step(model, "waiting for a node")
        model.advance(3)
        terminal.shows(f"daskstack: {SENTENCE}")
