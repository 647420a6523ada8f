"""What is remembered of starts and tasks, and what the controller sees of pools."""

import asyncio
import json
import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from daskstack.agent.scaling.estimates import Timings
from daskstack.controller.local.platform import LocalPlatform
from daskstack.controller.memories import Memories
from daskstack.controller.pools import EMPTY_NODE_SECONDS, Pools
from daskstack.host.stack_folder import StackFolder
from daskstack.protocol.memory import MOST_KINDS, Memory, Start, Timing
from daskstack.protocol.messages import to_data
from daskstack.protocol.scheduler_controller import PoolState
from daskstack.protocol.units import STEPS, Declaration, Instance, Shape, Trouble, Unit

LEARNT = Memory({"gpu": [Start(130, "node"), Start(3)]}, {"fit": Timing(40, 60)}, [Start(2)])


def run_once(timings, *durations):
    for seconds in durations:
        timings.finished("fit", seconds)
    timings.end_run()
    return timings.estimate("fit", []).seconds


def test_a_measured_duration_comes_before_a_recalled_one_and_that_before_a_declared_one():
    timings = Timings({"fit": 600})
    assert run_once(timings) == 600
    timings.recalled = {"fit": Timing(40, 60)}
    assert (run_once(timings), timings.learnt()) == (40, {})
    assert (run_once(timings, 30), timings.learnt()) == (30, {"fit": Timing(30, 60)})


@pytest.mark.parametrize("factor", [100, 0.01])
def test_one_task_of_a_new_run_shows_that_its_kind_has_changed(factor):
    timings = Timings({})
    assert run_once(timings, *[4] * 15, 4 * factor) == 4
    assert run_once(timings, 8) == 4
    assert run_once(timings, 4 * factor) == 4 * factor
    assert timings.estimate("fit", []).evidence == 4 * factor


def test_of_too_many_kinds_those_that_took_the_most_time_are_passed_on():
    timings = Timings({})
    for number in range(1000, 0, -1):
        timings.finished(f"kind{number}", number)
    timings.finished("x" * 1000, 9999)
    assert list(timings.learnt()) == [f"kind{number}" for number in range(1001 - MOST_KINDS, 1001)]


seconds = st.floats(allow_nan=False)
starts = st.lists(st.builds(Start, seconds, st.sampled_from(STEPS)), max_size=12)
names = st.text(max_size=3) | st.just("x" * 5000)
timings = st.dictionaries(names, st.builds(Timing, seconds | st.none(), seconds))


@given(st.builds(Memory, st.dictionaries(names, starts), timings, starts))
def test_whatever_a_scheduler_sends_the_memory_stays_small_and_sane(sent):
    full = Memory(tasks={f"kind{number}": Timing(1, 1) for number in range(MOST_KINDS)})
    memory = full.updated(sent)
    assert len(memory.tasks) == MOST_KINDS and memory.updated(sent) == memory
    assert all(0 <= one.seconds < math.inf and 0 <= one.evidence < math.inf for one in memory.tasks.values())
    assert all(len(one) <= 9 for one in (*memory.starts.values(), memory.wakes))
    assert "x" * 101 not in json.dumps(to_data(memory), allow_nan=False)


def test_a_model_borrows_the_starts_of_its_pools_but_no_timings_of_tasks():
    memories = Memories()
    memories.learn("old", LEARNT)
    assert memories.recall("new") == Memory({"gpu": [Start(130, "node"), Start(3)]})
    memories.learn("new", Memory({"gpu": [Start(400, "node")]}))
    assert memories.recall("old") == LEARNT
    memories.forget("old")
    memories.forget("new")
    assert memories.recall("old") == Memory()


@pytest.mark.parametrize("damage", ["", "[]", '{"version": 2}', '{"version": 1, "tasks": 3}', "[" * 10**5])
def test_a_new_controller_recalls_what_was_stored_and_skips_what_it_cannot_read(tmp_path, damage, caplog):
    folder, first, second = StackFolder(tmp_path), Memories(), Memories()
    first.learn("ranker", LEARNT)
    asyncio.run(first.save(LocalPlatform(folder)))
    (folder.memory / "broken.json").write_text(damage)
    asyncio.run(second.load(LocalPlatform(folder)))
    assert second.recall("ranker") == LEARNT
    assert "broken: ignoring what was measured earlier" in caplog.text


def test_a_memory_that_could_not_be_stored_is_tried_again(tmp_path):
    folder, memories = StackFolder(tmp_path / "later"), Memories()
    memories.learn("ranker", LEARNT)
    asyncio.run(memories.save(LocalPlatform(folder)))
    folder.root.mkdir()
    asyncio.run(memories.save(LocalPlatform(folder)))
    assert json.loads((folder.memory / "ranker.json").read_text()) == {
        "version": 1,
        "starts": {"gpu": [{"seconds": 130, "step": "node"}, {"seconds": 3, "step": "process"}]},
        "tasks": {"fit": {"seconds": 40, "evidence": 60}},
        "wakes": [{"seconds": 2, "step": "process"}],
    }


def group(model, nodes, waiting=0):
    pods = [Instance(f"{model}{index}", "running", node=node) for index, node in enumerate(nodes)]
    pods += [Instance("late", trouble=Trouble("capacity", "Unschedulable"))] * waiting
    return Unit(model, Declaration.of_group(model, Shape("gpu", pool="l4")), len(pods), pods)


def test_a_pool_has_the_room_that_workers_have_left_until_its_empty_nodes_are_due_to_go():
    pools, mine = Pools(), group("mine", "ab")

    def state(now, theirs):
        pools.observe([mine, theirs], now)
        return pools.states([mine])["l4"]

    assert state(0, group("theirs", "acc")) == PoolState(3, shared_nodes=frozenset("a"))
    assert state(1, group("theirs", "")) == PoolState(6)
    assert state(EMPTY_NODE_SECONDS + 1, group("theirs", "")) == PoolState(4)
    pools.warm = lambda: {"l4": 3}
    assert state(EMPTY_NODE_SECONDS + 2, group("theirs", "")) == PoolState(5)
    assert state(1000, group("theirs", "d")) == PoolState(5)
    assert state(1001, group("theirs", "", waiting=1)) == PoolState(2, is_contended=True)
    pools.warm = dict
    assert state(1002, group("theirs", "")) == PoolState(4)
