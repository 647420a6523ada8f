"""The `with on(...)` block that this thread or coroutine is in, and marking what it defines."""

import contextlib
import copy
from collections.abc import Callable, Iterator, Mapping
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from dask._task_spec import Task
from dask.blockwise import Blockwise
from dask.highlevelgraph import Layer, MaterializedLayer

from daskstack.errors import RoutingError
from daskstack.marks import Mark, Marked, marks_in

_TOKEN_LENGTH = 32


@dataclass
class Block:
    mark: Mark
    outer: "Block | None"
    # The tokens that Dask made in the block. A task whose name holds one was defined here.
    tokens: set[str] = field(default_factory=set)
    has_defined_tasks: bool = False

    def defines(self, key: Any, layer_name: Any) -> bool:
        name = key[0] if isinstance(key, tuple) else key
        if isinstance(name, str) and any(part[-_TOKEN_LENGTH:] in self.tokens for part in name.split("-")):
            return True
        return bool(name == layer_name)


_current: ContextVar[Block | None] = ContextVar("daskstack_block", default=None)


def current() -> Block | None:
    return _current.get()


def enter(mark: Mark) -> None:
    _current.set(Block(mark, _current.get()))


def leave() -> None:
    if block := _current.get():
        if block.outer:
            block.outer.has_defined_tasks |= block.has_defined_tasks
        _current.set(block.outer)


@contextlib.contextmanager
def suspended() -> Iterator[None]:
    token = _current.set(None)
    try:
        yield
    finally:
        _current.reset(token)


def mark_function(function: Callable[..., Any], mark: Mark) -> Callable[..., Any]:
    """A function's own decorator is nearer than any block."""
    return function if not callable(function) or any(marks_in(function)) else Marked(function, mark)


def mark_layer(layer: Mapping[Any, Any], mark: Mark, is_meant: Callable[[Any], bool]) -> Mapping[Any, Any]:
    """A copy of a graph's layer, with the mark on the tasks that are meant."""
    if isinstance(layer, Blockwise):
        if not is_meant(layer.output):
            return layer
        marked = copy.copy(layer)
        vars(marked).pop("_cached_dict", None)
        if not any(marks_in([argument for argument, index in layer.indices if index is None])):
            marked.task = _mark_task(layer.task, mark)
        return marked
    tasks = {key: _mark_task(task, mark) if is_meant(key) else task for key, task in layer.items()}
    if isinstance(layer, Layer):
        return MaterializedLayer(tasks, layer.annotations, layer.collection_annotations)
    return tasks


def _mark_task(task: Any, mark: Mark) -> Any:
    if any(marks_in(task)):
        return task
    # Subclasses are containers and a shuffle's barrier, which do no work and must stay recognisable.
    if type(task) is Task:
        return Task(
            task.key, Marked(task.func, mark), *task.args, _data_producer=task.data_producer, **task.kwargs
        )
    if type(task) is tuple and task and callable(task[0]):
        return (Marked(task[0], mark), *task[1:])
    return task


def data_frame_error(mark: Mark) -> RoutingError:
    return RoutingError(
        f"`with {mark}` cannot route data frames, because Dask plans their tasks only at compute. "
        f"Decorate the function instead: frame.map_partitions({mark}(function))."
    )


def nothing_defined_error(mark: Mark) -> RoutingError:
    return RoutingError(
        f"`with {mark}` routes the steps that are defined inside it, and this computes only steps defined "
        f"outside. Move those into the block, or decorate their function with @{mark}."
    )
