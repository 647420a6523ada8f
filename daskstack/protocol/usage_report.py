"""Between `daskstack usage` and the controller."""

import math
from dataclasses import dataclass, field
from typing import Literal

from daskstack.protocol.messages import Message
from daskstack.protocol.quantities import GIB, MIB

KEPT_DAYS = 90
# For this many days usage is kept by the hour, and after them by the day.
HOURLY_DAYS = 8

View = Literal["model", "job", "user"]


@dataclass(slots=True)
class Amount:
    worker_seconds: float = 0
    gpu_seconds: float = 0
    # Of the time that has a price. None if none has.
    usd: float | None = None
    # The time of any pod or process without a price, which `usd` therefore lacks.
    unpriced_seconds: float = 0

    def add(self, other: "Amount", times: float = 1) -> None:
        if times:
            self.worker_seconds += other.worker_seconds * times
            self.gpu_seconds += other.gpu_seconds * times
            self.unpriced_seconds += other.unpriced_seconds * times
            if other.usd is not None:
                self.usd = (self.usd or 0) + other.usd * times


@dataclass(slots=True)
class Row:
    # A view's own, or else "idle", "schedulers" or "total".
    kind: str
    # A model's name, a job's id or a user's name.
    key: str = ""
    amount: Amount = field(default_factory=Amount)
    # The part of `amount` in which workers had no task. None if there is none.
    idle: Amount | None = None
    # Of one worker. 0 if it was never measured.
    peak_memory: int = 0
    # Of a job.
    name: str = ""
    user: str = ""
    models: list[str] = field(default_factory=list)


@dataclass
class GroupUsage:
    """A group at one of its sizes."""

    model: str
    group: str
    cores: float
    memory: int
    gpus: int
    worker_seconds: float = 0
    busy_seconds: float = 0
    peak_memory: int = 0
    peak_cores: float = 0
    asked_memory: int = 0
    ran_out_of_memory: bool = False


@dataclass(frozen=True)
class Advice:
    model: str
    group: str
    # The group's key in the stack file, and what to write there.
    key: str
    value: str
    text: str


@dataclass(frozen=True)
class GetUsage(Message):
    OP = "get-usage"
    # How far back to look. The controller's clock counts, since the records have its times.
    seconds: float
    by: View = "model"


@dataclass(frozen=True)
class UsageReport(Message):
    OP = "usage-report"
    # Where the first whole hour or day that it covers begins.
    since: float
    until: float
    # They add up to `total`.
    rows: list[Row]
    total: Row
    groups: list[GroupUsage] = field(default_factory=list)
    advice: list[Advice] = field(default_factory=list)


def format_memory(size: float) -> str:
    """Rounded up, so that "never over" is true."""
    if size >= 10 * GIB:
        return f"{math.ceil(size / GIB)}Gi"
    return f"{math.ceil(size * 10 / GIB) / 10:g}Gi" if size >= GIB else f"{math.ceil(size / MIB)}Mi"
