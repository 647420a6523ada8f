"""What belongs to one job on a shared scheduler: its tasks' output, and its plugins.

The events travel as Dask's own, which a peer of any release takes without harm.
"""

from dataclasses import dataclass, field
from typing import Any

from daskstack.protocol.rpc import Request

# In the handshake of each connection of a client: its id, which Dask's requests leave out.
CLIENT_LABEL = "daskstack-client"
# The event topic of `Printed` from workers, and of `Output` to the clients that subscribe.
OUTPUT_TOPIC = "daskstack-output"
# The event topic of `PluginFailure`.
PLUGIN_TOPIC = "daskstack-plugin-failure"

STDOUT, STDERR, WARNING = "stdout", "stderr", "warning"
# Where it was written, and its text. A warning may have several lines.
Line = tuple[str, str]


@dataclass(frozen=True)
class Printed:
    """What a task has written since its last message."""

    key: Any
    lines: list[Line]
    dropped: int = 0


@dataclass(frozen=True)
class Output:
    group: str
    lines: list[Line] = field(default_factory=list)


@dataclass(frozen=True)
class PluginFailure:
    """A plugin could not be set up on a worker that was joining."""

    name: str
    error: str


@dataclass(frozen=True)
class CheckPlugins(Request[str | None]):
    """From a worker on which plugins failed, before each task. The answer is why the task must not run.

    A scheduler that does not know this request answers None.
    """

    OP = "daskstack_check_plugins"
    address: str
    key: Any
    # Errors by plugin.
    failures: dict[str, str]
