"""Runs the batches of one call of joblib's `Parallel` as tasks."""

import contextlib
import contextvars
import itertools
import queue
import threading
import time
import uuid
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dask.sizeof import sizeof
from dask.utils import funcname
from distributed import Client, Future

from daskstack.errors import ConnectError
from daskstack.marks import Mark, Marked
from daskstack.runtime.block_workers import scatter_groups
from daskstack.runtime.dask_internals.joblib_parts import dispatch_ahead
from daskstack.runtime.dask_internals.task_marks import marks_in

Call = tuple[Callable[..., Any], Sequence[Any], Mapping[str, Any]]
Outcome = list[Any] | BaseException

# A group grows only for tasks that its scheduler has, so this many go ahead of joblib's two for each thread.
MOST_AHEAD, MOST_BYTES_AHEAD = 1000, 50 * 2**20
# Quicker batches are first left for joblib to enlarge.
_QUICK_SECONDS = 0.1
_LOOK_SECONDS = 0.5
# An argument above the first size is sent once for all calls. Above the second, it would burden a scheduler.
_SHARED_BYTES, _SCATTERED_BYTES = 1000, 8 * 2**20


class SharedArguments:
    """The futures of arguments that are sent only once. `kept` are the backend's `scatter`."""

    def __init__(self, kept: Iterable[Any] = ()) -> None:
        self.kept = {id(one): one for one in kept}
        # Each with a weak reference that removes it, since another object may get the same id.
        self.futures: dict[tuple[int, Mark | None], tuple[Future[Any], object]] = {}


@dataclass(eq=False)
class _Batch:
    callback: Callable[[Outcome], None]
    futures: list["Future[Any]"]
    nbytes: int = 0
    unfinished: int = 0
    error: BaseException | None = None


class Batches:
    """Its own thread calls joblib back, since joblib then runs the user's generator and submits more."""

    def __init__(
        self,
        client: Client,
        mark: Mark | None,
        options: Mapping[str, Any],
        handed_down: dict[str, Any],
        shared: SharedArguments,
        parallel: Any,
    ) -> None:
        """`parallel` is the one to run ahead of, if any."""
        self._client, self._mark, self._options, self._parallel = client, mark, options, parallel
        self._handed_down, self._shared = handed_down, shared
        self._own = SharedArguments()
        self._open: dict[_Batch, int] = {}
        self._finished: queue.SimpleQueue[_Batch | None] = queue.SimpleQueue()
        self._is_closed = False
        # How long its worker took for the latest batch.
        self.latest_seconds = _QUICK_SECONDS
        self._thread = threading.Thread(
            target=contextvars.copy_context().run, args=(self._serve,), name="daskstack-joblib", daemon=True
        )

    def submit(self, calls: Sequence[Call], callback: Callable[[Outcome], None]) -> None:
        if self._thread.ident is None:
            self._thread.start()
        batch = _Batch(callback, [])
        try:
            for mark, alike in itertools.groupby(calls, lambda call: next(marks_in(call[0]), self._mark)):
                batch.futures.append(self._submit_task(list(alike), mark, batch))
        except Exception as error:
            batch.error = error
            self._forget(batch)
            self._finished.put(batch)
            return
        self._open[batch], batch.unfinished = batch.nbytes, len(batch.futures)
        for future in batch.futures:
            future.add_done_callback(lambda _: self._finished.put(batch))
        if self._is_closed:
            self.close()

    def close(self) -> None:
        self._is_closed = True
        self._finished.put(None)
        self._own.futures.clear()
        for batch in list(self._open):
            self._forget(batch)

    def _forget(self, batch: _Batch) -> None:
        self._open.pop(batch, None)
        for future in batch.futures:
            future.release()

    def _submit_task(self, calls: list[Call], mark: Mark | None, batch: _Batch) -> "Future[Any]":
        def share(value: Any) -> Any:
            return self._share(value, mark, batch)

        sent = [
            [function, [share(one) for one in args], {name: share(one) for name, one in kwargs.items()}]
            for function, args, kwargs in calls
        ]
        # The scheduler times tasks by name.
        name = f"batch_of_{funcname(calls[0][0]).replace('-', '_')}_{len(calls)}_calls"
        return self._send(_runner(self._handed_down, mark), mark, name, sent, **self._options)

    def _send(self, function: Any, mark: Mark | None, name: str, *args: Any, **options: Any) -> "Future[Any]":
        marked, key = Marked(function, mark) if mark else function, f"{name}-{uuid.uuid4().hex}"
        future: Future[Any] = self._client.submit(marked, *args, **options | {"key": key})
        return future

    def _share(self, value: Any, mark: Mark | None, batch: _Batch) -> Any:
        is_kept, key = id(value) in self._shared.kept, (id(value), mark)
        futures = (self._shared if is_kept else self._own).futures
        if known := futures.get(key):
            return known[0]
        if isinstance(value, Future):
            return value
        batch.nbytes += (size := sizeof(value))
        if not is_kept and (size <= _SHARED_BYTES or not type(value).__weakrefoffset__):
            return value
        where = {"workers": self._options["workers"]} if "workers" in self._options else {}
        if size > _SCATTERED_BYTES:
            workers = where.get("workers") or scatter_groups(mark)
            (future,) = self._client.scatter([value], workers, hash=False, asynchronous=False)
        else:
            # Unlike `scatter`, a task needs no worker yet, and outlives one.
            future = self._send(_giving(value), mark, "joblib_argument", **where)
        futures[key] = future, None if is_kept else weakref.ref(value, lambda _: futures.pop(key, None))
        return future

    def _serve(self) -> None:
        while not self._is_closed:
            finished = self._next_finished()
            if self._client.status == "closed":
                for batch in {*finished, *list(self._open)}:
                    batch.callback(ConnectError("The client was closed before joblib's calls had ended."))
                return
            self._deliver(finished)
            while self._has_room_ahead() and dispatch_ahead(self._parallel):
                pass

    def _next_finished(self) -> list[_Batch]:
        heard = []
        with contextlib.suppress(queue.Empty):
            heard.append(self._finished.get(timeout=_LOOK_SECONDS))
            while True:
                heard.append(self._finished.get_nowait())
        batches = list(filter(None, heard))
        for batch in batches:
            batch.unfinished -= 1
        return [batch for batch in dict.fromkeys(batches) if batch.unfinished <= 0]

    def _deliver(self, batches: list[_Batch]) -> None:
        if not batches or self._is_closed:
            return
        error = next((batch.error for batch in batches if batch.error), None)
        try:
            futures = [] if error else [batch.futures for batch in batches]
            results = self._client.gather(futures, asynchronous=False)
        except BaseException as raised:
            error = raised
        if error is not None:
            # joblib stops at the first error, whichever batch has it.
            batches[0].callback(error)
            return
        for batch, parts in zip(batches, results, strict=True):
            self._forget(batch)
            self.latest_seconds = sum(seconds for _, seconds in parts)
            batch.callback([value for values, _ in parts for value in values])

    def _has_room_ahead(self) -> bool:
        if self._parallel is None or self._is_closed or self.latest_seconds < _QUICK_SECONDS:
            return False
        has_room = len(self._open) < MOST_AHEAD and sum(list(self._open.values())) < MOST_BYTES_AHEAD
        return has_room and self._finished.empty()


def _giving(value: Any) -> Callable[[], Any]:
    """Dask would search an argument for tasks, and copy it."""
    return lambda: value


def _runner(
    handed_down: dict[str, Any], mark: Mark | None
) -> Callable[[list[Call]], tuple[list[Any], float]]:
    """A closure is pickled by value, so it runs on a stack of an earlier release too."""

    def run(calls: list[Call]) -> tuple[list[Any], float]:
        try:
            from daskstack.runtime.libraries.joblib_backend import nested_calls

            context = nested_calls(handed_down, mark)
        except ImportError:
            context = contextlib.nullcontext()
        with context:
            began = time.perf_counter()
            values = [function(*args, **kwargs) for function, args, kwargs in calls]
            return values, time.perf_counter() - began

    return run
