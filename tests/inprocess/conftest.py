import contextlib
import os

import dask
import pytest
from distributed import get_worker

from tests.inprocess.model import Model
from tests.support.dask_config import NO_SAMPLING


class _WorkerEnvironment(type(os.environ)):
    """In a task, shows the variables that its worker's own process would have."""

    def __getitem__(self, name):
        if name in ("DASKSTACK_GROUP", "DASKSTACK_INSTANCE"):
            with contextlib.suppress(ValueError):
                return get_worker().variables[name]
        return super().__getitem__(name)


@pytest.fixture(scope="module", autouse=True)
def _workers_have_their_variables():
    original, os.environ.__class__ = type(os.environ), _WorkerEnvironment
    yield
    os.environ.__class__ = original


@pytest.fixture(scope="module", autouse=True)
def _no_sampling():
    with dask.config.set(NO_SAMPLING):
        yield


@pytest.fixture
def start():
    """Starts a model. Its keywords are groups as in a stack file, the default one first."""
    with contextlib.ExitStack() as running:
        yield lambda **groups: running.enter_context(Model(groups))
