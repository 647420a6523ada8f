"""A Dask client with hooks around connecting, for which Dask has only private methods."""

from abc import ABC, abstractmethod
from contextlib import AbstractAsyncContextManager
from typing import Any

from distributed import Client

from daskstack.errors import DaskStackError
from daskstack.runtime.dask_internals import contract

ANSWER_SECONDS = 60


class HookedClient(Client, ABC):
    _has_connected = False

    @abstractmethod
    def _connecting(self) -> AbstractAsyncContextManager[str]:
        """Surrounds the first connection, and gives the scheduler's address."""

    @abstractmethod
    def _connection_lost(self) -> float:
        """Returns for how many seconds to try reconnecting."""

    @abstractmethod
    def _reconnecting(self) -> AbstractAsyncContextManager[None]:
        """Surrounds each try at reconnecting. A DaskStackError from it closes the client."""

    @abstractmethod
    def _closing(self) -> AbstractAsyncContextManager[None]: ...

    def start(self, **kwargs: Any) -> None:
        contract.require(contract.CLIENT, self)
        try:
            super().start(**kwargs)
        except BaseException:
            self.close()  # or the client's thread would outlive the error
            raise

    async def _start(self, *args: Any, **kwargs: Any) -> Any:
        try:
            async with self._connecting() as address:
                self._start_arg = address
                await super()._start(*args, **kwargs)
        except BaseException:
            await self._close()
            raise
        self._has_connected = True
        return self

    async def _reconnect(self) -> None:
        # Dask cancels the futures first, and then tries for `_timeout`.
        usual, self._timeout = self._timeout, self._connection_lost()
        try:
            await super()._reconnect()
        finally:
            self._timeout = usual

    async def _ensure_connected(self, timeout: float | None = None) -> None:
        if not self._has_connected:
            await super()._ensure_connected(timeout=timeout)
            return
        try:
            async with self._reconnecting():
                await super()._ensure_connected(timeout=ANSWER_SECONDS)
        except DaskStackError:
            await self._close()

    async def _close(self, *args: Any, **kwargs: Any) -> None:
        async with self._closing():
            await super()._close(*args, **kwargs)
