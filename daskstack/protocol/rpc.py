"""Typed requests over Dask's RPC, which passes a message's fields to its handler as keywords."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, get_args

from daskstack.protocol.messages import Message, decode, fields_to_data, from_data, to_data

Reply = TypeVar("Reply")
R = TypeVar("R", bound="Request[Any]")


@dataclass(frozen=True)
class Request(Message, Generic[Reply]):
    """`OP` is the name of its handler, and the type argument is what the handler returns."""


async def call(peer: Any, request: Request[Reply], peer_version: int = 1) -> Reply:
    """`peer` is one of Dask's RPC objects, such as `client.scheduler`."""
    keywords = fields_to_data(request)
    if peer_version == 1:
        del keywords["version"]  # the handlers of version 1 fail on a keyword that they do not know
    (reply,) = get_args(request.__orig_bases__[0])  # type: ignore[attr-defined]
    answer: Reply = from_data(reply, await getattr(peer, request.OP)(**keywords))
    return answer


def register(server: Any, kind: type[R], answer: Callable[[R, Any], Awaitable[object]]) -> None:
    """Have a scheduler or a worker pass each such request, and its comm, to `answer`."""

    async def handle(comm: Any, **keywords: Any) -> Any:
        return to_data(await answer(decode({"op": kind.OP, **keywords}, kind), comm))

    server.handlers[kind.OP] = handle
