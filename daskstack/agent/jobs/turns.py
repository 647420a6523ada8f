"""Fair turns between the jobs of one scheduler."""

from distributed import Scheduler

from daskstack.agent.clock import Clock
from daskstack.agent.instances.registry import Registry
from daskstack.agent.jobs.owners import Owners
from daskstack.agent.routing.router import Router


class Turns:
    def __init__(
        self, scheduler: Scheduler, registry: Registry, router: Router, owners: Owners, clock: Clock
    ) -> None:
        self._scheduler, self._registry, self._router = scheduler, registry, router
        self._owners, self._clock = owners, clock

    def install(self) -> None:
        pass

    def step(self, now: float) -> None:
        pass
