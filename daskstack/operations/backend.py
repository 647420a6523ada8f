"""What the commands need of the place where a stack runs, beyond what its controller tells."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from daskstack.operations.log_order import Line
from daskstack.user_code.code import NO_CODE, Code

Tell = Callable[[str], None]
Show = Callable[[Line], None]


@dataclass(frozen=True)
class DirectJob:
    """What `run` starts by itself in a stack of an earlier release, whose controller takes no jobs."""

    model: str
    script: Path
    arguments: list[str]
    cores: float
    memory: int
    detach: bool
    code: Code = field(default_factory=lambda: NO_CODE)


@dataclass(frozen=True)
class LogQuery:
    """Without a model, the controller's log."""

    model: str | None
    group: str | None
    # The earlier lines to show of each log. None is all.
    tail: int | None
    follow: bool
    since: float = 0


class Backend(ABC):
    @abstractmethod
    async def read_logs(self, query: LogQuery, show: Show) -> None: ...

    @abstractmethod
    async def run_directly(self, job: DirectJob, tell: Tell) -> int:
        """Print the script's output, and return its exit status. Cancelling this ends the job."""
