"""A pool with a `capacity`, between real schedulers."""

import logging
from concurrent.futures import ThreadPoolExecutor

import pytest

import daskstack
from tests.support import tasks
from tests.support.dask_config import NO_SAMPLING
from tests.support.sharing import GPU, check_that_a_borrowed_worker_comes_back
from tests.support.waiting import until


@pytest.fixture(scope="module")
def stack(module_workspace):
    gpu = {"pool": "gpu", "memory": "1Gi", "gpus": 1, "max": 3, "idle_timeout": "1h"}
    module_workspace.up(
        {
            "dask_config": NO_SAMPLING,
            "pools": {"gpu": {"capacity": {"gpus": 2}}},
            "groups": {"gpu": gpu},
            "models": {"first": {}, "second": {}},
        }
    )
    return module_workspace


def test_a_borrowed_worker_comes_back(stack, caplog):
    check_that_a_borrowed_worker_comes_back(stack, caplog, "the pool gpu (2 GPUs)")


def test_two_models_each_reserve_the_whole_pool_in_turn(stack, caplog):
    caplog.set_level(logging.INFO, "daskstack")

    def reserve_all(client):
        with client.cluster.reserve(2) as addresses:
            return len(addresses), client.submit(tasks.group, pure=False, **GPU).result()

    with stack.connect("first") as first, stack.connect("second", set_as_default=False) as second:
        with pytest.raises(daskstack.ScaleError, match="its pool has room for 2 at most"):
            first.cluster.reserve(3).__enter__()
        with ThreadPoolExecutor() as threads:
            with first.cluster.reserve(2):
                later = threads.submit(reserve_all, second)
                until(lambda: "first (2 workers, 2 reserved)" in caplog.text, "the second to be told")
                assert tasks.running(second) == {"gpu": 0}
            assert later.result() == (2, "gpu")
