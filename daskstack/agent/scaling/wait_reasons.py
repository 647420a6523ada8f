"""What to tell users whose work waits for a group, and when to give up. Pure."""

from dataclasses import dataclass

from daskstack.errors import count
from daskstack.protocol.units import Shape, Trouble

# A start that is over by now needs no comment.
QUIET_SECONDS = 3
REMINDER_SECONDS = 30
# The cluster autoscaler needs this long to say whether it will add a node.
STALL_SECONDS = 30
_NO_NODE_COMING = ("NotTriggerScaleUp", "FailedScaleUp")


@dataclass(frozen=True)
class Wait:
    """A group's workers and waiting tasks at one step. `seconds` is how long a worker has been missing."""

    shape: Shape
    serving: int = 0
    target: int = 0
    ceiling: int = 0
    tasks: int = 0
    seconds: float = 0
    trouble: Trouble | None = None
    controller_is_away: bool = False

    @property
    def reason(self) -> str | None:
        if self.tasks and not self.ceiling and not self.serving:
            return "held at 0 workers by scale() or adapt(); raise that to run its tasks"
        if self.serving >= self.target:
            return None
        if self.controller_is_away:
            return "waiting for the stack's controller to come back"
        return str(self.trouble or "starting")

    @property
    def is_stalled(self) -> bool:
        """Whether another group should take the work meanwhile."""
        if self.serving >= self.target or self.trouble is None or self.trouble.outlook == "progress":
            return False
        is_final = self.trouble.outlook == "fatal" or self.trouble.reason in _NO_NODE_COMING
        return is_final or self.seconds >= min(STALL_SECONDS, self.shape.start_timeout)

    @property
    def failure(self) -> str | None:
        """Why waiting tasks should fail. None while a worker serves, since it will get through them."""
        return None if self.serving else self.shortfall

    @property
    def shortfall(self) -> str | None:
        """Why waiting for the missing workers is pointless."""
        if self.serving >= self.target:
            return None
        if self.trouble and self.trouble.outlook == "fatal":
            return f"The workers of the group {self.shape.name!r} cannot start. {self.trouble}"
        if self.seconds >= self.shape.start_timeout:
            limit = f"its start_timeout of {self.shape.start_timeout:g} s"
            return f"The group {self.shape.name!r} got no new worker within {limit}. Last seen: {self.reason}"
        return None

    def __str__(self) -> str:
        tasks = f", {count(self.tasks, 'task')} waiting" if self.tasks else ""
        return f"{self.shape.name}: {self.serving} of {self.target} workers{tasks}: {self.reason}"


class Narrator:
    """Decides when news is told: once it has lasted a moment, when it changes, and as a reminder."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._told: str | None = None
        self._told_at = 0.0

    def should_tell(self, news: str | None, now: float, reminder: float = REMINDER_SECONDS) -> bool:
        if not news:
            self._since = self._told = None
            return False
        self._since = now if self._since is None else self._since
        pause = reminder if news == self._told else QUIET_SECONDS if self._told else 0
        if now - self._since < QUIET_SECONDS or now - self._told_at < pause:
            return False
        self._told, self._told_at = news, now
        return True
