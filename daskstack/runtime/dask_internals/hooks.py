"""Hooks around Dask's functions that act only inside a `with on(...)` block."""

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from daskstack.runtime import on_blocks

_suspended: ContextVar[on_blocks.Block | None] = ContextVar("daskstack_suspended", default=None)


def wrap(owner: Any, name: str, hook: Callable[..., Any]) -> None:
    setattr(owner, name, around(getattr(owner, name), hook))


def around(original: Callable[..., Any], hook: Callable[..., Any]) -> Callable[..., Any]:
    """The hook is given the block, the original function, and its arguments."""

    @functools.wraps(original)
    def hooked(*args: Any, **kwargs: Any) -> Any:
        if (block := on_blocks.current()) is None:
            return original(*args, **kwargs)
        return hook(block, original, *args, **kwargs)

    return hooked


def outside(block: on_blocks.Block, original: Any, /, *args: Any, **kwargs: Any) -> Any:
    """The hook for what only rearranges steps that exist."""
    token = _suspended.set(block)
    try:
        with on_blocks.suspended():
            return original(*args, **kwargs)
    finally:
        _suspended.reset(token)


def gathering_block() -> on_blocks.Block | None:
    """The block for the step that puts a result's parts together, which Dask adds while it plans."""
    return on_blocks.current() or _suspended.get()
