"""What a scheduler knows of one instance of a worker group.

    STARTING -> SERVING <-> RESTARTING
                 |    ^
                 v    |
          DRAINING -> RESUMING          any state with workers
                 |                               |
                 v                               v
              DRAINED <--------------------> TERMINATING

The registry makes the changes that follow from workers joining and leaving, and the drain manager the rest.
"""

import asyncio
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from distributed.scheduler import WorkerState

from daskstack.protocol.units import Instance


class State(Enum):
    STARTING = auto()  # no worker of it has joined yet
    SERVING = auto()
    RESTARTING = auto()  # its workers have died, so its image is known to start
    DRAINING = auto()  # surplus, and being emptied; it may yet be wanted back
    RESUMING = auto()  # wanted back, or impossible to empty
    TERMINATING = auto()  # being emptied, and will end whether or not that succeeds
    DRAINED = auto()  # empty, and for the controller to delete


@dataclass(eq=False)
class InstanceRecord:
    name: str
    group: str
    state: State = State.STARTING
    # One for each process: a pod with several GPUs has several.
    workers: list[WorkerState] = field(default_factory=list)
    # The controller's latest view. None if the controller does not list the instance.
    pod: Instance | None = None
    # The protocol of its workers, which is older than the scheduler's during an upgrade.
    version: int = 1
    # Carries out DRAINING, RESUMING and TERMINATING.
    drain: "asyncio.Task[None] | None" = None
    # Passes a pod's deletion on to its workers.
    stop: "asyncio.Task[None] | None" = None
    # Why its latest drain was given up, and when another may be tried.
    drain_failure: str | None = None
    next_drain_at: float = 0
    # The two halves of its latest death. Dask knows the tasks and the controller the cause, in either order.
    tasks_at_death: frozenset[Any] | None = None
    cause_of_death: str | None = None
