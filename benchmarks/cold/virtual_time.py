"""An event loop whose clock jumps to its next timer, and which every clock in the process follows."""

import asyncio
import contextlib
import itertools
import selectors
import sys
import time
from collections.abc import Callable, Coroutine, Iterator
from typing import Any, TypeVar
from unittest import mock

T = TypeVar("T")

# What the clocks read at first. Small enough for a float to resolve a turn.
_EPOCH = 1_000_000.0
# Every turn of the loop takes this long, so that rounding cannot hold the clock just short of a deadline.
_TURN_SECONDS = 1e-6
# The CPU time between two readings. The agent rests in proportion to what a step took.
_CPU_SECONDS = 0.001
_FOLLOWERS = ("daskstack", "distributed", "tornado")


class _Jumps(selectors.SelectSelector):
    """Serves no socket."""

    now = _EPOCH

    def select(self, timeout: float | None = None) -> list[Any]:
        if timeout is None:
            raise RuntimeError("The simulation waits for something that no timer will bring.")
        self.now += timeout + _TURN_SECONDS
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self) -> None:
        self._jumps = _Jumps()
        super().__init__(self._jumps)

    def time(self) -> float:
        return self._jumps.now

    def run_in_executor(  # type: ignore[override]
        self, executor: Any, func: Any, *args: Any
    ) -> "asyncio.Future[Any]":
        """At once, since the clock would not wait for a thread."""
        future = self.create_future()
        try:
            future.set_result(func(*args))
        except Exception as error:
            future.set_exception(error)
        return future


def elapsed() -> float:
    return asyncio.get_running_loop().time() - _EPOCH


def run(main: Coroutine[Any, Any, T]) -> T:
    """Nothing else may run in the process meanwhile."""
    with contextlib.closing(_Loop()) as loop, _clocks_follow(loop.time):
        try:
            return loop.run_until_complete(main)
        finally:
            loop.run_until_complete(_cancel_the_rest())


async def _cancel_the_rest() -> None:
    while rest := asyncio.all_tasks() - {asyncio.current_task()}:
        for task in rest:
            task.cancel()
        await asyncio.wait(rest, timeout=1)


@contextlib.contextmanager
def _clocks_follow(now: Callable[[], float]) -> Iterator[None]:
    cpu = itertools.count(step=_CPU_SECONDS).__next__
    by_id = {id(time.time): now, id(time.monotonic): now, id(time.perf_counter): now}
    by_id[id(time.thread_time)] = cpu
    # Dask's modules import the functions themselves.
    modules = [time, *(one for name, one in sys.modules.items() if name.startswith(_FOLLOWERS))]
    with contextlib.ExitStack() as patches:
        for module in modules:
            for name, value in list(vars(module).items()):
                if id(value) in by_id:
                    patches.enter_context(mock.patch.object(module, name, by_id[id(value)]))
        yield
