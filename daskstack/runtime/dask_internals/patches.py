"""The changes to Dask that `with on(...)` needs. They are made by the first block, and act only in one."""

import functools
import importlib
import pkgutil
import sys
from collections.abc import Callable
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
from daskstack.runtime.dask_internals.hooks import around, gathering_block, outside, wrap
from daskstack.runtime.dask_internals.layers import is_marked, mark_layer
from daskstack.runtime.on_blocks import Block


def install() -> None:
    _install_once()
    _patch_collections()


@functools.cache
def _install_once() -> None:
    if contract.missing(contract.ON_BLOCKS):
        raise RoutingError(
            f"`with on(...)` does not work with Dask {dask.__version__}. Decorate the function with @on(...)."
        )
    wrap(importlib.import_module("dask.tokenize"), "_tokenize", _tokenize)
    wrap(Client, "submit", _submit)
    wrap(Client, "map", _submit)
    wrap(Client, "get", _get)
    wrap(Client, "compute", _compute)
    wrap(Client, "persist", _compute)
    # Nearly every array, bag and delayed step adds its tasks through this method.
    from_collections = vars(HighLevelGraph)["from_collections"].__func__
    HighLevelGraph.from_collections = classmethod(around(from_collections, _add_layer))  # type: ignore[assignment, method-assign]
    wrap(HighLevelGraph, "__init__", _new_graph)
    for kind in (DelayedAttr, DelayedLeaf):
        wrap(kind, "__init__", _new_lazy_delayed)
        kind.dask = property(functools.partial(_lazy_graph, vars(kind)["dask"].fget))  # type: ignore[assignment, method-assign]
    # Older Dasks put a result's parts together in the client.
    if not contract.missing(contract.GATHERING):
        expression = pkgutil.resolve_name("dask._expr:HLGExpr")
        expression.from_collection = staticmethod(functools.partial(_gather, expression.from_collection))


def _patch_collections() -> None:
    """Each kind of collection is slow to import and needs libraries, so it is patched once it is in use."""
    for package in list(_unpatched):
        if _is_imported(package) and (patch := _unpatched.pop(package, None)):
            patch()


def _is_imported(name: str) -> bool:
    return name in sys.modules and not getattr(sys.modules[name].__spec__, "_initializing", False)


def _patch_rebuilding(collection: str) -> None:
    """`dask.optimize` makes a collection anew, from steps that were defined earlier."""
    if not contract.missing([f"{collection}._rebuild"]):
        wrap(pkgutil.resolve_name(collection), "_rebuild", outside)


def _patch_data_frames() -> None:
    if not contract.missing(contract.DATA_FRAMES):
        importlib.import_module("daskstack.runtime.dask_internals.frame_patches")
    else:
        wrap(sys.modules["dask.dataframe"].DataFrame.__mro__[1], "__init__", _refuse_frame)


def _refuse_frame(block: Block, original: Any, /, *args: Any, **kwargs: Any) -> None:
    raise RoutingError(
        f"`with {block.mark}` cannot route the data frames of Dask {dask.__version__}. Upgrade daskstack, "
        f"or decorate the function: frame.map_partitions({block.mark}(function))."
    )


_unpatched: dict[str, Callable[[], None]] = {
    "dask.array": functools.partial(_patch_rebuilding, "dask.array:Array"),
    "dask.bag": functools.partial(_patch_rebuilding, "dask.bag:Bag"),
    "dask.dataframe": _patch_data_frames,
}


def _tokenize(block: Block, original: Any, /, *args: Any, **kwargs: Any) -> str:
    """Dask keeps the first restrictions of a key, so the same step in another block needs another key."""
    # Only the outermost call is salted: objects cache their own tokens, which must not depend on the block.
    with on_blocks.suspended():
        # The block may have imported a kind of collection. Dask makes a token before it makes any.
        _patch_collections()
        token: str = original(repr(block.mark), *args, **kwargs)
    block.tokens.add(token)
    return token


def _submit(block: Block, original: Any, client: Client, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    with on_blocks.suspended():
        return original(client, on_blocks.mark_function(func, block.mark), *args, **kwargs)


def _compute(block: Block, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if not block.has_defined_tasks:
        raise on_blocks.nothing_defined_error(block.mark)
    return outside(block, original, *args, **kwargs)


def _get(block: Block, original: Any, client: Client, /, dsk: Any, *args: Any, **kwargs: Any) -> Any:
    """A library may write a graph as a plain dict, as dask-ml's searches do. Its keys show what is new."""
    if isinstance(dsk, dict) and any(map(block.named, dsk)):
        block.has_defined_tasks = True
        dsk = dict(mark_layer(dsk, block.mark, block.named))
    return _compute(block, original, client, dsk, *args, **kwargs)


def _gather(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The step that puts a collection's parts together, for `compute` or for a delayed function."""
    block = gathering_block()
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
