"""The `with on(...)` block that this thread or coroutine is in."""

import contextlib
import re
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from daskstack.errors import RoutingError
from daskstack.marks import Mark, Marked
from daskstack.runtime.dask_internals.task_marks import marks_in

_TOKENS = re.compile("(?=([0-9a-f]{32}))")


@dataclass
class Block:
    mark: Mark
    outer: "Block | None"
    # The tokens that Dask made in the block. A task whose name holds one was defined here.
    tokens: set[str] = field(default_factory=set)
    has_defined_tasks: bool = False

    def named(self, key: Any) -> bool:
        """Whether a key, or the name of a layer, holds a token that was made in this block."""
        name = name_of(key)
        # Dask adds digits to a token for the levels of a tree.
        return isinstance(name, str) and not self.tokens.isdisjoint(_TOKENS.findall(name))


def name_of(key: Any) -> Any:
    return key[0] if isinstance(key, tuple) and key else key


_current: ContextVar[Block | None] = ContextVar("daskstack_block", default=None)


def current() -> Block | None:
    return _current.get()


def enter(mark: Mark) -> None:
    _current.set(Block(mark, _current.get()))


def leave() -> None:
    if block := _current.get():
        if block.outer:
            block.outer.has_defined_tasks |= block.has_defined_tasks
        _current.set(block.outer)


def suspended() -> contextlib.AbstractContextManager[None]:
    return within(None)


@contextlib.contextmanager
def within(block: Block | None) -> Iterator[None]:
    token = _current.set(block)
    try:
        yield
    finally:
        _current.reset(token)


def mark_function(function: Callable[..., Any], mark: Mark) -> Callable[..., Any]:
    """A function's own decorator wins over any block."""
    return function if not callable(function) or any(marks_in(function)) else Marked(function, mark)


def nothing_defined_error(mark: Mark) -> RoutingError:
    return RoutingError(
        f"`with {mark}` routes the steps that are defined inside it, and this computes only steps defined "
        f"outside. Move those into the block, or decorate their function with @{mark}."
    )
