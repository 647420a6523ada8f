"""Keeps the steps that a block defined on its group while Dask rewrites a data frame's plan.

Dask replaces steps at will until it computes, so nothing on a step would last. But it moves nothing past a
step that it does not know. So a `Region` stands wherever the group changes, and what lies below it, down to
the next one, belongs to it whatever Dask has made of that. Lowering turns regions into marks on steps.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from dask.dataframe.dask_expr import _expr as steps
from dask.dataframe.dask_expr._reductions import Len
from dask.graph_manipulation import chunks

from daskstack.marks import Mark
from daskstack.runtime import on_blocks
from daskstack.runtime.dask_internals.frame_steps import has_mark, mark_step

# Dask computes while it plans, as for the divisions of `set_index`. This is the region that it is planning.
planned_mark: ContextVar[Mark | None] = ContextVar("daskstack_planned_mark", default=None)
# Delayed values, whose tasks have their marks already.
_DELAYED = (steps._DelayedExpr, steps.DelayedsExpr)
# These go to the data. Reads then stay small, and `head` after a sort finds its rows in any partition.
_SELECTIONS = (steps.Head, steps.Tail, steps.Index, Len)
_Blockwise: Any = steps.Blockwise


def _in_region(method: Callable[..., Any]) -> Any:
    @functools.wraps(method)
    def planned(region: Any, *args: Any, **kwargs: Any) -> Any:
        with planning(region.operand("mark")):
            return method(region, *args, **kwargs)

    return planned


@contextlib.contextmanager
def planning(mark: Mark | None) -> Iterator[None]:
    token = planned_mark.set(mark)
    try:
        with on_blocks.suspended():
            yield
    finally:
        planned_mark.reset(token)


class Region(_Blockwise):  # type: ignore[misc]
    """Its frame as it is. Without a mark, the frame was defined outside any block."""

    _parameters = ["frame", "mark"]  # noqa: RUF012
    _preserves_partitioning_information = True

    _meta = functools.cached_property(_in_region(lambda self: self.frame._meta))
    npartitions = property(_in_region(lambda self: self.frame.npartitions))
    _divisions = _in_region(lambda self: self.frame.divisions)
    simplify_once = _in_region(_Blockwise.simplify_once)
    rewrite = _in_region(_Blockwise.rewrite)

    def __str__(self) -> str:
        return str(self.frame)

    def __dask_graph__(self) -> Any:
        # Older Dasks ask any step of another package for its graph, to see whether it is a collection.
        return self.lower_completely().__dask_graph__()

    def _simplify_down(self) -> Any:
        return self.frame if isinstance(self.frame, Region) and self.mark in (None, self.frame.mark) else None

    @_in_region
    def _simplify_up(self, parent: Any, dependents: Any) -> Any:
        moved = None
        if type(parent) in _SELECTIONS:
            moved = Region(type(parent)(self.frame, *parent.operands[1:]), self.mark)
        elif isinstance(parent, steps.Projection) and _has_plain_columns(self._meta):
            moved = steps.plain_column_projection(self, parent, dependents)
        # Dask goes straight on to the inputs of what is returned, which would skip `simplify_once` above.
        return Region(moved, self.mark) if isinstance(moved, Region) else moved

    @_in_region
    def _lower(self) -> Any:
        step, mark = self.frame, self.mark
        while not isinstance(step, Region) and (lower := step._lower()) is not None:
            if lower._name == step._name:
                break
            step = lower
        if isinstance(step, Region) and mark in (None, step.mark):
            return step._lower()
        # What Dask computes to make a plan may hold steps that it has lowered already.
        if mark is None or has_mark(step):
            return step
        if isinstance(step, Region):
            # The block only selected from another group's frame. The result still belongs on its own.
            return mark_step(Move(step), mark)
        inputs = {one._name for one in step.dependencies() if not isinstance(one, (Region, *_DELAYED))}
        operands = (
            Region(one, mark) if _is_step(one) and one._name in inputs else one for one in step.operands
        )
        step = type(step)(*operands) if inputs else step
        # Dask has yet to move a choice of partitions down to the source. Its tasks are only aliases.
        return step if type(step) is steps.Partitions else mark_step(step, mark)


class Move(_Blockwise):  # type: ignore[misc]
    _parameters = ["frame"]  # noqa: RUF012
    operation = staticmethod(chunks.bind)


def enclose(step: Any, block: on_blocks.Block) -> Any:
    """Put what the block has just defined into a region, together with its earlier steps."""
    made: dict[str, Any] = {}

    def is_new(one: Any) -> bool:
        return not isinstance(one, (Region, *_DELAYED)) and block.named(one._name)

    def inside(one: Any) -> Any:
        if not _is_step(one) or isinstance(one, _DELAYED):
            return one
        if isinstance(one, Region):
            return one.frame if one.mark == block.mark else one
        if not is_new(one):
            return Region(one, None)
        if one._name not in made:
            made[one._name] = type(one)(*map(inside, one.operands))
        return made[one._name]

    if not is_new(step):
        return step
    block.has_defined_tasks = True
    with on_blocks.suspended():
        return Region(inside(step), block.mark)


def without_regions(step: Any) -> Any:
    while isinstance(step, Region):
        step = step.frame
    return step


def _is_step(value: Any) -> bool:
    return isinstance(value, steps.Expr)


def _has_plain_columns(meta: Any) -> bool:
    return getattr(meta, "ndim", 0) == 2 and meta.columns.nlevels == 1 and meta.columns.is_unique
