"""Calls by name, between a caller and a scheduler. Arguments and results are in the format of `payload`."""

from dataclasses import dataclass
from typing import Any

from daskstack.errors import (
    DaskStackError,
    OutOfMemoryError,
    PayloadError,
    RemoteError,
    RoutingError,
    WorkerStartError,
    WorkerTimeoutError,
)
from daskstack.protocol.messages import Message

# The errors that keep their class on the way to the caller. Any other arrives as a RemoteError.
_ERRORS: dict[str, type[DaskStackError]] = {
    "OutOfMemoryError": OutOfMemoryError,
    "PayloadError": PayloadError,
    "RoutingError": RoutingError,
    "WorkerStartError": WorkerStartError,
    "WorkerTimeoutError": WorkerTimeoutError,
}
_REMOTE = "RemoteError"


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
    # Bytes, or when large, one of Dask's frames.
    arguments: Any
    mark: CallRoute
    # Whether the caller knows `ProgressReport`.
    takes_progress: bool = False


@dataclass(frozen=True)
class Cancel(Message):
    OP = "cancel"
    call: int


@dataclass(frozen=True)
class CallResult(Message):
    OP = "call-result"
    call: int
    result: Any


@dataclass(frozen=True)
class CallFailure(Message):
    OP = "call-failure"
    call: int
    error: str
    message: str
    traceback: str = ""

    @classmethod
    def from_error(cls, call: int, error: Exception) -> "CallFailure":
        if isinstance(error, RemoteError):
            return cls(call, _REMOTE, error.summary, error.traceback)
        for name, kind in _ERRORS.items():
            if isinstance(error, kind):
                return cls(call, name, str(error))
        return cls(call, _REMOTE, f"{type(error).__name__}: {error}")

    def to_error(self) -> DaskStackError:
        kind = _ERRORS.get(self.error)
        return kind(self.message) if kind else RemoteError(self.message, self.traceback)


@dataclass(frozen=True)
class News(Message):
    """Why calls wait, or a line that one has printed."""

    OP = "news"
    news: str
