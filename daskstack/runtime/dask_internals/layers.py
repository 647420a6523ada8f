"""Puts a mark on the tasks of a graph's layer."""

import copy
from collections.abc import Callable, Mapping
from typing import Any

from dask._task_spec import Task
from dask.blockwise import Blockwise
from dask.highlevelgraph import Layer, MaterializedLayer

from daskstack.marks import Mark, Marked
from daskstack.runtime.dask_internals.task_marks import marks_in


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
