"""Applies the decisions for one model, whenever anything about it changes."""

import asyncio
import contextlib
import logging
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Iterator

from daskstack.controller.platform import Platform
from daskstack.controller.replicas import Attention, Request, sizes
from daskstack.protocol.channel import Channel, Message
from daskstack.protocol.units import Unit

logger = logging.getLogger(__name__)

_LONGEST_RETRY_SECONDS = 5


class Reconciler:
    def __init__(self, model: str, platform: Platform) -> None:
        self.model = model
        self.attention = Attention(absent_since=time.monotonic())
        self.report: Message = {}
        self.worker_seconds: dict[str, float] = defaultdict(float)
        self._platform = platform
        self._scheduler: Channel | None = None
        self._listeners: set[asyncio.Event] = set()
        self._task = asyncio.create_task(self._run())

    @property
    def units(self) -> list[Unit]:
        return self._platform.units(self.model)

    @property
    def scheduler(self) -> Unit | None:
        return next((unit for unit in self.units if not unit.declaration.shape), None)

    def changed(self) -> None:
        for listener in self._listeners:
            listener.set()

    async def changes(self, at_least_every: float | None = None) -> AsyncIterator[None]:
        """Yields now, and after every change. Changes that come while the caller is busy count as one."""
        event = asyncio.Event()
        self._listeners.add(event)
        try:
            while True:
                event.clear()
                yield
                with contextlib.suppress(asyncio.TimeoutError):
                    await asyncio.wait_for(event.wait(), at_least_every)
        finally:
            self._listeners.discard(event)

    @contextlib.contextmanager
    def called(self) -> Iterator[None]:
        """Keep the model awake for a client that is connecting."""
        self.attention.callers += 1
        self.changed()
        try:
            yield
        finally:
            self.attention.callers -= 1
            self.attention.last_call = time.monotonic()

    @contextlib.contextmanager
    def attached(self, channel: Channel) -> Iterator[None]:
        if self._scheduler:
            self._scheduler.close()
        self._scheduler = channel
        try:
            yield
        finally:
            if self._scheduler is channel:
                self._scheduler, self.report, self.attention.request = None, {}, None
                self.attention.absent_since = time.monotonic()
                self.changed()

    def hear(self, request: Request, report: Message) -> None:
        self.report = report
        if request != self.attention.request:
            self.attention.request = request
            self.changed()

    def tick(self, seconds: float) -> None:
        for unit in self.units:
            if unit.instances:
                self.worker_seconds[unit.name] += seconds * len(unit.instances)
        # Some decisions turn on time alone, but none for a model that is asleep.
        if any(unit.replicas for unit in self.units):
            self.changed()

    def close(self) -> None:
        self._task.cancel()
        self.changed()

    async def _run(self) -> None:
        delay = 0.1
        async for _ in self.changes():
            try:
                await self._apply()
                delay = 0.1
            except Exception as error:
                unexpected = not isinstance(error, OSError)
                logger.warning("%s: cannot scale, will retry: %s", self.model, error, exc_info=unexpected)
                await asyncio.sleep(delay)
                delay = min(2 * delay, _LONGEST_RETRY_SECONDS)
                self.changed()

    async def _apply(self) -> None:
        units = self.units
        wanted = sizes(units, self.attention, time.monotonic())
        named = self.attention.request.retire if self.attention.request else frozenset()
        changes = []
        for unit in units:
            replicas = wanted.get(unit.name, unit.replicas)
            retire = {one.name for one in unit.live if unit.declaration.shape} & named
            if replicas != unit.replicas or retire:
                changes.append(self._platform.resize(unit, replicas, retire))
        for outcome in await asyncio.gather(*changes, return_exceptions=True):
            if isinstance(outcome, BaseException):
                raise outcome
