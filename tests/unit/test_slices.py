"""The agent's long work gives way to the event loop, and its forecast looks at a bounded part of a graph."""

import asyncio
from types import SimpleNamespace

import pytest

from daskstack.agent.routing import slices
from daskstack.agent.scaling.forecast import Capacity, Step, forecast


class Trial:
    """Each item of work takes a third of a slice, by a clock that nothing else moves."""

    def __init__(self):
        self.now, self.done, self.slices = 0, [], slices.Slices()

    def work(self, name, items):
        def run():
            for _ in range(items):
                self.now += 1
                self.done.append(name)
                yield

        return run

    async def turns(self, count):
        """What was done before each turn of the loop."""
        seen = []
        for _ in range(count):
            seen.append("".join(self.done))
            self.done.clear()
            await asyncio.sleep(0)
        return seen


@pytest.fixture
def trial(monkeypatch):
    trial = Trial()
    monkeypatch.setattr(slices, "SLICE_SECONDS", 3)
    monkeypatch.setattr(slices, "time", SimpleNamespace(perf_counter=lambda: trial.now))
    return trial


def test_all_work_shares_one_slice_a_turn_and_takes_turns(trial):
    async def run():
        for name, items in {"a": 2, "b": 7, "c": 4}.items():
            trial.slices.start(name, trial.work(name, items))
        return await trial.turns(6)

    assert asyncio.run(run()) == ["aab", "bbb", "ccc", "bbb", "c", ""]


def test_work_that_is_asked_for_while_under_way_is_repeated_once(trial):
    async def run():
        for _ in range(50):
            trial.slices.start("a", trial.work("a", 4))
        return await trial.turns(5)

    assert asyncio.run(run()) == ["aaa", "aaa", "aa", "", ""]


def test_a_failure_is_logged_and_stops_no_other_work(trial, monkeypatch):
    logged = []
    monkeypatch.setattr(slices.logger, "exception", lambda text, name: logged.append(name))

    async def run():
        trial.slices.start_soon("a", lambda: (1 / 0 for _ in "x"))
        trial.slices.start_soon("b", trial.work("b", 2))
        seen = await trial.turns(3)
        trial.slices.start("a", trial.work("a", 1))
        return seen + await trial.turns(1)

    assert (asyncio.run(run()), logged) == (["", "bb", "", "a"], ["a"])


@pytest.mark.parametrize(("length", "looks", "ready"), [(10, 11, 10), (100_000, 51, 7051)])
def test_the_forecast_follows_only_so_many_inputs(length, looks, ready):
    seen = []

    def step_of(number):
        seen.append(number)
        return Step("cpu", 0, 1, [number - 1] if number else [])

    steps = forecast([length], step_of, {"cpu": Capacity(1)}, most_inputs=50, all_done_in=7001)
    assert (len(seen), steps[length].ready_in) == (looks, ready)
