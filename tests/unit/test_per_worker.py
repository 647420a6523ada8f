"""`per_worker`, on the copies that a worker gets of a script's functions."""

import gc
import importlib
import itertools
import os
import sys
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import cloudpickle
import numpy as np
import pytest

from daskstack import per_worker
from daskstack.runtime import worker_cache

SCRIPT = """
import dataclasses, functools, daskstack, numpy
SCALE, WEIGHTS, TAGS = 2, numpy.arange(3), {"a", "b"}

@dataclasses.dataclass
class Settings:
    depth: int = 5

    def doubled(self):
        return self.depth * 2

def helper():
    return 10

def make(offset):
    @daskstack.per_worker
    def load(bias=7):
        return [helper(), SCALE, WEIGHTS.sum(), Settings().doubled(), sorted(TAGS), offset, bias, "body"]
    return load

load = make(100)
"""


@pytest.fixture(autouse=True)
def _empty_cache(monkeypatch):
    monkeypatch.setattr(worker_cache, "_by_name", {})


def shipped(script):
    """What a task gets of a script's `load`."""
    exec(script, scope := {"__name__": "__main__"})
    return cloudpickle.loads(cloudpickle.dumps(scope["load"]))


def test_an_unchanged_function_of_a_later_job_gets_the_same_value():
    assert shipped(SCRIPT)() is shipped(f"# moved down\n\n{SCRIPT}\nunused = 1")()


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"body"', '"edited"'),
        ("return 10", "return 11"),
        ("= 2,", "= 3,"),
        ("arange(3)", "arange(1, 4)"),
        ('"b"}', '"c"}'),
        ("int = 5", "int = 6"),
        ("depth * 2", "depth * 3"),
        ("make(100)", "make(101)"),
        ("bias=7", "bias=8"),
    ],
)
def test_an_edit_to_anything_that_it_uses_gives_a_new_value(old, new):
    assert shipped(SCRIPT)() != shipped(SCRIPT.replace(old, new))()


@pytest.mark.parametrize(
    "script",
    [
        "import kept_helpers\ndef load(): return [kept_helpers.outer()]",
        "from kept_helpers import outer\ndef load(): return [outer()]",
        "def load():\n from kept_helpers import outer\n return [outer()]",
    ],
)
@pytest.mark.parametrize("decorator", ["", "@daskstack.per_worker", "@functools.cache"])
def test_an_edit_to_a_module_that_it_uses_gives_a_new_value(script, decorator, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    script += "\nimport daskstack\nload = daskstack.per_worker(load)"
    for number in (1, 22):
        (tmp_path / "kept_helpers.py").write_text(
            f"import daskstack, functools\ndef inner(): return {number}\n"
            f"{decorator}\ndef outer(): return inner()"
        )
        importlib.invalidate_caches()
        first = shipped(script)()
        assert first == [number] and shipped(script)() is first
        del sys.modules["kept_helpers"]


def test_each_set_of_arguments_has_its_value_though_the_function_counts_its_calls():
    calls = []

    @per_worker
    def load(what, size=1):
        calls.append(size)
        return object()

    values = [load("a"), load("b"), load(np.ones(2000)), load({"x": [1]}), load("a", 2)]
    again = [load(size=1, what="a"), load("b"), load(np.ones(2000)), load({"x": [1]}), load("a", size=2)]
    assert values == again and calls == [1, 1, 1, 1, 2]


def test_tasks_that_ask_together_wait_for_one_call():
    asking, calls = threading.Semaphore(0), []

    @per_worker
    def load():
        calls.append(1)
        for _ in range(4):
            asking.acquire()
        return object()

    with ThreadPoolExecutor(4) as pool:
        values = set(pool.map(lambda _: asking.release() or load(), range(4)))
    assert len(values) == len(calls) == 1


def test_a_failure_is_not_kept():
    attempts = itertools.count()
    load = per_worker(lambda: 1 / next(attempts))
    with pytest.raises(ZeroDivisionError):
        load()
    assert [load(), load()] == [1, 1]


def test_superseded_values_are_let_go_but_two_jobs_can_take_turns():
    script = "import daskstack, numpy\n@daskstack.per_worker\ndef load(): return numpy.ones({})"
    held = shipped(script.format(99))
    first = weakref.ref(held())
    values = [weakref.ref(shipped(script.format(size))()) for size in range(6)]
    gc.collect()
    assert [value() is not None for value in values] == [False, False, False, True, True, True]
    assert shipped(script.format(4))() is values[4]() and held() is first()


def test_a_child_that_is_forked_during_a_call_makes_its_own_value():
    begun, forked, parent = threading.Event(), threading.Event(), os.getpid()

    @per_worker
    def load():
        if os.getpid() == parent:
            begun.set()
            forked.wait()
        return os.getpid()

    with ThreadPoolExecutor(1) as pool:
        value = pool.submit(load)
        begun.wait()
        if (child := os.fork()) == 0:
            os._exit(load() != os.getpid())
        forked.set()
    assert os.waitpid(child, 0)[1] == 0 and value.result() == parent


def test_a_coroutine_function_is_refused():
    async def load(): ...

    with pytest.raises(TypeError, match="only once"):
        per_worker(load)
