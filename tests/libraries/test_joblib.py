"""joblib's `dask` backend on a model with no workers."""

import itertools
import subprocess
import sys
import threading

import numpy as np
import pytest
from distributed import Client
from distributed.worker import thread_state
from joblib import Parallel, delayed, effective_n_jobs, parallel_config

import daskstack
from daskstack.errors import RoutingError, WorkerStartError
from daskstack.protocol.units import Trouble
from daskstack.runtime.libraries import joblib_batches
from tests.inprocess.model import CPU, GPU
from tests.support.tasks import blocked, group, wanted
from tests.support.waiting import until_equal

NODE = Trouble("progress", "TriggeredScaleUp", "0->1")
MOST_AHEAD, MOST_BYTES_AHEAD = 100, 10**6


@pytest.fixture(autouse=True)
def _low_limits(monkeypatch):
    monkeypatch.setattr(joblib_batches, "MOST_AHEAD", MOST_AHEAD)
    monkeypatch.setattr(joblib_batches, "MOST_BYTES_AHEAD", MOST_BYTES_AHEAD)


def where(value=None):
    return daskstack.current_group(), value


def parallel(calls, backend=None, **options):
    with parallel_config(backend="dask", **backend or {}):
        return Parallel(**{"n_jobs": -1} | options)(calls)


@pytest.mark.parametrize("n_jobs", [-1, None, 1, 3])
def test_calls_run_on_the_one_thread_of_a_group_of_one(start, n_jobs):
    start(cpu=CPU | {"max": 1}).connect()
    assert parallel((delayed(where)(n) for n in range(5)), n_jobs=n_jobs) == [("cpu", n) for n in range(5)]


def test_each_call_follows_its_block_or_its_decorator_and_starts_no_other_group(start):
    model = start(cpu=CPU, gpu=GPU)
    model.connect()
    data = np.arange(1000)
    with parallel_config(backend="dask"), Parallel() as run:
        with daskstack.on("gpu"):
            large = np.ones(2**21)
            assert run(delayed(group)(data, large) for _ in range(12)) == ["gpu"] * 12
            assert not model.pods("cpu")
        assert run(delayed(group)(data) for _ in range(12)) == ["cpu"] * 12
        mixed = [delayed(one)() for one in [group, daskstack.on("gpu")(group)] * 6]
        assert Parallel(batch_size=4)(mixed) == ["cpu", "gpu"] * 6


def test_n_jobs_is_the_threads_at_the_groups_max_and_starts_nothing(start):
    client = start(cpu=CPU | {"cpu": 3}, gpu=GPU).connect()
    with parallel_config(backend="dask"):
        assert effective_n_jobs(-1) == 12
        with daskstack.on("gpu"):
            assert effective_n_jobs(-1) == 2
    assert wanted(client) == {"cpu": 0, "gpu": 0}


def test_the_scheduler_gets_the_backlog_and_the_group_grows_to_its_max(in_thread, start):
    model = start(cpu=CPU)
    model.connect()
    gate = model.gate()
    result = in_thread(parallel, (delayed(blocked)(gate) for _ in range(60)))
    until_equal(lambda: len(model.scheduler.tasks), 60)
    model.advance_until(lambda: len(model.executing()) == 4, "four busy workers")
    gate.set()
    assert len(set(result.result())) == 4


@pytest.mark.parametrize(
    ("values", "options", "expected"),
    [
        (itertools.count, {}, MOST_AHEAD),
        (itertools.count, {"pre_dispatch": 3}, 3),
        (lambda: (bytes(MOST_BYTES_AHEAD // 10) for _ in itertools.count()), {}, 10),
    ],
)
def test_an_endless_generator_is_read_only_so_far(in_thread, start, values, options, expected):
    model = start(cpu=CPU)
    model.controller.unavailable["cpu"] = NODE
    client = model.connect()
    result = in_thread(parallel, (delayed(where)(one) for one in values()), **options)
    until_equal(lambda: len(model.scheduler.tasks), expected)
    model.advance(1)
    assert len(model.scheduler.tasks) == expected
    client.close()
    with pytest.raises(Exception, match="closed|cancelled"):
        result.result()


def test_it_waits_for_a_slow_node_and_says_why(in_thread, start, caplog):
    model = start(cpu=CPU)
    model.controller.unavailable["cpu"] = NODE
    model.connect()
    # joblib's own backend would give up after this time.
    result = in_thread(parallel, [delayed(where)(1)], backend={"wait_for_workers_timeout": 0.001})
    model.advance_until(lambda: "waiting for a node" in caplog.text, "the reason")
    assert not result.done()
    del model.controller.unavailable["cpu"]
    model.do(model.controller.reconcile)
    assert result.result() == [("cpu", 1)]


@pytest.mark.parametrize("size", [1, 2**21], ids=["submitted", "scattered"])
def test_workers_that_never_come_are_an_error(in_thread, start, size):
    model = start(cpu=CPU)
    model.controller.unavailable["cpu"] = NODE
    model.connect()
    result = in_thread(parallel, [delayed(where)(np.ones(size))])
    model.advance_until(result.done, "the start timeout", step=300)
    with pytest.raises(WorkerStartError, match="TriggeredScaleUp"):
        result.result()


def test_errors_are_raised_and_leave_no_task(start):
    model = start(cpu=CPU)
    model.connect()
    with pytest.raises(RoutingError, match="no group 'gup'"), daskstack.on("gup"):
        parallel([delayed(where)()])
    with pytest.raises(TypeError, match="serialize|pickle"):
        parallel(delayed(where)(threading.Lock() if n == 30 else n) for n in range(40))
    with pytest.raises(ZeroDivisionError):
        parallel(delayed(divmod)(1, n - 20) for n in range(200))
    until_equal(lambda: list(model.scheduler.tasks), [])


def test_a_large_argument_is_sent_once(in_thread, start):
    model = start(cpu=CPU)
    model.controller.unavailable["cpu"] = NODE
    model.connect()
    array, words = np.arange(1000), ["word"] * 7
    calls = [delayed(lambda one, other: one.sum() + len(other))(array, other=words) for _ in range(6)]
    result = in_thread(parallel, calls, backend={"scatter": [words]})
    until_equal(lambda: len(model.scheduler.tasks), 6 + 2)
    del model.controller.unavailable["cpu"]
    model.do(model.controller.reconcile)
    assert result.result() == [499_507] * 6


def test_quick_calls_are_batched_and_two_generators_do_not_mix(start):
    model = start(cpu=CPU)
    model.connect()
    with parallel_config(backend="dask"):
        runs = [Parallel(return_as="generator") for _ in range(2)]
        few = runs[0](delayed(abs)(-n) for n in range(3))
        many = runs[1](delayed(pow)(n, 2) for n in range(5000))
        assert list(few) == [0, 1, 2]
        assert list(many) == [n**2 for n in range(5000)]
    assert runs[1].n_dispatched_batches < 1000


def inner():
    """Its group, and whether it runs in a task of its own."""
    return daskstack.current_group(), getattr(thread_state, "key", "").startswith("batch_of_inner")


def nested(n_jobs):
    return set(Parallel(n_jobs=n_jobs)(delayed(inner)() for _ in range(3)))


def test_a_nested_call_spreads_over_the_same_group_only_if_it_asks_to(start):
    model = start(cpu=CPU, gpu=GPU | {"max": 1})
    model.connect()
    with daskstack.on("gpu"):
        results = parallel(delayed(nested)(n_jobs) for n_jobs in (None, 2, -1))
    assert results == [{("gpu", False)}, {("gpu", True)}, {("gpu", True)}]
    assert not model.pods("cpu")


def test_a_nested_call_makes_no_task_under_resources_or_a_reservation(start):
    client = start(cpu=CPU, gpu=GPU | {"max": 1}).connect()
    for block in (daskstack.on(gpus=1), client.cluster.reserve(1, group="gpu")):
        with block:
            (results,) = parallel([delayed(nested)(2)])
        assert [is_task for _, is_task in results] == [False]


def test_a_client_of_another_cluster_keeps_joblibs_own_backend(start):
    model = start(cpu=CPU)
    ours = model.connect()
    with (
        Client(model.scheduler.address, security=ours.security) as plain,
        parallel_config(backend="dask", client=plain) as config,
    ):
        assert type(config["backend"]).__name__ == "DaskDistributedBackend"


def test_joblib_is_not_imported_for_a_job_and_may_be_imported_later():
    program = """
import importlib.util, sys
from daskstack.runtime.libraries import joblib_hook
joblib_hook.install()
assert importlib.util.find_spec("joblib") and "joblib" not in sys.modules
import joblib
assert joblib.parallel.BACKENDS["dask"].__module__ == joblib_hook.__name__
"""
    subprocess.run([sys.executable, "-c", program], check=True)
