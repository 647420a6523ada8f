"""Finds the marks in Dask's tasks. Clients and schedulers both use it."""

import functools
from collections.abc import Iterator
from typing import Any

from dask._task_spec import DataNode, GraphNode, Task

from daskstack.marks import ATTRIBUTE, Mark, Marked

# These libraries call the functions that they are given. A user's task may only be passing one along.
_CALLING_LIBRARIES = ("dask", "distributed", "xarray", "toolz", "cytoolz", "builtins", "functools", "flox")
_DEEPEST, _LONGEST = 8, 64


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
