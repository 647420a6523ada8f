"""The scenarios here are like those of `tests/inprocess`, but need libraries that its oldest run lacks."""

import contextvars
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.inprocess.conftest import _no_sampling, _workers_have_their_variables, start  # noqa: F401


@pytest.fixture
def in_thread():
    """Calls a function in the caller's blocks. Ask for it before `start`, whose end ends the call."""
    with ThreadPoolExecutor() as threads:
        yield lambda *args, **options: threads.submit(contextvars.copy_context().run, *args, **options)
