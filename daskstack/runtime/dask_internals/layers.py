"""Puts a mark on the tasks of a graph's layer."""

import copy
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from dask._task_spec import Alias, DataNode, GraphNode, NestedContainer, Task, TaskRef
from dask.blockwise import Blockwise
from dask.graph_manipulation import chunks
from dask.highlevelgraph import Layer, MaterializedLayer
from distributed import Future

from daskstack.marks import Mark, Marked
from daskstack.runtime.dask_internals.task_marks import marks_in


def mark_layer(layer: Mapping[Any, Any], mark: Mark, is_meant: Callable[[Any], bool]) -> Mapping[Any, Any]:
    """The same layer, with the mark on the tasks that are meant. The original stays as it is."""
    if isinstance(layer, Blockwise):
        literals = [argument for argument, index in layer.indices if index is None]
        marked = copy.copy(layer)
        if is_meant(layer.output) and not any(marks_in(literals)):
            vars(marked).pop("_cached_dict", None)
            marked.task = mark_task(layer.task.key, layer.task, mark)
        return marked
    tasks = _MarkedTasks(layer, mark, is_meant)
    if isinstance(layer, Layer):
        return MaterializedLayer(tasks, layer.annotations, layer.collection_annotations)
    return tasks


def is_marked(layer: Mapping[Any, Any]) -> bool:
    if isinstance(layer, Blockwise):
        return any(marks_in(layer.task))
    return isinstance(getattr(layer, "mapping", layer), _MarkedTasks)


class _MarkedTasks(Mapping[Any, Any]):
    """A view and no copy, since Dask may change a layer after adding it to a graph, as a bag's `sum` does."""

    def __init__(self, tasks: Mapping[Any, Any], mark: Mark, is_meant: Callable[[Any], bool]) -> None:
        self._tasks, self._mark, self._is_meant = tasks, mark, is_meant
        self._made: dict[Any, tuple[Any, Any]] = {}

    def __getitem__(self, key: Any) -> Any:
        task, made = self._tasks[key], self._made.get(key)
        if made is None or made[0] is not task:
            made = self._made[key] = task, mark_task(key, task, self._mark) if self._is_meant(key) else task
        return made[1]

    def __contains__(self, key: object) -> bool:
        return key in self._tasks

    def __iter__(self) -> Iterator[Any]:
        return iter(self._tasks)

    def __len__(self) -> int:
        return len(self._tasks)

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def mark_task(key: Any, task: Any, mark: Mark) -> Any:
    """Also marks data, aliases and containers. Dask makes a task of each, which says where the value lies."""
    if isinstance(task, TaskRef | Future) or (isinstance(task, Alias) and task.target == key):
        return task
    is_call = type(task) is tuple and bool(task) and callable(task[0])
    if (is_call or isinstance(task, Task)) and any(marks_in(task)):
        return task
    if is_call:
        return (Marked(task[0], mark), *task[1:])
    if type(task) is Task:
        function = Marked(task.func, mark)
        return Task(task.key, function, *task.args, _data_producer=task.data_producer, **task.kwargs)
    if isinstance(task, Task) and not isinstance(task, NestedContainer):
        # Dask knows a shuffle's barrier by its class.
        marked = copy.copy(task)
        marked.func = Marked(task.func, mark)
        return marked
    # Dask's function that returns its argument. Workers of any release have it.
    keep = Marked(chunks.bind, mark)
    if isinstance(task, str | int | float | tuple | list | set | frozenset):
        # Only the whole graph shows whether these are data or hold keys.
        return keep, task
    node = task if isinstance(task, GraphNode) else DataNode(key, task)
    return Task(key, keep, node, _data_producer=node.data_producer)
