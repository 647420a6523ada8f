"""Between a client and the controller: one request for each connection."""

from dataclasses import dataclass, field
from typing import Literal

from daskstack.protocol.messages import Message
from daskstack.protocol.reports import ModelStatus
from daskstack.protocol.shares import PoolStatus
from daskstack.protocol.units import Ending, Step

NO_SUCH_MODEL = "no such model"
TOO_MANY_CONNECTIONS = "too many connections"


@dataclass(frozen=True)
class GetStatus(Message):
    OP = "status"


@dataclass(frozen=True)
class StatusReport(Message):
    OP = "status-report"
    models: dict[str, ModelStatus]
    metrics_port: int = 0
    pools: dict[str, PoolStatus] = field(default_factory=dict)


@dataclass(frozen=True)
class Wake(Message):
    """Keeps a generation awake until the connection closes. `WakeProgress` follows each change."""

    OP = "wake"
    model: str
    # As in `Join`. None from a caller that runs no task, and so takes any generation.
    code: str | None = ""
    # The generation that the caller is part of, and gets for as long as that lasts.
    generation: str | None = None
    # The generations that have turned out to be busy with other code.
    refused_by: frozenset[str] = frozenset()


@dataclass(frozen=True)
class WakeProgress(Message):
    OP = "wake-progress"
    address: str
    ready: bool
    reason: str = ""
    fatal: bool = False
    # Once ready, the scheduler's `Attach.process`. Only a controller that gives one knows `GetFate`.
    process: str = ""
    # The scheduler runs, and does not answer.
    silent: bool = False
    # Until ready, how the scheduler before it has just failed.
    failure: Ending | None = None
    generation: str = ""
    # Until ready, what the scheduler's start waits for, and how long one like it takes. 0 if none is known.
    step: Step = "process"
    usual_seconds: float = 0


@dataclass(frozen=True)
class GetFate(Message):
    """What has become of one scheduler, which a client has lost or cannot hear."""

    OP = "fate"
    model: str
    process: str


@dataclass(frozen=True)
class Fate(Message):
    OP = "fate-report"
    # It is "unknown" to a controller that has restarted since.
    state: Literal["answers", "silent", "ended", "replaced", "unknown"]
    ending: Ending | None = None


@dataclass(frozen=True)
class Restart(Message):
    """Ends generations with their work. `Restarted` answers once they have gone."""

    OP = "restart"
    # All of this model's. With None, the outdated ones of every model.
    model: str | None


@dataclass(frozen=True)
class Restarted(Message):
    OP = "restarted"
    models: list[str]


@dataclass(frozen=True)
class Refusal(Message):
    """The controller's last message on a connection, also to a scheduler."""

    OP = "refusal"
    # NO_SUCH_MODEL, TOO_MANY_CONNECTIONS, or a sentence for people.
    error: str
    # With NO_SUCH_MODEL, the models that there are.
    known: list[str] = field(default_factory=list)
