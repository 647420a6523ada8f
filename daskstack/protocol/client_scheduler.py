"""What clients ask of a scheduler, beside Dask's own requests. None of it is pickled."""

from dataclasses import dataclass, field

from daskstack.protocol.messages import Message
from daskstack.protocol.reports import GroupReport
from daskstack.protocol.rpc import Request
from daskstack.protocol.units import Shape

# The Dask event topic on which a scheduler tells its clients, in a sentence, why they wait.
NEWS_TOPIC = "daskstack"
# The topic on which it sends `InstalledPackages` when a worker joins with other packages.
PACKAGES_TOPIC = "daskstack-environment"


@dataclass(frozen=True)
class GroupInfo(GroupReport):
    shape: Shape = field(kw_only=True)


Groups = dict[str, GroupInfo]


@dataclass(frozen=True)
class InstalledPackages:
    """Versions by package: in each group that has had a worker, and in the scheduler."""

    groups: dict[str, dict[str, str]]
    scheduler: dict[str, str] = field(default_factory=dict)


@dataclass(frozen=True)
class Welcome:
    groups: Groups
    # The dashboard's address.
    http: str
    environments: InstalledPackages
    warnings: list[str] = field(default_factory=list)
    # The scheduler's protocol. Version 1 does not send it.
    version: int = 1


@dataclass(frozen=True)
class Hello(Request[Welcome]):
    """All that a client must know before it sends its first pickle."""

    OP = "daskstack_hello"


@dataclass(frozen=True)
class GetGroups(Request[Groups]):
    OP = "daskstack_groups"


@dataclass(frozen=True)
class Scale(Request[Groups]):
    """Replaces the scale request of `owner` for `group`."""

    OP = "daskstack_hold"
    owner: str
    group: str
    floor: int
    ceiling: int
    # How long it lasts, so 0 withdraws it. None lasts as long as the client `owner` is connected.
    seconds: float | None = None


@dataclass(frozen=True)
class WaitOutcome:
    groups: Groups
    # Why the workers cannot come. Empty if they came, or if the time ran out.
    failure: str = ""


@dataclass(frozen=True)
class WaitForWorkers(Request[WaitOutcome]):
    """Starts the missing workers. Answered when they are there, cannot come, or `seconds` have passed."""

    OP = "daskstack_wait"
    counts: dict[str, int]
    seconds: float | None = None


@dataclass
class TaskTotals:
    tasks: int = 0
    busy_seconds: float = 0
    bytes_moved: int = 0


@dataclass(frozen=True)
class CountTasks(Request[dict[str, TaskTotals]]):
    """With `client`, starts counting its tasks under `name`. Without, stops, and gets the totals by group."""

    OP = "daskstack_usage"
    name: str
    client: str | None = None


@dataclass(frozen=True)
class OpenCalls(Message):
    """Turns the connection over to the messages of `protocol.calls`."""

    OP = "daskstack_calls"
