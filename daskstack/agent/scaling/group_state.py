"""What the autoscaler remembers of one group from step to step."""

import math
from collections import deque
from dataclasses import dataclass, field

from daskstack.agent.instances.scale_down import ScaleDown
from daskstack.agent.scaling.starts import Outlook, Starts
from daskstack.agent.scaling.target import Bounds, Target
from daskstack.agent.scaling.wait_reasons import Narrator, Wait


class Shortage:
    """Since when each of a group's missing workers has been wanted."""

    def __init__(self) -> None:
        self._since: deque[float] = deque()
        self._present = 0

    def update(self, target: int, present: int, now: float) -> float:
        """Returns how long the oldest has been missing."""
        for _ in range(min(present - self._present, len(self._since))):
            self._since.popleft()
        self._present, missing = present, max(target - present, 0)
        while len(self._since) > missing:
            self._since.pop()
        self._since.extend([now] * (missing - len(self._since)))
        return now - self._since[0] if self._since else 0


@dataclass
class GroupState:
    wait: Wait
    starts: Starts
    outlook: Outlook = field(default_factory=lambda: Outlook(0, 0))
    target: Target = field(default_factory=Target)
    # The same without the idle timeout: what it does not give up for another model.
    busy: Target = field(default_factory=Target)
    shortage: Shortage = field(default_factory=Shortage)
    narrator: Narrator = field(default_factory=Narrator)
    bounds: Bounds = field(default_factory=lambda: Bounds(0, 0))
    scale_down: ScaleDown = field(default_factory=ScaleDown)
    # The workers that the work calls for, and those wanted once the bounds and the idle timeout apply.
    need: int = 0
    wanted: int = 0
    # Those of `wanted` that are not merely idle, and since when the pool has lacked room for some.
    claimed: int = 0
    queued_since: float = math.inf
    deadlocked_since: float = math.inf
    # When a task last ended, or no worker had one that had not started.
    progressed_at: float = math.inf
    # Since when tasks have waited while the group ran nothing, and was impaired or held at zero.
    stuck_since: float | None = None
    # Since when more workers have served than are wanted.
    surplus_since: float = math.inf
    # Whether it has one instance beyond its `max`, for the results of one that must restart.
    is_surging: bool = False
    # How often `wait` has come to a failure, and whether it is one still.
    failed_starts: int = 0
    is_failing: bool = False
    # The clients that have been told why the group's tasks wait.
    told: set[str] = field(default_factory=set)
