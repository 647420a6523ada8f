"""Calls by name, between a caller and a scheduler. Arguments and results are in the format of `payload`.

After `OpenBatches`, each of Dask's messages is a list of these, and large values go by `transfers`.
After `OpenCalls`, which is all that peers before version 5 know, each is one message with its whole value.
"""

import functools
import operator
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from daskstack.errors import (
    ConnectError,
    DaskStackError,
    OutOfMemoryError,
    PayloadError,
    RefError,
    RemoteError,
    RoutingError,
    WorkerStartError,
    WorkerTimeoutError,
)
from daskstack.protocol.messages import Message

# The errors that keep their class on the way to the caller. Any other arrives as a RemoteError.
_ERRORS: dict[str, type[DaskStackError]] = {
    "ConnectError": ConnectError,
    "OutOfMemoryError": OutOfMemoryError,
    "PayloadError": PayloadError,
    "RefError": RefError,
    "RoutingError": RoutingError,
    "WorkerStartError": WorkerStartError,
    "WorkerTimeoutError": WorkerTimeoutError,
}
_REMOTE = "RemoteError"
_OF_INPUT = "The input from "
# Arguments and results up to this size may travel inside a message.
INLINE_BYTES = 32 * 2**10


@dataclass(frozen=True)
class OpenBatches(Message):
    """Turns the connection over to lists of the messages below."""

    OP = "daskstack_batches"
    # A part of the id of the caller's Dask client, as `Client(name=...)` is.
    name: str = ""


@dataclass(frozen=True)
class Source:
    """Where a result lies: a task's key, and its scheduler's address inside the stack."""

    key: str
    scheduler: str
    # For errors, such as "jobs:features of 'prophet'".
    label: str = ""


@dataclass(frozen=True)
class CallRoute:
    groups: tuple[str, ...] = ()
    resources: tuple[tuple[str, float], ...] = ()


@dataclass(frozen=True)
class Call(Message):
    OP = "call"
    # The call's number on this connection.
    call: int
    function: str
    # Bytes. When large: None after `OpenBatches`, and one of Dask's frames after `OpenCalls`.
    arguments: Any
    mark: CallRoute
    # Whether the caller knows `ProgressReport`.
    takes_progress: bool = False
    # Whether the result is for a Ref, and so stays as it is until `Cancel`.
    keeps: bool = False
    # The Refs among the arguments. Those then have a third item: each place, with its index here.
    inputs: list[Source] = field(default_factory=list)
    # Whether the keyword `window` is `map`'s own, unless the function takes it.
    offers_window: bool = False


@dataclass(frozen=True)
class Cancel(Message):
    """Also releases a result that has stayed on its worker."""

    OP = "cancel"
    call: int


@dataclass(frozen=True)
class CallResult(Message):
    OP = "call-result"
    call: int
    # None if it stays at `source`.
    result: Any
    source: Source | None = None
    size: int = 0
    took_window: bool = False


@dataclass(frozen=True)
class CallFailure(Message):
    OP = "call-failure"
    call: int
    error: str
    message: str
    traceback: str = ""

    @classmethod
    def from_error(cls, call: int, error: BaseException) -> "CallFailure":
        if isinstance(error, RemoteError):
            return cls(call, _REMOTE, error.summary, error.traceback)
        for name, kind in _ERRORS.items():
            if isinstance(error, kind):
                return cls(call, name, str(error))
        return cls(call, _REMOTE, f"{type(error).__name__}: {error}")

    def of_input(self, label: str) -> "CallFailure":
        """As the failure of a call that has this one's result as an argument. A chain names its first."""
        if self.message.startswith(_OF_INPUT):
            return self
        return replace(self, message=f"{_OF_INPUT}{label} cannot be had. {self.message}")

    def to_error(self) -> DaskStackError:
        kind = _ERRORS.get(self.error)
        return kind(self.message) if kind else RemoteError(self.message, self.traceback)


@dataclass(frozen=True)
class News(Message):
    """Why calls wait, or a line that one has printed."""

    OP = "news"
    news: str


@dataclass(frozen=True)
class HeldBack(Message):
    """How many calls of a function wait behind the caller's windows."""

    OP = "held-back"
    function: str
    calls: int


@dataclass(frozen=True)
class WantArguments(Message):
    """A worker has begun a call whose arguments the caller kept. They are to come with `Upload`."""

    OP = "want-arguments"
    call: int
    ticket: str


@dataclass(frozen=True)
class NoArguments(Message):
    OP = "no-arguments"
    ticket: str
    # False if the caller has them, and failed to send them.
    are_gone: bool
    reason: str = ""


def is_window(value: object) -> bool:
    return isinstance(value, Integral) and not isinstance(value, bool) and int(value) >= 1


def put(arguments: Any, path: Sequence[Any], value: object) -> None:
    """Fill the place that a Ref or a future had in `[args, kwargs]`."""
    functools.reduce(operator.getitem, path[:-1], arguments)[path[-1]] = value
