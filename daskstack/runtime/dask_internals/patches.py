"""The changes to Dask that `with on(...)` needs. They are made by the first block, and act only in one."""

import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import dask
from dask.highlevelgraph import HighLevelGraph
from distributed import Client

from daskstack.errors import RoutingError
from daskstack.runtime import on_blocks
from daskstack.runtime.dask_internals import contract
from daskstack.runtime.dask_internals.layers import mark_layer
from daskstack.runtime.on_blocks import Block

_guarded_frames: set[type] = set()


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
    # Every array, bag and delayed step adds its tasks through this method.
    from_collections = vars(HighLevelGraph)["from_collections"].__func__
    HighLevelGraph.from_collections = classmethod(_around(from_collections, _add_layer))  # type: ignore[assignment, method-assign]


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
    with on_blocks.suspended():
        return original(*args, **kwargs)


def _add_layer(block: Block, original: Any, cls: type, name: Any, layer: Any, dependencies: Any = ()) -> Any:
    def is_new(key: Any) -> bool:
        is_defined_here = block.defines(key, name)
        block.has_defined_tasks |= is_defined_here
        return is_defined_here

    return original(cls, name, mark_layer(layer, block.mark, is_new), dependencies)


def _new_frame(block: Block, original: Any, /, *args: Any, **kwargs: Any) -> None:
    raise on_blocks.data_frame_error(block.mark)
