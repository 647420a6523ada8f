"""The words for a start: in sentences, in reports, and on one line."""

import logging
from dataclasses import replace
from types import SimpleNamespace

import pytest

from daskstack.agent.scaling.wait_reasons import Impaired, Narrator, Wait
from daskstack.protocol.client_controller import WakeProgress
from daskstack.protocol.progress import Progress
from daskstack.protocol.units import Ending, Shape, Trouble
from daskstack.runtime import progress
from daskstack.runtime.progress_text import one_line
from daskstack.runtime.transport import wake_wait

WAIT = Wait(Shape("gpu", False, max=4), target=4, ceiling=4, tasks=8, seconds=42.7, usual_seconds=94.6)
NO_ROOM = Trouble("capacity", "Unschedulable", "0/3")
GPU = Progress("waiting for a node", 42, 95, group="gpu", wanted=4, tasks=8)
CPU = Progress("pulling the image", 7, group="cpu", serving=1, wanted=2)


@pytest.mark.parametrize(
    ("trouble", "sentence", "reason"),
    [
        (None, "starting, 42 s (usually 95 s)", "starting (usually 95 s)"),
        (
            NO_ROOM,
            "waiting for a node, 42 s (usually 95 s). Unschedulable: 0/3",
            "waiting for a node (usually 95 s). Unschedulable: 0/3",
        ),
        (
            Trouble("progress", "Pulling"),
            "pulling the image, 42 s (usually 95 s). Pulling",
            "pulling the image (usually 95 s). Pulling",
        ),
        (Trouble("failing", "FailedMount"), "starting, 42 s (usually 95 s). FailedMount", "FailedMount"),
    ],
)
def test_a_sentence_has_the_time_so_far_and_a_report_does_not(trouble, sentence, reason):
    wait = replace(WAIT, trouble=trouble)
    assert (str(wait), wait.reason) == (f"gpu: 0 of 4 workers, 8 tasks waiting: {sentence}", reason)


def test_a_worker_that_has_just_arrived_is_not_called_busy_at_once():
    narrator = Narrator()
    news = {now: "starting" if now < 110 else "busy" for now in range(100, 120)}
    told = [now for now, text in news.items() if narrator.should_tell(text, now, is_routine=text == "busy")]
    assert told == [103, 113]


def test_no_usual_time_is_claimed_before_one_is_measured():
    assert str(replace(WAIT, usual_seconds=0)).endswith("waiting: starting, 42 s")
    assert str(replace(WAIT, usual_seconds=0.3)).endswith("(usually 1 s)")


def test_an_unschedulable_pod_is_in_trouble_unless_a_node_may_still_come():
    fixed = replace(WAIT, trouble=NO_ROOM, seconds=5)
    growing = replace(fixed, shape=replace(WAIT.shape, adds_nodes=True))
    refused = replace(growing, trouble=Trouble("capacity", "FailedScaleUp"))
    troubles = [one.progress.trouble for one in (fixed, growing, replace(growing, seconds=30), refused)]
    assert troubles == ["Unschedulable: 0/3", "", "Unschedulable: 0/3", "FailedScaleUp"]


@pytest.mark.parametrize(
    "change", [{"serving": 4}, {"controller_is_away": True}, {"impaired": Impaired(1, "is paused")}]
)
def test_any_other_wait_is_left_to_sentences(change):
    assert WAIT.progress and replace(WAIT, **change).progress is None


@pytest.mark.parametrize(
    ("starts", "width", "line"),
    [
        ([GPU], 99, "gpu: 0 of 4 workers, 8 tasks waiting: waiting for a node, 42 s (usually 95 s)"),
        ([GPU], 79, "gpu: 0 of 4 workers: waiting for a node, 42 s (usually 95 s)"),
        ([GPU, CPU], 79, "gpu 0/4 node 42 s (~95 s); cpu 1/2 image 7 s"),
        ([GPU, CPU], 30, "gpu 0/4 node 42 ..."),
        ([Progress("starting", 4, 2)], 79, "waking m: starting, 4 s (usually 2 s)"),
        ([Progress("starting", 4, trouble="FailedMount: a\nb")], 79, "waking m: starting, 4 s. FailedMount"),
        ([Progress("starting", 4, trouble="\x1b[2J\n語")], 79, r"waking m: starting, 4 s. \x1b[2J \u8a9e"),
    ],
)
def test_a_line_gives_up_words_before_times(starts, width, line):
    assert one_line([("m", one) for one in starts], width) == f"daskstack: {line}"


def test_a_line_fits_any_width_and_names_models_only_where_there_are_several():
    starts = [("a", GPU), ("b", CPU)]
    assert one_line(starts, 79) == "daskstack: a/gpu 0/4 node 42 s (~95 s); b/cpu 1/2 image 7 s"
    assert all(len(one_line(starts, width)) <= width for width in range(200))
    assert one_line([], 79) == ""


@pytest.fixture
def clock(monkeypatch):
    clock = SimpleNamespace(now=0)
    for module in (progress, wake_wait):
        monkeypatch.setattr(module, "time", SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def test_a_view_counts_the_seconds_itself_and_shows_nothing_in_the_first_three(clock):
    view = progress.ProgressView("m")
    view.show([GPU])
    assert view.due(2.9) == [] and view.due(10) == [replace(GPU, seconds=52)]
    clock.now = 10
    view.show([replace(GPU, seconds=0)], 5)
    assert [view.due(now) for now in (12.9, 13, 15.1)] == [[], [replace(GPU, seconds=3)], None]


def test_a_wake_is_told_at_each_step_and_as_a_reminder(clock, caplog):
    wait = wake_wait.WakeWait("dev", "m", 600)
    heard = {
        0: WakeProgress("a", False, "TriggeredScaleUp: 0->1", step="node", usual_seconds=95),
        # As from a controller of an earlier release.
        40: WakeProgress("a", False, "Pulling: big"),
        50: WakeProgress("a", False, usual_seconds=95),
        55: WakeProgress("a", False, "an `up` is changing the model"),
    }
    with caplog.at_level(logging.WARNING, "daskstack"):
        for clock.now in range(60):
            if clock.now in heard:
                wait.hear(heard[clock.now])
            wait.seconds_left()
    assert [one.removeprefix("daskstack: waking m: ") for one in caplog.messages] == [
        "waiting for a node, 3 s (usually 95 s). TriggeredScaleUp: 0->1",
        "waiting for a node, 33 s (usually 95 s). TriggeredScaleUp: 0->1",
        "pulling the image, 40 s. Pulling: big",
        "starting, 50 s (usually 95 s)",
        "an `up` is changing the model",
    ]


@pytest.mark.parametrize(
    ("heard", "is_trouble"),
    [
        ({}, False),
        ({"reason": "Pulling: big"}, False),
        ({"reason": "ErrImagePull: denied"}, True),
        ({"failure": Ending("s", "OOMKilled")}, True),
        ({"reason": "Pulled: big", "failure": Ending("s", "OOMKilled")}, True),
    ],
)
def test_a_wakes_trouble_is_kept_apart_from_its_ordinary_course(clock, heard, is_trouble):
    wait = wake_wait.WakeWait("dev", "m", 600)
    wait.hear(WakeProgress("a", False, **heard))
    clock.now = 5
    wait.seconds_left()
    (start,) = wait.view.due(5)
    assert bool(start.trouble) == is_trouble
