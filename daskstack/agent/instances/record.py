"""What a scheduler knows of one instance of a worker group.

The registry makes the changes of state that follow from workers joining and leaving. The health monitor
makes those that follow from faults, and the drain manager the rest. docs/architecture.md has them all.
"""

import asyncio
import math
from dataclasses import dataclass, field
from enum import Enum, auto

from distributed.scheduler import WorkerState

from daskstack.agent.instances.faults import Fault
from daskstack.protocol.units import Instance


class State(Enum):
    STARTING = auto()  # no worker of it has joined yet
    SERVING = auto()
    BLOCKED = auto()  # cannot take a task for now, and may recover
    REPLACING = auto()  # being emptied, so that it can start over without its fault
    RESTARTING = auto()  # its workers have left, so its image is known to start
    DROPPED = auto()  # its workers have not come back, and it is for the controller to kill
    DRAINING = auto()  # surplus, and being emptied; it may yet be wanted back
    RESUMING = auto()  # wanted back, or impossible to empty
    TERMINATING = auto()  # being emptied, and will end whether or not that succeeds
    DRAINED = auto()  # empty, and for the controller to delete


EMPTYING = (State.DRAINING, State.REPLACING, State.TERMINATING)
# These have joined and will stay, but are no supply.
IMPAIRED = (State.BLOCKED, State.REPLACING)


@dataclass(eq=False)
class InstanceRecord:
    name: str
    group: str
    state: State = State.STARTING
    # One for each process: a pod with several GPUs has several.
    workers: list[WorkerState] = field(default_factory=list)
    # The controller's latest view. None if the controller does not list the instance.
    pod: Instance | None = None
    # Whether the controller has listed the instance, and no longer does.
    is_gone: bool = False
    # The protocol of its workers, which is older than the scheduler's during an upgrade.
    version: int = 1
    # Why it is BLOCKED or REPLACING.
    fault: Fault | None = None
    # While RESTARTING, when it counts as DROPPED.
    rejoin_by: float = math.inf
    # While it is being emptied: the bytes that only it holds, and those of them that have nowhere to go.
    stranded_bytes: int = 0
    homeless_bytes: int = 0
    # Whether its results call for a new instance of its own group.
    needs_successor: bool = False
    # Passes a pod's deletion on to its workers.
    stop: "asyncio.Task[None] | None" = None
    # Why its latest drain was given up, and when another may be tried.
    drain_failure: str | None = None
    next_drain_at: float = 0

    @property
    def is_deleted(self) -> bool:
        return self.pod is not None and self.pod.phase == "stopping"

    @property
    def is_doomed(self) -> bool:
        """Its process may be killed at any moment, so it must be given no task and no result."""
        return self.is_deleted or self.is_gone

    @property
    def is_running_tasks(self) -> bool:
        """Tasks that somebody wants, and that will end without waiting for others."""
        return any(len(worker.processing) > len(worker.long_running) for worker in self.workers)

    @property
    def seconds_left(self) -> float:
        """Until its running tasks are likely to have ended. One that is overdue by t needs t more."""
        running = (one for worker in self.workers for one in worker.executing.items())
        return max((abs(max(task.prefix.duration_average, 0) - age) for task, age in running), default=0)
