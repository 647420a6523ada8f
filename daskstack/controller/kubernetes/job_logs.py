"""The logs of jobs' pods, and the ends of them that outlive the pods.

Kubernetes removes a log with its pod: at an eviction, a timeout or a cancel, and with the pod's node.
"""

import asyncio
import contextlib
from collections.abc import AsyncGenerator, Iterable

from daskstack.controller.jobs.lines import Batch, Line, LineReader, pack, unpack
from daskstack.controller.kubernetes.api import Api, ApiError
from daskstack.controller.store import Store
from daskstack.loops import Backoff, cancel, supervise
from daskstack.protocol.constants import CONTAINER
from daskstack.protocol.stamped_lines import MICROSECONDS, format_second, write_line

SHELF = "job-logs"
KEPT_BYTES = 256 * 2**10
# Each holds a connection and that many bytes. The logs of further pods are read when those have ended.
_MOST_TAPS = 100
_LAST_LINES_SECONDS = 2
_LONGEST_REOPEN_SECONDS = 10
# The answers for the log of a pod that is gone, and of a container that has not started or is gone.
_NO_LOG = (400, 404)
# The parts of a stored log. Of its start, only the time is kept.
_END, _START = 0, 1


class _Excerpt:
    """The end of a log, as bytes, which take a quarter of the memory that lines would."""

    def __init__(self) -> None:
        # The stamps of the first and the last line that it was given.
        self.first = self.stamp = 0
        self._bytes, self._is_cut = bytearray(), False

    def add(self, lines: Iterable[Line]) -> None:
        for line in lines:
            text = line.text.encode()
            self._is_cut |= len(text) > KEPT_BYTES // 2
            self._bytes += write_line(line.stamp, text[-KEPT_BYTES // 2 :])
            self.first, self.stamp = self.first or line.stamp, line.stamp
        if (excess := len(self._bytes) - KEPT_BYTES) > 0:
            del self._bytes[: self._bytes.index(b"\n", excess - 1) + 1]
            self._is_cut = True

    def batch(self) -> Batch:
        return Batch(LineReader(0).feed(bytes(self._bytes)), self._is_cut)


class JobLogs:
    def __init__(self, api: Api, store: Store) -> None:
        self._api, self._store = api, store
        # For each running pod, what has been read of it, and the task that reads on.
        self._taps: dict[str, tuple[_Excerpt, asyncio.Task[None]]] = {}
        self._streaming: dict[str, asyncio.Lock] = {}

    def tap(self, pod: str) -> None:
        if pod not in self._taps and len(self._taps) < _MOST_TAPS:
            excerpt, self._streaming[pod] = _Excerpt(), asyncio.Lock()
            self._taps[pod] = (
                excerpt,
                supervise(f"The log of {pod}", lambda: self._keep_reading(pod, excerpt)),
            )

    async def untap(self, pod: str) -> None:
        if tap := self._taps.pop(pod, None):
            await cancel(tap[1])
            del self._streaming[pod]

    async def read(self, pod: str, after: int, *, follow: bool, has_pod: bool) -> AsyncGenerator[Batch, None]:
        """From the pod, and then whatever is kept beyond what that gave."""
        failure, is_first = None, True
        first, kept = await self._kept(pod)
        if has_pod:
            try:
                async with contextlib.aclosing(self._from_pod(pod, after, follow=follow)) as batches:
                    async for lines in batches:
                        # A kubelet gives only the latest file of a log that it has rotated.
                        is_cut = is_first and after < first < lines[0].stamp
                        after, is_first = lines[-1].stamp, False
                        yield Batch(lines, is_cut)
            except OSError as error:
                if follow:
                    raise
                failure = error
        if not follow:
            if kept:
                yield kept.after(after) if kept.lines else kept
            elif failure:
                raise failure

    async def end(self, pod: str, *, has_pod: bool) -> Batch:
        """The end of a running pod's log."""
        if pod in self._taps:
            return self._taps[pod][0].batch()
        excerpt = _Excerpt()
        if has_pod:
            await self._fill(pod, excerpt, follow=False)
        return excerpt.batch()

    async def keep(self, pod: str, *, has_pod: bool) -> Batch:
        """Store the end of the log of a pod that has ended."""
        excerpt, is_whole = _Excerpt(), False
        if tap := self._taps.get(pod):
            # The stream of a pod that has just gone may have its last lines on the way.
            with contextlib.suppress(asyncio.TimeoutError):
                await asyncio.wait_for(self._streaming[pod].acquire(), _LAST_LINES_SECONDS)
                self._streaming[pod].release()
            await cancel(tap[1])
            excerpt = tap[0]
        if has_pod:
            with contextlib.suppress(OSError):
                await self._fill(pod, excerpt, follow=False)
                is_whole = True
        batch = excerpt.batch()
        if not (batch.lines or is_whole or tap):
            # An earlier controller may have stored it, and been killed before it stored the record.
            return (await self._kept(pod))[1] or Batch([], is_cut=True)
        await self._store.write(SHELF, pod, pack({_END: batch, _START: Batch([Line(excerpt.first, "")])}))
        await self.untap(pod)
        return batch

    async def discard(self, pod: str) -> None:
        await self._store.delete(SHELF, pod)

    async def _kept(self, pod: str) -> tuple[int, Batch | None]:
        """The stamp of the log's first line, or 0, and its end."""
        if tap := self._taps.get(pod):
            return tap[0].first, tap[0].batch()
        stored = unpack(await self._store.read(SHELF, pod) or b"")
        return stored[_START].lines[0].stamp if _START in stored else 0, stored.get(_END)

    async def _keep_reading(self, pod: str, excerpt: _Excerpt) -> None:
        backoff = Backoff(0.5, _LONGEST_REOPEN_SECONDS)
        while True:
            with contextlib.suppress(OSError):
                async with self._streaming[pod]:
                    await self._fill(pod, excerpt, follow=True)
            await backoff.wait()

    async def _fill(self, pod: str, excerpt: _Excerpt, *, follow: bool) -> None:
        async with contextlib.aclosing(self._from_pod(pod, excerpt.stamp, follow=follow)) as batches:
            async for lines in batches:
                excerpt.add(lines)

    async def _from_pod(self, pod: str, after: int, *, follow: bool) -> AsyncGenerator[list[Line], None]:
        query = {"container": CONTAINER, "timestamps": "true", "follow": str(follow).lower()}
        if after:
            # A second early, so that lines which the reader gives later stamps get the same ones again.
            query["sinceTime"] = format_second(max(after // MICROSECONDS - 1, 0))
        reader = LineReader(after)
        try:
            async with contextlib.aclosing(
                self._api.stream(f"pods/{pod}/log", query, is_slow=follow)
            ) as chunks:
                async for chunk in chunks:
                    if lines := reader.feed(chunk):
                        yield lines
        except ApiError as error:
            if error.status not in _NO_LOG:
                raise
        if lines := reader.finish():
            yield lines
