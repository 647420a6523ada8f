"""The changes to Dask's data frames that `with on(...)` needs. Importing this module makes them."""

import contextlib
import functools
from typing import Any

from dask.dataframe import io
from dask.dataframe.dask_expr import _collection, _groupby
from dask.dataframe.dask_expr import _expr as steps

from daskstack.runtime import on_blocks
from daskstack.runtime.dask_internals.frame_regions import (
    Region,
    enclose,
    planned_mark,
    planning,
    without_regions,
)
from daskstack.runtime.dask_internals.hooks import gathering_block, outside, wrap
from daskstack.runtime.on_blocks import Block

_PLANNING = ("optimize", "simplify", "rewrite", "lower_once", "fuse", "__dask_graph__")


class _Plan:
    """Sees each plan that a frame is given, when it is made and when it is changed in place."""

    def __set__(self, frame: Any, step: Any) -> None:
        if block := on_blocks.current():
            step = enclose(step, block)
        elif mark := planned_mark.get():
            step = Region(step, mark)
        vars(frame)["_expr"] = step


def _optimize(block: Block, original: Any, step: Any, /, *args: Any, **kwargs: Any) -> Any:
    """A step whose result is an array is optimised at once, and never becomes a frame."""
    return outside(block, original, enclose(step, block), *args, **kwargs)


def _gather(original: Any, step: Any) -> Any:
    block = gathering_block()
    if not (mark := planned_mark.get() or (block and block.mark)):
        return original(step)
    with on_blocks.suspended():
        if not isinstance(step, Region):
            step = Region(step, None)
        return Region(original(step.frame if step.mark == mark else step), mark)


def _own(frame: Any, key: Any) -> Any:
    """Dask knows a frame's own column or index by its name, which differs if a block began or ended since."""
    if not isinstance(key, _collection.FrameBase):
        return key
    step = without_regions(key.expr)
    if type(step) not in (steps.Projection, steps.Index):
        return key
    if without_regions(step.frame)._name != without_regions(frame.expr)._name:
        return key
    return frame.index if type(step) is steps.Index else frame[step.operand("columns")]


def _with_own_key(original: Any, frame: Any, /, other: Any, *args: Any, **kwargs: Any) -> Any:
    return original(frame, _own(frame, other), *args, **kwargs)


def _optimize_frame(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Older Dasks make a frame of the optimised plan before they compute. Its steps have their marks."""
    with planning(None) if planned_mark.get() else contextlib.nullcontext():
        return original(*args, **kwargs)


def _lower_once(original: Any, step: Any, /, *args: Any, **kwargs: Any) -> Any:
    """If a step lowers to its input, Dask goes on below that. But a region must go before what it holds."""
    is_above_region = not isinstance(step, Region) and any(isinstance(one, Region) for one in step.operands)
    if is_above_region and isinstance(lower := step._lower(), Region):
        step = lower
    return original(step, *args, **kwargs)


def _from_array(original: Any, /, x: Any, columns: Any = None, index: Any = None, meta: Any = None) -> Any:
    """Dask looks for the index's tasks under its name, which a region loses when it is lowered."""
    if isinstance(index, _collection.FrameBase) and list(index.expr.find_operations(Region)):
        with planning(None):
            index = _collection.new_collection(index.expr.lower_completely())
    return original(x, columns=columns, index=index, meta=meta)


def _always(owner: Any, name: str, hook: Any) -> None:
    """Unlike `wrap`, this acts outside blocks too, where their frames may be used."""
    original = getattr(owner, name)
    setattr(owner, name, functools.wraps(original)(lambda *args, **kwargs: hook(original, *args, **kwargs)))


def _install() -> None:
    frames: Any = _collection
    frames.FrameBase._expr = _Plan()
    # First, so that the hook below puts this one outside any block too.
    _always(next(one for one in steps.Expr.__mro__ if "lower_once" in vars(one)), "lower_once", _lower_once)
    for owner in steps.Expr.__mro__[:-1]:
        for name in vars(owner).keys() & _PLANNING:
            wrap(owner, name, _optimize if (owner, name) == (steps.Expr, "optimize") else outside)
    # Older Dasks add this step as they add any other.
    if gather := vars(steps.Expr).get("finalize_compute"):
        steps.Expr.finalize_compute = lambda step: _gather(gather, step)  # type: ignore[method-assign]
    _always(frames.FrameBase, "optimize", _optimize_frame)
    _always(frames.DataFrame, "set_index", _with_own_key)
    _always(_groupby, "_clean_by_expr", _with_own_key)
    _always(io, "from_dask_array", _from_array)


_install()
