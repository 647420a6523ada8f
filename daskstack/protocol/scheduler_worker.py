"""Between a scheduler and its workers: joining a group, and the steps of a drain."""

from dataclasses import dataclass, field
from typing import Any

from daskstack.protocol.rpc import Request

# The key of a worker's `Introduction` in Dask's `WorkerState.extra`.
INTRODUCTION = "daskstack"


@dataclass(frozen=True)
class Introduction:
    group: str
    instance: str
    # Versions by package.
    environment: dict[str, str] = field(default_factory=dict)
    # Why the worker cannot see the GPUs that it was given.
    gpu_fault: str | None = None
    # The worker's protocol. Version 1 does not send it.
    version: int = 1


@dataclass(frozen=True)
class Pause(Request[list[bool]]):
    """The worker starts no more tasks, and answers which of `keys` have started."""

    OP = "daskstack_pause"
    keys: list[Any]


@dataclass(frozen=True)
class Resume(Request[None]):
    OP = "daskstack_resume"


@dataclass(frozen=True)
class Stop(Request[None]):
    """Does what SIGTERM does, for images whose entrypoint does not pass that on."""

    OP = "daskstack_stop"


@dataclass(frozen=True)
class DrainMe(Request[None]):
    """From a worker that must exit within `seconds`. Answered when it is empty, or the time is up."""

    OP = "daskstack_leave"
    address: str
    seconds: float
