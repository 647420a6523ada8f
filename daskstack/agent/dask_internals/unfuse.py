"""Splits fused tasks where their steps belong on different groups. Pure.

Turning Dask's fusion off would slow every graph, so it is undone only where the group changes.
"""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from dask._task_spec import Alias, DataNode, GraphNode, Task, TaskRef
from dask.utils import key_split

from daskstack.agent.unfuse import _concrete
from daskstack.marks import Mark
from daskstack.runtime.dask_internals.layers import mark_task
from daskstack.runtime.dask_internals.task_marks import is_fused, marks_in

Key = Any
# A step's result as an argument, with the marks of what would run to make it. None if nothing would.
Value = tuple[Any, frozenset[Mark] | None]


def replacements(graph: dict[Key, GraphNode]) -> Iterator[tuple[Key, dict[Key, GraphNode]]]:
    """The keys whose tasks must change, each with the tasks to put into the graph before the next."""
    for key, task in list(graph.items()):
        if pieces := unfuse(key, task):
            yield key, pieces
    for key, task in follow_aliases(graph).items():
        yield key, {key: task}


def unfuse(key: Key, task: GraphNode) -> dict[Key, GraphNode]:
    """Tasks that compute the same under `key`, none with steps for two groups. Empty if no need."""
    task = _unwrapped(task)
    fused = list(_fused_in(task))
    if len({frozenset(marks_in(step)) for one in fused for step in _steps(one)}) < 2:
        return {}
    splitter = _Splitter(key, fused[0].func)
    last, _ = splitter.evaluate(task, None)
    return splitter.pieces | {key: splitter.keyed(key, last)}


def follow_aliases(graph: dict[Key, GraphNode]) -> dict[Key, GraphNode]:
    """Marked tasks for the aliases that would carry a routed result to the default group and back.

    Dask ends each fused chain with an alias, and runs an alias as it runs any task.
    """
    aliases = {key: node for key, task in graph.items() if isinstance(node := _unwrapped(task), Alias)}
    if not aliases:
        return {}
    sources: dict[Key, Key] = {}
    for key in aliases:
        chain: dict[Key, None] = {}
        while key in aliases and key not in sources and key not in chain:
            chain[key], key = None, aliases[key].target
        sources.update(dict.fromkeys(chain, sources.get(key, key)))
    # For each result that is used through an alias, the mark of each user. None is the default group.
    users: defaultdict[Key, set[Mark | None]] = defaultdict(set)
    for key, task in graph.items():
        if key not in aliases and (used := [sources[name] for name in task.dependencies if name in sources]):
            mark = next(marks_in(task), None)
            for source in used:
                users[source].add(mark)
    marked = {}
    for key, source in sources.items():
        if source in graph and source not in aliases:
            mark = None if users[source] == {None} else next(marks_in(graph[source]), None)
        else:
            # A persisted result, whose group this graph does not show.
            mark = None if None in users[source] else min(users[source], key=str, default=None)
        if mark and aliases[key].target != key:
            marked[key] = mark_task(key, aliases[key], mark)
    return marked


def _unwrapped(task: Any) -> Any:
    """Dask wraps each task of a collection that is passed to a delayed function."""
    while type(task) is Task and getattr(task.func, "__qualname__", "") == "ProhibitReuse._identity":
        task = task.args[0]
    return task


def _fused_in(node: Any) -> Iterator[Task]:
    """The node if it is fused, or else the fused tasks that Dask has nested in its arguments."""
    if is_fused(node):
        yield node
    elif type(node) is Task:
        for argument in node.args:
            yield from _fused_in(argument)


def _steps(fused: Task) -> Iterator[Task]:
    for inner in fused.args[0].values():
        if nested := list(_fused_in(inner)):
            yield from (step for one in nested for step in _steps(one))
        elif isinstance(inner, Task):
            yield inner


class _Splitter:
    def __init__(self, key: Key, run_subgraph: Callable[..., Any]) -> None:
        self._name = key[0] if isinstance(key, tuple) else key
        self._index: tuple[Any, ...] | None = key[1:] if isinstance(key, tuple) else None
        self._run_subgraph = run_subgraph
        self.pieces: dict[Key, GraphNode] = {}

    def evaluate(self, node: Any, scope: dict[Key, Value] | None) -> Value:
        """`scope` has the values of the enclosing subgraph's keys. Outside any, keys are real."""
        node = _unwrapped(node)
        if isinstance(node, TaskRef | Alias):
            target = node.target if isinstance(node, Alias) else node.key
            return (TaskRef(target), None) if scope is None else scope[target]
        if isinstance(node, DataNode) or not isinstance(node, GraphNode):
            return node, None
        if is_fused(node):
            return self._evaluate_subgraph(node, scope)
        nested: dict[Key, Value] = {}
        if any(_fused_in(node)):
            assert isinstance(node, Task)
            arguments = list(node.args)
            for position, argument in enumerate(arguments):
                if any(_fused_in(argument)):
                    nested[f"argument-{position}"] = self.evaluate(argument, scope)
                    arguments[position] = TaskRef(f"argument-{position}")
            node = Task(node.key, node.func, *arguments, **node.kwargs)
        elif scope is None:
            return node, None
        marks, names = frozenset(marks_in(node)), tuple(node.dependencies)
        values = (nested.get(name) or self.evaluate(TaskRef(name), scope) for name in names)
        inputs = [self._as_input(value, marks) for value in values]
        # Dask's own runner binds the inputs, so the step itself needs no rewriting.
        step = Task(
            node.key, self._run_subgraph, {"": node}, "", names, *inputs, _data_producer=node.data_producer
        )
        return step, marks

    def keyed(self, key: Key, step: Any) -> GraphNode:
        if isinstance(step, TaskRef):
            return Alias(key, step.key)
        if isinstance(step, Task):
            return Task(key, step.func, *step.args, _data_producer=step.data_producer, **step.kwargs)
        return DataNode(key, step.value if isinstance(step, DataNode) else step)

    def _evaluate_subgraph(self, task: Any, outer: dict[Key, Value] | None) -> Value:
        steps, output, names, *inputs = task.args
        scope = {name: self.evaluate(value, outer) for name, value in zip(names, inputs, strict=True)}
        needs = {key: getattr(step, "dependencies", ()) for key, step in steps.items()}
        uses = Counter(name for needed in needs.values() for name in needed)
        for name in names:
            scope[name] = self._as_input(scope[name], None), None
        pending = [output]
        while pending:
            key = pending[-1]
            if missing := sorted((name for name in needs[key] if name not in scope), key=str):
                pending += missing
                continue
            pending.pop()
            if key not in scope:
                value = self.evaluate(steps[key], scope)
                scope[key] = (self._as_input(value, None), None) if uses[key] > 1 else value
        return scope[output]

    def _as_input(self, value: Value, consumer: frozenset[Mark] | None) -> Any:
        """Inline a step that has its consumer's marks; make any other a task of its own."""
        step, marks = value
        if marks is None or marks == consumer:
            return step
        # Named alike for every block, so that Dask sees one group of tasks and queues it if it should.
        label = key_split(step.key) if step.key is not None else "step"
        digest = hashlib.sha256(f"{self._name}/{label}/{len(self.pieces)}".encode()).hexdigest()[:32]
        key = f"{label}-{digest}" if self._index is None else (f"{label}-{digest}", *self._index)
        self.pieces[key] = Task(key, _concrete, step, _data_producer=step.data_producer)
        return TaskRef(key)
