"""`on`: sending work to a group."""

import functools
import inspect
import os
import sys
from collections.abc import Callable, Iterable, Sequence
from datetime import timedelta
from types import TracebackType
from typing import Any, TypeVar, cast

from dask.utils import parse_bytes, parse_timedelta

from daskstack.errors import RoutingError
from daskstack.marks import ATTRIBUTE, Guarded, Mark, Marked, check_placement
from daskstack.protocol.constants import GROUP_VARIABLE
from daskstack.protocol.resources import read_amount, shown
from daskstack.runtime import on_blocks
from daskstack.runtime.dask_internals import patches
from daskstack.runtime.fingerprints import is_named

F = TypeVar("F", bound=Callable[..., Any])


def current_group() -> str | None:
    """In a task, the name of its worker's group. None anywhere else."""
    return os.environ.get(GROUP_VARIABLE)


class on:
    """Send work to a group: a function's calls as a decorator, what a block defines as a context.

        @on("gpu")
        def infer(block): ...

        with on("l4", "t4"):
            scores = array.map_blocks(model)

    Args:
        groups: the groups that may run it. With several, they grow in this order.
        gpus: GPUs that each task takes for itself. Without `groups`, this chooses the group.
        memory: the same for memory, such as "70 GB".
        fallback: the groups that take the work when `groups` are at their maximum and busy.
        wait: use the fallback also when `groups` have not delivered a wanted worker in this time.
    """

    def __init__(
        self,
        *groups: str,
        gpus: float | None = None,
        memory: str | float | None = None,
        fallback: str | Sequence[str] = (),
        wait: str | float | None = None,
    ) -> None:
        others = _names(fallback)
        if not all(isinstance(name, str) for name in (*groups, *others)):
            raise RoutingError('on() takes the names of groups, as in @on("gpu") or on("l4", "t4").')
        resources = {"GPU": _amount("gpus", gpus, float), "MEMORY": _amount("memory", memory, parse_bytes)}
        asked = tuple((name, amount) for name, amount in resources.items() if amount)
        if not groups and not asked:
            raise RoutingError("on() needs a group, or gpus or memory.")
        if (others and not groups) or (wait is not None and not others):
            raise RoutingError(
                'A fallback needs a group, and wait a fallback: on("gpu", fallback="cpu", wait=60).'
            )
        self._mark = Mark(groups, asked, others, _amount("wait", wait, parse_timedelta))

    def __call__(self, function: F) -> F:
        mark, name = self._mark, getattr(function, "__name__", "The function")
        # Of two decorators, the outer one wins.
        target: Any = function.__wrapped__ if _is_our_wrapper(function) else function  # type: ignore[attr-defined]

        if isinstance(target, type):
            # A class that has its name already, as in on("gpu")(Model), is others' too and stays as it is.
            return cast(F, Guarded(target, mark) if is_named(target) else _mark_class(target, mark))
        if _is_importable(target) and not inspect.iscoroutinefunction(target):
            # As in on("gpu")(numpy.sum). A closure would be pickled whole for every task.
            return cast(F, Guarded(target, mark))

        def routed(*args: Any, **kwargs: Any) -> Any:
            check_placement(mark, name)
            return target(*args, **kwargs)

        async def routed_coroutine(*args: Any, **kwargs: Any) -> Any:
            return await target(*args, **kwargs)

        wrapper = routed_coroutine if inspect.iscoroutinefunction(target) else routed
        functools.update_wrapper(wrapper, target, updated=())
        setattr(wrapper, ATTRIBUTE, mark)
        return cast(F, wrapper)

    def __enter__(self) -> None:
        patches.install()
        on_blocks.enter(self._mark)

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        on_blocks.leave()


def _mark_class(cls: Any, mark: Mark) -> Any:
    """Routes the making of its instances, and so its actors. Subclasses inherit the mark."""
    own_init, own_hook = vars(cls).get("__init__"), vars(cls).get("__init_subclass__")

    def checked_init(self: Any, *args: Any, **kwargs: Any) -> None:
        check_placement(getattr(type(self), ATTRIBUTE), type(self).__name__)
        own_init(self, *args, **kwargs)

    def pass_mark_on(subclass: Any, /, **options: Any) -> None:
        hook = own_hook.__get__(None, subclass) if own_hook else super(cls, subclass).__init_subclass__
        hook(**options)
        # The scheduler looks only among a callable's own attributes.
        setattr(subclass, ATTRIBUTE, getattr(subclass, ATTRIBUTE))

    setattr(cls, ATTRIBUTE, mark)
    cls.__init_subclass__ = classmethod(pass_mark_on)
    # A class without its own may yet be given one, as by `dataclass`.
    if own_init:
        cls.__init__ = functools.wraps(own_init)(checked_init)
    return cls


def _is_importable(function: object) -> bool:
    module = sys.modules.get(getattr(function, "__module__", None) or "")
    return getattr(module, getattr(function, "__name__", ""), None) is function


def _is_our_wrapper(function: object) -> bool:
    if isinstance(function, Marked):
        return True
    code = getattr(function, "__code__", None)
    return code is not None and code.co_filename == __file__ and code.co_name.startswith("routed")


def _names(value: object) -> tuple[Any, ...]:
    if value is None:
        return ()
    return tuple(value) if isinstance(value, Iterable) and not isinstance(value, str) else (value,)


def _amount(name: str, value: object, parse_text: Callable[[str], float]) -> float | None:
    if name == "wait" and isinstance(value, timedelta):
        value = value.total_seconds()
    amount = read_amount(value, parse_text)
    if amount is None and value is not None:
        raise RoutingError(
            f'on() cannot use {name}={shown(value)}. Write it like gpus=1, memory="70 GB", wait="2m".'
        )
    return amount
