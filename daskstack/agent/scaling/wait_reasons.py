"""What to tell users whose work waits for a group, and when to give up. Pure."""

from dataclasses import dataclass, field

from daskstack.agent.scaling.pool_queue import Queue
from daskstack.protocol.constants import MOST_WORKERS
from daskstack.protocol.progress import STEP_WORDS, Progress, describe_step, headcount
from daskstack.protocol.units import NO_NODE_COMING, UNSCHEDULABLE, Shape, Trouble, step_of

# A wait that is over by now needs no comment.
QUIET_SECONDS = 3
REMINDER_SECONDS = 30
# The cluster autoscaler needs this long to say whether it will add a node.
STALL_SECONDS = 30


@dataclass(frozen=True)
class Impaired:
    """A group's instances that have joined, but cannot take a task."""

    count: int = 0
    # The fault of one of them, as a sentence without its full stop.
    text: str = ""
    # Whether one of them runs a task that will end by itself.
    is_working: bool = False


@dataclass(frozen=True)
class Wait:
    """A group's workers and waiting tasks at one step. `seconds` is how long a worker has been missing."""

    shape: Shape
    serving: int = 0
    # How many should serve.
    target: int = 0
    ceiling: int = 0
    tasks: int = 0
    seconds: float = 0
    trouble: Trouble | None = None
    controller_is_away: bool = False
    impaired: Impaired = Impaired()
    # For how long tasks have waited while the group ran nothing, and was impaired or held at zero.
    stuck_seconds: float = 0
    # Whether the ready tasks are more than the serving workers can run at once.
    is_full: bool = False
    # Whether tasks have waited for a moment in which none has ended.
    is_held_up: bool = False
    # Whether the ceiling comes from the limit of a model's workers.
    is_capped: bool = False
    # How long a start like that of the longest missing worker takes. 0 until one has been measured.
    usual_seconds: float = 0
    queue: Queue = field(default_factory=Queue)
    # Whether it asks for one more instance than is wanted, for the results of one that must restart.
    needs_successor: bool = False

    @property
    def reason(self) -> str | None:
        """Without the time so far, so that no report changes merely because time passes."""
        return self._reason(None)

    @property
    def progress(self) -> Progress | None:
        """None unless a start is all that there is to tell."""
        if self.serving >= self.target or self.controller_is_away or self.impaired.count or not self.ceiling:
            return None
        doing, trouble = STEP_WORDS[step_of(self.trouble)], "" if self._is_on_course else str(self.trouble)
        figures = (self.shape.name, self.serving, self.target, self.tasks)
        return Progress(doing, self.seconds, self.usual_seconds, trouble, *figures)

    @property
    def _is_on_course(self) -> bool:
        if self.trouble is None or self.trouble.outlook == "progress":
            return True
        # Each pod that gets a new node is unschedulable first.
        return self.trouble.reason == UNSCHEDULABLE and self.shape.adds_nodes and not self.is_stalled

    def _reason(self, seconds: float | None) -> str | None:
        why_missing = self._why_missing(seconds) or self.queue.reason(is_timed=seconds is not None)
        if self.tasks and not self.ceiling and not self.serving and not self.impaired.count:
            return "held at 0 workers by scale() or adapt(); raise that to run its tasks"
        if not self.impaired.count:
            return why_missing or self._why_busy
        others = f" ({self.impaired.count - 1} more cannot work either)" if self.impaired.count > 1 else ""
        if why_missing:
            return f"{self.impaired.text}{others}. Another worker: {why_missing}"
        return f"{self.impaired.text}{others}" + (f". {self._limit}" if self.tasks and self.is_at_max else "")

    @property
    def is_only_busy(self) -> bool:
        """Whether nothing is amiss, and tasks wait their turn."""
        is_served = self.serving >= max(self.target, 1) and not self.impaired.count and not self.queue.kept
        is_in_line = is_served and bool(self.tasks and self.queue.workers)
        return is_in_line or (self._why_busy is not None and self.reason == self._why_busy)

    @property
    def is_at_max(self) -> bool:
        return self.serving + self.impaired.count >= self.ceiling

    @property
    def is_stalled(self) -> bool:
        """Whether another group should take the work meanwhile."""
        if self.queue.workers and self.serving >= self.target:
            is_all_ours = self.serving > 0 and not self.queue.is_behind_others
            return is_all_ours or self.queue.seconds >= min(STALL_SECONDS, self.shape.start_timeout)
        if self.serving >= self.target or self.trouble is None or self.trouble.outlook == "progress":
            return False
        is_final = self.trouble.outlook == "fatal" or self.trouble.reason in NO_NODE_COMING
        return is_final or self.seconds >= min(STALL_SECONDS, self.shape.start_timeout)

    @property
    def failure(self) -> str | None:
        """Why waiting tasks should fail. None while a worker works, since it will get through them."""
        if self.serving or self.impaired.is_working:
            return None
        if self.ceiling and not self.impaired.count:
            return self.shortfall or self.queue.failure
        if self.stuck_seconds < self.shape.start_timeout:
            return None
        return f"No worker of the group {self.shape.name!r} could work within {self._timeout}: {self.reason}"

    @property
    def shortfall(self) -> str | None:
        """Why waiting for the missing workers is pointless."""
        if self.serving >= self.target:
            return None
        if self.trouble and self.trouble.outlook == "fatal":
            return f"The workers of the group {self.shape.name!r} cannot start. {self.trouble}"
        if self.seconds >= self.shape.start_timeout:
            late = f"The group {self.shape.name!r} got no new worker within {self._timeout}"
            return f"{late}. Last seen: {self.reason}"
        return None

    def _why_missing(self, seconds: float | None) -> str | None:
        if self.serving >= self.target:
            return None
        if self.controller_is_away:
            return "waiting for the stack's controller to come back"
        step = step_of(self.trouble)
        if seconds is None and step == "process" and not self._is_on_course:
            return str(self.trouble)  # "starting" would add nothing
        return describe_step(STEP_WORDS[step], seconds, self.usual_seconds, str(self.trouble or ""))

    @property
    def _why_busy(self) -> str | None:
        if not self.serving or not (self.is_full or self.is_held_up):
            return None
        if not self.is_full:
            return "their workers are fetching their inputs, or are busy with other tasks"
        why_no_more = self._limit if self.is_at_max else "Another would come too late to help"
        return f"every worker is busy. {why_no_more}"

    @property
    def _limit(self) -> str:
        if self.is_capped:
            return f"A model may have {MOST_WORKERS:,} Dask workers in all its groups"
        if self.ceiling < self.shape.max:
            return f"The group is held at {self.ceiling} by scale() or adapt()"
        return f"The group is at its `max` of {self.ceiling}"

    @property
    def _timeout(self) -> str:
        return f"its start_timeout of {self.shape.start_timeout:g} s"

    def __str__(self) -> str:
        wanted = max(
            self.target + self.impaired.count + self.queue.workers, self.serving * bool(self.queue.kept)
        )
        return f"{headcount(self.shape.name, self.serving, wanted, self.tasks)}: {self._reason(self.seconds)}"


class Narrator:
    """Decides when news is told: once it has lasted a moment, when it changes, and as a reminder."""

    def __init__(self) -> None:
        self._since: float | None = None
        self._told: str | None = None
        self._told_at = 0.0
        self._is_routine = False

    def should_tell(
        self,
        news: str | None,
        now: float,
        reminder: float = REMINDER_SECONDS,
        quiet: float = QUIET_SECONDS,
        *,
        is_routine: bool = False,
    ) -> bool:
        """Routine news comes and goes all the time, so its return is told only when a reminder is due."""
        if not news:
            self._since, self._told = None, self._told if self._is_routine else None
            return False
        if is_routine and self._told and not self._is_routine:
            self._since, self._told = None, None  # a start has ended, and what follows must last in its turn
        self._since = now if self._since is None else self._since
        pause = reminder if news == self._told else QUIET_SECONDS if self._told else 0
        if now - self._since < quiet or now - self._told_at < pause:
            return False
        self._told, self._told_at, self._is_routine = news, now, is_routine
        return True

    def has_told(self, news: str | None, now: float) -> bool:
        """Whether this news has been told, and has lasted long enough to be told to a newcomer."""
        return news == self._told and self._since is not None and now - self._since >= QUIET_SECONDS
