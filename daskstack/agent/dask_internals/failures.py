"""How errors reach a client: rewording them, and keeping them from ending a worker."""

import functools
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any, NoReturn

import distributed.protocol.core
import distributed.scheduler
from dask._task_spec import Task
from distributed.core import error_message
from distributed.protocol import pickle, to_serialize
from distributed.worker_state_machine import ExecuteFailureEvent

from daskstack.agent.dask_internals.execution import Outcome

# A task's pickle names its class within this many bytes.
_CLASS_NAME_BYTES = 64


@functools.cache  # the patch is to Dask's module, so a second scheduler must not repeat it
def reword_graph_errors(reword: Callable[[BaseException], BaseException]) -> None:
    patched: Any = distributed.scheduler
    patched.error_message = lambda error, *args, **kwargs: error_message(reword(error), *args, **kwargs)


def reword_task_error(outcome: Outcome, kind: type[Exception], reword: Callable[[Exception], None]) -> None:
    """Dask has pickled the error by the time that a task's outcome can be seen."""
    if isinstance(outcome, ExecuteFailureEvent) and outcome.exception_text.startswith(f"{kind.__name__}("):
        reword(error := pickle.loads(outcome.exception.data))
        outcome.exception, outcome.exception_text = to_serialize(pickle.dumps(error)), repr(error)


def fail_unloadable_tasks() -> None:
    """Once in a worker's process. Dask would end the worker over a task whose module it cannot import."""

    def load_or_stand_in(pickled: bytes, **options: Any) -> Any:
        try:
            return pickle.loads(pickled, **options)
        except ImportError as error:
            if Task.__module__.encode() not in bytes(pickled[:_CLASS_NAME_BYTES]):
                raise
            return Task("unloadable", _raise, error)

    patched: Any = distributed.protocol.core
    patched.pickle = SimpleNamespace(**vars(pickle) | {"loads": load_or_stand_in})


def _raise(error: Exception) -> NoReturn:
    raise error


def as_reply(error: Exception) -> Any:
    """How a worker answers that a plugin failed."""
    return error_message(error)
