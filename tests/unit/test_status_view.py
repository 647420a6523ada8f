"""What `daskstack status` shows, at any size of fleet and of terminal."""

from dataclasses import replace

import pytest

from daskstack.cli.status_view import crop, render
from daskstack.controller import metrics
from daskstack.controller.crashes import crash
from daskstack.operations.status import StackStatus
from daskstack.protocol.reports import GroupStatus, ModelStatus, SchedulerFailure
from daskstack.protocol.shares import Holder, PoolStatus
from daskstack.protocol.units import EVICTED, Ending

LONG = "compute-times-series.prophet_with_holidays"


def model(state="asleep", reason="", **groups):
    every = {name: GroupStatus(**groups.get(name, {})) for name in ("cpu", "highmem", "gpu")}
    return ModelStatus(state, reason, groups=every)


def report(sleeping=0, warnings=(), prices=None, **models):
    models = {f"model-{index:02}": model() for index in range(sleeping)} | models
    return StackStatus("prod", "gke", models, warnings, prices or {})


def shown(status, width=80, **options):
    return [line.plain for line in render(status, width, **options)]


@pytest.fixture
def fleet():
    crashed = str(crash(3, "status 1", "Traceback (most recent call last):\n  ...\nImportError: \x1b[2Jcudf"))
    return report(
        55,
        ["The certificates expire in 10 days."],
        busy=model(
            "awake", cpu={"wanted": 12, "starting": 2, "running": 10, "draining": 1, "waiting_tasks": 400}
        ),
        idle=model("awake"),
        rising=model("waking", "Pulling: a large image"),
        unlucky=model("awake", gpu={"wanted": 1, "starting": 1, "waiting_tasks": 3, "reason": crashed}),
        **{LONG: model("awake", highmem={"wanted": 1, "starting": 1, "reason": "starting"})},
    )


def test_a_fleet_shows_trouble_first_and_only_the_groups_in_use(fleet):
    assert shown(fleet)[:19] == [
        "prod on gke: 5 of 60 models awake, 11 workers",
        "warning: The certificates expire in 10 days.",
        "",
        "model            group    wanted  starting  running  draining  tasks waiting",
        "rising (waking)",
        "    Pulling: a large image",
        "unlucky          gpu           1         1        0         0              3",
        "    CrashLoopBackOff: the process ended with status 1.",
        r"    ImportError: \x1b[2Jcudf",
        "    See `daskstack logs prod unlucky --group gpu`.",
        "busy             cpu          12         2       10         1            400",
        LONG,
        "                 highmem       1         1        0         0              0",
        "",
        "awake, with no workers",
        "  idle",
        "",
        "asleep",
        "  model-00  model-07  model-14  model-21  model-28  model-35  model-42  model-49",
    ]


@pytest.mark.parametrize("everything", [False, True])
@pytest.mark.parametrize("width", [42, 50, 60, 80, 200])
def test_every_model_is_named_once_and_no_line_is_too_long(fleet, width, everything):
    lines = shown(fleet, width, everything=everything)
    assert max(map(len, lines)) <= width
    words = [word for line in lines if not line.startswith("    ") for word in line.split()]
    assert all(words.count(name) == 1 for name in fleet.models)
    assert any(line.split()[-6:] == ["cpu", "12", "2", "10", "1", "400"] for line in lines)
    assert sum("highmem" in line for line in lines) == (60 if everything else 1)


def test_a_small_stack_shows_every_group_with_its_price():
    prices = {("ranker", None): 0.05, ("ranker", "gpu"): 0.85, ("resting", None): 0.05}
    status = report(prices=prices, ranker=model("awake", gpu={"wanted": 2, "running": 2}), resting=model())
    ranker = status.document()["models"]["ranker"]
    assert (ranker["usd_per_hour"], ranker["groups"]["gpu"]["usd_per_hour"]) == (1.75, 1.7)
    lines = shown(status, 100)
    assert lines[0] == "prod on gke: 1 of 2 models awake, 2 workers, $1.75 an hour for their pods"
    assert [line.split()[-1] for line in lines[2:6]] == ["$/h", "0.00", "0.00", "1.70"]
    assert lines[6].startswith("resting (asleep)  cpu")


def test_blocked_workers_get_a_column_and_are_paid_for():
    paused = model("awake", cpu={"wanted": 3, "running": 2, "blocked": 1, "reason": "1 worker is paused"})
    status = report(prices={("ranker", None): 0, ("ranker", "cpu"): 0.1}, ranker=paused)
    title, _, header, row, reason, *_ = shown(status, 100)
    assert title == "prod on gke: 1 of 1 model awake, 3 workers, $0.30 an hour for their pods"
    assert header.split()[4:6] == ["running", "blocked"] and row.split()[4:6] == ["2", "1"]
    assert reason == "    1 worker is paused"
    assert 'daskstack_blocked_workers{model="ranker",group="cpu"} 1\n' in metrics.render(
        metrics.of_models(status.models)
    )


def test_a_silent_scheduler_and_one_that_failed_come_first_even_asleep():
    ending = Ending("pod", EVICTED, "The node was low on resource: memory.\x1b")
    evicted = replace(model(), last_failure=SchedulerFailure(ending, 3 * 3600))
    status = report(20, evicted=evicted, frozen=model("unresponsive", "the scheduler does not answer"))
    message = (
        r"3 hours ago the scheduler was evicted (The node was low on resource: memory.\x1b). "
        "Raise the model's `scheduler.memory`."
    )
    assert shown(status, 200)[3:7] == [
        "evicted (asleep)",
        f"    {message}",
        "frozen (unresponsive)",
        "    the scheduler does not answer",
    ]
    assert status.document()["models"]["evicted"]["last_failure"]["message"] == message
    assert 'daskstack_scheduler_unresponsive{model="frozen"} 1\n' in metrics.render(
        metrics.of_models(status.models)
    )


def test_watching_says_what_does_not_fit_the_screen(fleet):
    lines = render(fleet, 80)
    assert crop(lines, len(lines)) == lines
    *kept, note = crop(lines, 10)
    assert kept == lines[:9] and note.plain == f"... {len(lines) - 9} more lines without --watch"


def test_a_full_pool_shows_who_holds_it_and_who_waits():
    holders = [Holder("vision", 3, delay="task"), Holder("ranker", 1, reserved=1)]
    pools = {"gpu": PoolStatus({"gpus": 4}, holders, ["prophet", "vision"])}
    pools["cpu"] = PoolStatus({"cpu": 64}, holders, [])
    status = replace(report(prophet=model("awake", gpu={"queued": 2, "waiting_tasks": 5})), pools=pools)
    lines = shown(status, 120)
    assert lines[1:6] == [
        "",
        "the pool gpu (4 GPUs) is full",
        "    held by vision (3 workers, finishing a task) and ranker (1 worker, 1 reserved)",
        "    in line: prophet, vision",
        "",
    ]
    assert "queued" in lines[6].split() and "queued" not in "".join(shown(report(1)))
