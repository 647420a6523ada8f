"""What is running, as the controller sees it and tells it to schedulers."""

from dataclasses import asdict, dataclass, field
from typing import Any, Literal

from daskstack.protocol.constants import Declaration, from_fields

OUT_OF_MEMORY = "OOMKilled"
# Failed starts in a row, after which a crash is taken to be for good.
CRASH_LIMIT = 3
_LINES_OF_A_CRASH = 12
_TRACEBACK = "Traceback (most recent call last):"
_CHAINED = f"\n\nThe above exception was the direct cause of the following exception:\n\n{_TRACEBACK}"

Outlook = Literal[
    "progress",  # on its way: a node is being added, an image pulled
    "capacity",  # no node can be had for now
    "failing",  # broken, though it may heal
    "fatal",  # broken until somebody changes something
]
_SEVERITY = ("progress", "capacity", "failing", "fatal")


@dataclass(frozen=True)
class Trouble:
    """Why an instance is not running, in the platform's own words."""

    outlook: Outlook
    reason: str
    detail: str = ""

    def __str__(self) -> str:
        return f"{self.reason}: {self.detail}" if self.detail else self.reason


@dataclass(frozen=True)
class Instance:
    """One pod, or one local process."""

    name: str
    phase: Literal["pending", "running", "stopping"] = "pending"
    ready: bool = False
    restarts: int = 0
    last_exit: str = ""
    trouble: Trouble | None = None


@dataclass
class Unit:
    """A scheduler or a worker group, with its instances."""

    name: str
    declaration: Declaration
    replicas: int = 0
    instances: list[Instance] = field(default_factory=list)
    # Why instances cannot even be created, such as a quota.
    blocked: Trouble | None = None
    # Changes with anything that instances are started from.
    revision: str = ""

    @property
    def live(self) -> list[Instance]:
        return [instance for instance in self.instances if instance.phase != "stopping"]

    def trouble(self, ignoring: frozenset[str] = frozenset()) -> Trouble | None:
        """The worst trouble of the unit, or of any instance but those named."""
        troubles = [self.blocked, *(one.trouble for one in self.live if one.name not in ignoring)]
        return max(filter(None, troubles), key=lambda one: _SEVERITY.index(one.outlook), default=None)

    def to_message(self) -> dict[str, Any]:
        return asdict(self) | {"declaration": self.declaration.to_json()}

    @classmethod
    def from_message(cls, data: dict[str, Any]) -> "Unit":
        def trouble(fields: dict[str, Any] | None) -> Trouble | None:
            return from_fields(Trouble, fields) if fields else None

        return cls(
            name=data["name"],
            declaration=Declaration.from_json(data["declaration"]),
            replicas=data["replicas"],
            instances=[
                from_fields(Instance, one | {"trouble": trouble(one["trouble"])}) for one in data["instances"]
            ],
            blocked=trouble(data["blocked"]),
        )


def crash(failures: int, ending: str, log: str) -> Trouble:
    tail = "\n".join(log.rstrip().splitlines()[-_LINES_OF_A_CRASH:])
    # Dask's last words are "Scheduler failed to start", a whole traceback after the reason.
    before, chained, after = log.rpartition(_CHAINED)
    if chained and before.strip() and _TRACEBACK not in after:
        tail += f"\nCaused by {before.splitlines()[-1]}"
    last_lines = f" Its last lines:\n{tail}" if tail else ""
    outlook: Outlook = "fatal" if failures >= CRASH_LIMIT else "failing"
    return Trouble(outlook, "CrashLoopBackOff", f"the process ended with {ending}.{last_lines}")
