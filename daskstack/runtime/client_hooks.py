"""Every change to Dask on the client's side. Outside an `on` block, each passes straight through."""

import contextlib
import functools
import importlib
import sys
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from dask.highlevelgraph import HighLevelGraph
from distributed import Client

from daskstack.errors import RoutingError
from daskstack.marks import Mark
from daskstack.runtime import on_blocks

_salt: ContextVar[object] = ContextVar("daskstack_salt", default=None)
_guarded_frames: set[type] = set()


@contextlib.contextmanager
def distinct_keys(salt: object) -> Iterator[None]:
    """Dask keeps the first restrictions of a key, so the same call for another group needs another key."""
    install()
    token = _salt.set(salt)
    try:
        yield
    finally:
        _salt.reset(token)


def install() -> None:
    _install_once()
    guard_data_frames()


@functools.cache
def _install_once() -> None:
    tokenizing: Any = importlib.import_module("dask.tokenize")
    if not hasattr(tokenizing, "_tokenize"):
        raise RoutingError(
            "`with on(...)` does not work with this Dask. Decorate the function with @on(...)."
        )
    _wrap(tokenizing, "_tokenize", _tokenize)
    _wrap(Client, "submit", _submit)
    _wrap(Client, "map", _submit)
    for name in ("get", "compute", "persist"):
        _wrap(Client, name, _compute)
    # Every array, bag and delayed step adds its tasks through this method.
    from_collections = vars(HighLevelGraph)["from_collections"].__func__
    HighLevelGraph.from_collections = classmethod(_around(from_collections, _add_layer))  # type: ignore[assignment, method-assign]


def guard_data_frames() -> bool:
    """Returns whether data frames had been without their guard until now."""
    frames = getattr(sys.modules.get("dask.dataframe.dask_expr._collection"), "FrameBase", None)
    if frames is None or frames in _guarded_frames:
        return False
    _guarded_frames.add(frames)
    _wrap(frames, "__init__", _new_frame)
    return True


def _wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    setattr(owner, name, _around(getattr(owner, name), hook))


def _around(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        if on_blocks.current() is None and _salt.get() is None:
            return original(*args, **kwargs)
        return hook(original, *args, **kwargs)

    return hooked


def _tokenize(original: Any, /, *args: Any, **kwargs: Any) -> str:
    block = on_blocks.current()
    salt = repr((block and block.mark, _salt.get()))
    # Only the outermost call: objects cache their own tokens, and those must not depend on the block.
    with on_blocks.suspended(), distinct_keys(None):
        token: str = original(salt, *args, **kwargs)
    if block:
        block.tokens.add(token)
    return token


def _submit(original: Any, client: Client, func: Any, /, *args: Any, **kwargs: Any) -> Any:
    block = on_blocks.current()
    with on_blocks.suspended():
        return original(client, on_blocks.mark_function(func, block.mark) if block else func, *args, **kwargs)


def _compute(original: Any, /, *args: Any, **kwargs: Any) -> Any:
    if (block := on_blocks.current()) and not block.has_defined_tasks:
        raise on_blocks.nothing_defined_error(block.mark)
    with on_blocks.suspended():
        return original(*args, **kwargs)


def _add_layer(original: Any, cls: type, name: Any, layer: Any, dependencies: Any = ()) -> Any:
    if block := on_blocks.current():

        def is_new(key: Any) -> bool:
            is_defined_here = block.defines(key, name)
            block.has_defined_tasks |= is_defined_here
            return is_defined_here

        layer = on_blocks.mark_layer(layer, block.mark, is_new)
    return original(cls, name, layer, dependencies)


def _new_frame(original: Any, /, *args: Any, **kwargs: Any) -> None:
    if block := on_blocks.current():
        raise on_blocks.data_frame_error(block.mark)
    original(*args, **kwargs)


def optimize_array(graph: Any, keys: Any, **options: Any) -> Any:
    """For Dask's `array_optimize` setting. A scheduler finds it by this name."""
    from dask.array.optimization import optimize

    return optimize(_annotations_to_marks(graph), keys, **options)


def optimize_bag(graph: Any, keys: Any, **options: Any) -> Any:
    from dask.bag.core import optimize

    return optimize(_annotations_to_marks(graph), keys, **options)


def _annotations_to_marks(graph: Any) -> Any:
    """Fusion would drop `dask.annotate(resources=..., workers=...)`, or spread it to the neighbours."""
    if not isinstance(graph, HighLevelGraph):
        return graph
    layers: dict[str, Any] = dict(graph.layers)
    for name, layer in graph.layers.items():
        rest = dict(layer.annotations or {})
        resources, workers = rest.pop("resources", None), rest.pop("workers", None)
        if not (resources or workers) or callable(resources) or callable(workers):
            continue
        mark = Mark(
            resources=tuple(sorted((resources or {}).items())),
            workers=(workers,) if isinstance(workers, str) else tuple(workers or ()),
            loose=bool(rest.pop("allow_other_workers", False)),
        )
        layers[name] = on_blocks.mark_layer(layer, mark, lambda key: True)
        layers[name].annotations = rest or None
    return HighLevelGraph(layers, graph.dependencies)
