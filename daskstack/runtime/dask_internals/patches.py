"""The changes to Dask that `with on(...)` needs. They are made by the first block, and act only in one."""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import dask
from dask.blockwise import Blockwise
from dask.delayed import DelayedAttr, DelayedLeaf, single_key
from dask.highlevelgraph import HighLevelGraph
from distributed import Client

from daskstack.errors import RoutingError
from daskstack.marks import Mark, Marked
from daskstack.runtime import on_blocks
from daskstack.runtime.dask_internals import contract
from daskstack.runtime.dask_internals.layers import is_marked, mark_layer
from daskstack.runtime.on_blocks import Block

_guarded_frames: set[type] = set()
# The block that a client's `compute` was called in, which is suspended meanwhile.
_gathering: ContextVar[Block | None] = ContextVar("daskstack_gathering", default=None)


def install() -> None:
    _install_once()
    _guard_data_frames()


@functools.cache
def _install_once() -> None:
    if contract.missing(contract.ON_BLOCKS):
        raise RoutingError(
            f"`with on(...)` does not work with Dask {dask.__version__}. Decorate the function with @on(...)."
        )
    _wrap(importlib.import_module("dask.tokenize"), "_tokenize", _tokenize)
    _wrap(Client, "submit", _submit)
    _wrap(Client, "map", _submit)
    for name in ("get", "compute", "persist"):
        _wrap(Client, name, _compute)
    # Nearly every array, bag and delayed step adds its tasks through this method.
    from_collections = vars(HighLevelGraph)["from_collections"].__func__
    HighLevelGraph.from_collections = classmethod(_around(from_collections, _add_layer))  # type: ignore[assignment, method-assign]
    _wrap(HighLevelGraph, "__init__", _new_graph)
    for kind in (DelayedAttr, DelayedLeaf):
        _wrap(kind, "__init__", _new_lazy_delayed)
        kind.dask = property(functools.partial(_lazy_graph, vars(kind)["dask"].fget))  # type: ignore[assignment, method-assign]
    # Older Dasks put a result's parts together in the client.
    if not contract.missing(contract.GATHERING):
        expression = pkgutil.resolve_name("dask._expr:HLGExpr")
        expression.from_collection = staticmethod(functools.partial(_gather, expression.from_collection))


def _guard_data_frames() -> None:
    frames = getattr(sys.modules.get("dask.dataframe.dask_expr._collection"), "FrameBase", None)
    if frames is not None and frames not in _guarded_frames:
        _guarded_frames.add(frames)
        _wrap(frames, "__init__", _new_frame)


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    setattr(owner, name, _around(getattr(owner, name), hook))


def _around(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        if (block := on_blocks.current()) is None:
            return original(*args, **kwargs)
        return hook(block, original, *args, **kwargs)

    return hooked


def _tokenize(block: Block, original: Any, /, *args: Any, **kwargs: Any) -> str:
    """Dask keeps the first restrictions of a key, so the same step in another block needs another key."""
    # Data frames may have been imported inside the block. Dask makes a token before it makes any frame.
    _guard_data_frames()
    # Only the outermost call is salted: objects cache their own tokens, which must not depend on the block.
    with on_blocks.suspended():
        token: str = original(repr(block.mark), *args, **kwargs)
    block.tokens.add(token)
    return token


def _submit(block: Block, original: Any, client: Client, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    with on_blocks.suspended():
        return original(client, on_blocks.mark_function(func, block.mark), *args, **kwargs)


def _compute(block: Block, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not block.has_defined_tasks:
        raise on_blocks.nothing_defined_error(block.mark)
    token = _gathering.set(block)
    try:
        return _outside(block, original, *args, **kwargs)
    finally:
        _gathering.reset(token)


def _outside(block: Block, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """For what only rearranges steps that exist."""
    with on_blocks.suspended():
        return original(*args, **kwargs)


def _gather(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The step that puts a collection's parts together, for `compute` or for a delayed function."""
    block = on_blocks.current() or _gathering.get()
    with on_blocks.suspended():
        expression = original(*args, **kwargs)
    # Dask leaves this step out for a delayed value, which it knows by the function.
    if block and (step := expression.postcompute) and step[0] is not single_key:
        expression.postcompute = Marked(step[0], block.mark), step[1]
    return expression


def _add_layer(block: Block, original: Any, cls: type, name: Any, layer: Any, dependencies: Any = ()) -> Any:
    has_inputs = len(dependencies) > 0

    def is_new(key: Any) -> bool:
        # A layer without inputs may be a whole graph, with earlier steps in it.
        return has_inputs or on_blocks.name_of(key) == name or block.named(key)

    keys = [layer.output] if isinstance(layer, Blockwise) else layer
    block.has_defined_tasks = block.has_defined_tasks or any(map(is_new, keys))
    with on_blocks.suspended():
        return original(cls, name, mark_layer(layer, block.mark, is_new), dependencies)


def _new_graph(block: Block, original: Any, graph: Any, /, layers: Any, *args: Any, **kwargs: Any) -> None:
    """Reading a store, linear algebra and xarray's `map_blocks` put their graphs together themselves."""
    new = {
        name: mark_layer(layer, block.mark, block.named)
        for name, layer in layers.items()
        if not is_marked(layer) and block.named(name)
    }
    block.has_defined_tasks |= bool(new)
    original(graph, {**layers, **new}, *args, **kwargs)


def _new_lazy_delayed(block: Block, original: Any, value: Any, /, *args: Any, **kwargs: Any) -> None:
    """`delayed(data)` and `value.attribute` make their graph at each use, and leave this field empty."""
    original(value, *args, **kwargs)
    value._dask = block.mark
    block.has_defined_tasks |= isinstance(value, DelayedAttr) or not callable(value._obj)


def _lazy_graph(original: Any, value: Any) -> Any:
    with on_blocks.within(Block(value._dask, None) if isinstance(value._dask, Mark) else None):
        return original(value)


def _new_frame(block: Block, original: Any, /, *args: Any, **kwargs: Any) -> None:
    raise on_blocks.data_frame_error(block.mark)
