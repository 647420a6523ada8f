"""Marks on functions, which say where they must run.

Dask's optimisers and conversions drop annotations, but never a task's function. Clients pickle these
classes by name, so their module and fields must stay as they are.
"""

import functools
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, ClassVar

from dask._task_spec import DataNode, GraphNode, Task

from daskstack.errors import RoutingError
from daskstack.protocol.constants import GROUP_VARIABLE

ATTRIBUTE = "__daskstack__"
# Set by the scheduler on each task in which it found a mark.
SEEN_ANNOTATION = "daskstack"

# These call the functions that they are given. Users' own tasks may only be passing one along.
_CALLING_LIBRARIES = ("dask", "distributed", "xarray", "toolz", "cytoolz", "builtins", "functools", "flox")
_DEEPEST, _LONGEST = 8, 64


@dataclass(frozen=True)
class Mark:
    groups: tuple[str, ...] = ()
    resources: tuple[tuple[str, float], ...] = ()
    fallback: tuple[str, ...] = ()
    wait: float | None = None
    # Dask's own `workers` and `allow_other_workers`, from an annotation.
    workers: tuple[str, ...] = ()
    loose: bool = False

    # Until this process has met a mark, no graph needs searching.
    in_use: ClassVar[bool] = False

    def __new__(cls, *args: Any, **kwargs: Any) -> "Mark":
        Mark.in_use = True
        return super().__new__(cls)

    def __str__(self) -> str:
        parts = [*map(repr, (*self.groups, *self.workers)), *(f"{name}={n:g}" for name, n in self.resources)]
        return f"on({', '.join(parts)})"


class Marked:
    """A function with a mark, which otherwise behaves and is named as it was."""

    def __init__(self, function: Callable[..., Any], mark: Mark) -> None:
        self.__wrapped__ = function
        self.__name__ = getattr(function, "__name__", type(function).__name__)
        setattr(self, ATTRIBUTE, mark)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self.__wrapped__(*args, **kwargs)


class Guarded(Marked):
    """A marked function that refuses to run on the wrong worker."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        check_placement(getattr(self, ATTRIBUTE), self.__name__)
        return self.__wrapped__(*args, **kwargs)


def marks_in(value: Any, depth: int = 0) -> Iterator[Mark]:
    """The marks of the functions that running a task would call."""
    if isinstance(value, Task):
        if is_fused(value):
            for inner in (*value.args[0].values(), *value.args[3:]):
                yield from marks_in(inner)
        else:
            yield from _marks_in_call(value.func, (*value.args, *value.kwargs.values()), depth)
    elif isinstance(value, DataNode):
        yield from marks_in(value.value, depth)
    elif depth > _DEEPEST or isinstance(value, GraphNode):
        return
    elif callable(value):
        yield from _marks_in_function(value, depth)
    elif type(value) is tuple and value and callable(value[0]):
        yield from _marks_in_call(value[0], value[1:], depth)
    elif type(value) in (tuple, list, dict) and len(value) <= _LONGEST:
        for item in value.values() if isinstance(value, dict) else value:
            yield from marks_in(item, depth + 1)


def _marks_in_call(function: Any, arguments: tuple[Any, ...], depth: int) -> Iterator[Mark]:
    yield from _marks_in_function(function, depth)
    is_library = _calls_its_arguments(function)
    for argument in arguments:
        # A nested task runs here whoever takes its result.
        if is_library or type(argument) is Task:
            yield from marks_in(argument, depth + 1)


def _marks_in_function(function: Any, depth: int) -> Iterator[Mark]:
    # Through __dict__, since lazy objects answer to any attribute.
    attributes = getattr(getattr(function, "__func__", function), "__dict__", {})
    if isinstance(mark := attributes.get(ATTRIBUTE), Mark):
        yield mark
    elif isinstance(function, functools.partial):
        yield from _marks_in_call(function.func, (*function.args, *function.keywords.values()), depth + 1)
    elif "pyfunc" in attributes:  # numpy.vectorize
        yield from marks_in(attributes["pyfunc"], depth + 1)


def _calls_its_arguments(function: Any) -> bool:
    while isinstance(function, functools.partial):
        function = function.func
    module = getattr(function, "__module__", None) or ""
    return not isinstance(function, Marked) and module.startswith(_CALLING_LIBRARIES)


def is_fused(node: Any) -> bool:
    """Whether a task holds a graph of tasks: (tasks by key, output key, input keys, *inputs)."""
    return (
        isinstance(node, Task)
        and getattr(node.func, "__name__", "") == "_execute_subgraph"
        and not isinstance(node.func, Marked)
    )


def check_placement(mark: Mark, name: str) -> None:
    """Refuse to run a marked function that another task has carried to the wrong worker."""
    group = os.environ.get(GROUP_VARIABLE)
    if group is None or group in (*mark.groups, *mark.fallback):
        return
    from distributed import get_worker
    from distributed.worker import thread_state

    if not hasattr(thread_state, "key"):
        return
    state = get_worker().state
    if not mark.groups and all(state.total_resources.get(kind, 0) >= n for kind, n in mark.resources):
        return
    task = state.tasks.get(thread_state.key)
    if task is None or (task.annotations or {}).get(SEEN_ANNOTATION) == str(mark):
        return
    raise RoutingError(
        f"{name} must run {mark}, but a task on the group {group!r} called it. "
        f"Submit {name} itself, or put the same decorator on the function that calls it."
    )
