"""How users' code gets from a client to a scheduler, and from there to its workers. None of it is pickled."""

from dataclasses import dataclass
from typing import Any, Literal

from daskstack.protocol.rpc import Request

# The key in Dask's `WorkerState.extra` of the digest of the code that a worker runs.
WORKERS_CODE = "daskstack-code"

JoinState = Literal[
    "joined",  # the scheduler keeps this code for as long as the connection lasts
    "needs-manifest",
    "needs-archive",
    "lacks-files",  # the image lacks files that are too large to send
    "busy",  # with a job that has other code
    "restarting",  # to take other code, which may be the caller's
]


@dataclass(frozen=True)
class Join(Request[JoinState | None]):
    """A job asks to run its code here. A scheduler of an earlier release answers None."""

    OP = "daskstack_join"
    # Names the manifest. Empty for the image's own code.
    code: str
    # Each is sent only when asked for.
    manifest: Any = None
    archive: Any = None


@dataclass(frozen=True)
class CurrentCode:
    digest: str
    # None if the worker has it, and for the image's own code.
    archive: Any = None


@dataclass(frozen=True)
class GetCode(Request[CurrentCode | None]):
    """From a worker, before it joins. A scheduler of an earlier release answers None."""

    OP = "daskstack_code"
    stored: list[str]
