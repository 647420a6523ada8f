"""Talking to a scheduler without pickling, which works from any Python and any Dask."""

import contextlib
from collections.abc import AsyncIterator
from typing import Any

from distributed.core import ConnectionPool

from daskstack.errors import ConnectError
from daskstack.runtime.transport.controller_client import WAKE_SECONDS, Access
from daskstack.runtime.transport.discovery import Outputs


@contextlib.asynccontextmanager
async def plain_rpc(access: Access, address: str) -> AsyncIterator[Any]:
    """A scheduler's handlers, as methods that take and return plain data."""
    security = {"ssl_context": access.context, "require_encryption": True}
    async with ConnectionPool(
        serializers=["msgpack"], deserializers=["msgpack"], connection_args=security
    ) as pool:
        yield pool(address)


@contextlib.asynccontextmanager
async def control(outputs: Outputs, model: str, timeout: float = WAKE_SECONDS) -> AsyncIterator[Any]:
    """Wake a model, and keep it awake while the block uses its scheduler."""
    access = Access(outputs)
    try:
        async with access.awake(model, timeout) as address, plain_rpc(access, address) as scheduler:
            yield scheduler
    except OSError as error:
        raise ConnectError(f"Lost the scheduler of {model!r}: {error}") from None
    finally:
        await access.aclose()
