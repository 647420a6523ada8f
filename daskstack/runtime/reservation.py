"""The block of `cluster.reserve`: workers that a job has to itself."""

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

from daskstack.errors import (
    ConnectError,
    ScaleError,
    WorkerLostError,
    WorkerStartError,
    WorkerTimeoutError,
)
from daskstack.marks import Mark
from daskstack.protocol.messages import WITH_RESERVATIONS
from daskstack.protocol.reservations import Release, Released, Reserve, new_name
from daskstack.runtime import on_blocks
from daskstack.runtime.dask_internals import patches
from daskstack.runtime.dask_internals.reserved_client import follow_blocks
from daskstack.runtime.transport.scheduler_client import SchedulerClient

_ERRORS = {"impossible": ScaleError, "no-workers": WorkerStartError, "timeout": WorkerTimeoutError}

# The blocks that this thread or coroutine is in, the innermost first.
_entered: ContextVar[tuple["Reservation", ...]] = ContextVar("daskstack_reservations", default=())
# Those of the whole process.
_held: set["Reservation"] = set()


class Reservation:
    """A context manager, for `with` or `async with`, which gives the workers' addresses."""

    def __init__(
        self,
        client: Any,
        scheduler: Callable[[], SchedulerClient],
        group: str,
        count: int,
        seconds: float | None,
    ) -> None:
        self._client, self._scheduler = client, scheduler
        self._group, self._count, self._seconds = group, count, seconds
        self._name = ""
        self._addresses: list[str] = []

    def __enter__(self) -> list[str]:
        if self._client.asynchronous:
            raise ScaleError("This client is asynchronous. Write `async with client.cluster.reserve(...)`.")
        request = self._request()
        try:
            self._addresses = self._client.sync(self._reserve, request)
        except BaseException:
            # After Ctrl-C, the request may have been granted all the same.
            self._finish()
            raise
        return self._enter()

    def __exit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._leave()
        released = self._finish()
        if kind is None:
            self._check(released)

    async def __aenter__(self) -> list[str]:
        if not self._client.asynchronous:
            raise ScaleError("This client is not asynchronous. Write `with client.cluster.reserve(...)`.")
        request = self._request()
        try:
            self._addresses = await self._reserve(request)
        except BaseException:
            await self._release()
            raise
        return self._enter()

    async def __aexit__(self, kind: type[BaseException] | None, *details: object) -> None:
        self._leave()
        released = await self._release()
        if kind is None:
            self._check(released)

    def _request(self) -> Reserve:
        if self._is_closed:
            raise ScaleError("This client is closed. Connect again.")
        if self._name:
            raise ScaleError("This reservation is in use. Call `reserve` again for another.")
        if self._scheduler().version < WITH_RESERVATIONS:
            raise ScaleError(
                "The stack is of an earlier release, which has no `reserve`. Run `daskstack up`."
            )
        patches.install()
        self._name = new_name(self._group)
        holds_another = any(map(self._could_deadlock, _entered.get()))
        return Reserve(self._name, self._client.id, self._count, self._seconds, holds_another)

    def _could_deadlock(self, other: "Reservation") -> bool:
        """Whether this must not wait for a reservation, since it holds up the block that it is in."""
        if other._is_closed:
            return False
        address, own = other._client.scheduler.address, self._client.scheduler.address
        # Another client of the same model is another job, unless this wait would block it for ever.
        return other._client is self._client or address != own or self._seconds is None

    async def _reserve(self, request: Reserve) -> list[str]:
        try:
            grant = await self._scheduler().ask(request)
        except OSError as error:
            if self._is_closed:
                raise ScaleError("The client was closed while it waited for its reservation.") from None
            raise ConnectError(f"Lost the scheduler while waiting for a reservation: {error}") from None
        if grant.failure:
            raise _ERRORS[grant.failure](grant.reason)
        return grant.addresses

    def _enter(self) -> list[str]:
        client, outer = self._client, on_blocks.current()
        follow_blocks(client, functools.partial(_names, client), functools.partial(_scatter_to, client))
        _held.add(self)
        _entered.set((self, *_entered.get()))
        # The mark keeps what is defined here on the group, even if it is computed after the block.
        is_within = outer is not None and self._group in (outer.mark.groups or (self._group,))
        mark = outer.mark if outer and is_within else Mark()
        on_blocks.enter(replace(mark, groups=(self._group,), fallback=(), wait=None))
        if block := on_blocks.current():
            block.has_defined_tasks = True
        return list(self._addresses)

    def _leave(self) -> None:
        on_blocks.leave()
        _entered.set(tuple(one for one in _entered.get() if one is not self))
        _held.remove(self)

    def _finish(self) -> Released | None:
        released: Released | None = None if self._is_closed else self._client.sync(self._release)
        return released

    async def _release(self) -> Released | None:
        """None if the client has been closed, which has ended the reservation as its user meant to."""
        name, self._name = self._name, ""
        if self._is_closed:
            return None
        with contextlib.suppress(OSError):
            return await self._scheduler().ask(Release(name))
        return Released()

    def _check(self, released: Released | None) -> None:
        if released and not released.was_held:
            raise WorkerLostError("The reservation ended early, when this client lost its scheduler.")
        if released and released.losses:
            raise WorkerLostError(f"{' '.join(released.losses)} Run the block again for a whole set.")

    @property
    def _is_closed(self) -> bool:
        return self._client.status in ("closing", "closed")


def _blocks_of(client: Any) -> list[Reservation]:
    """A coroutine that began in a block may outlast it."""
    return [one for one in _entered.get() if one._client is client and one in _held]


def _names(client: Any) -> str:
    return " ".join(one._name for one in _blocks_of(client))


def _scatter_to(client: Any, workers: Any) -> Any:
    """Data is for the group of the innermost block, or of `workers`. A reserved group means its members."""
    if not (blocks := _blocks_of(client)):
        return workers
    if workers is None:
        workers = block.mark.groups if (block := on_blocks.current()) else blocks[0]._group
    names = [workers] if isinstance(workers, str | int) else list(workers)
    by_group: dict[Any, list[str]] = {one._group: one._addresses for one in reversed(blocks)}
    return [each for name in names for each in by_group.get(name, [name])] or blocks[0]._addresses
