"""Keeps a scheduler and its workers on one version of users' code, and changes it only between jobs."""

import asyncio
import logging
import math
from collections import deque
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, NoReturn

from distributed import Scheduler
from distributed.comm.core import Comm
from distributed.protocol.serialize import to_serialize

from daskstack.agent.clock import Clock
from daskstack.agent.controller_link import Link
from daskstack.agent.dask_internals import joining
from daskstack.agent.news import News
from daskstack.agent.scaling.idle import users_clients
from daskstack.protocol import rpc
from daskstack.protocol.code import WORKERS_CODE, CurrentCode, GetCode, Join, JoinState
from daskstack.protocol.messages import from_data
from daskstack.protocol.reports import for_up_to
from daskstack.protocol.scheduler_controller import Demand, Supply
from daskstack.protocol.scheduler_worker import INTRODUCTION
from daskstack.user_code.code import Code
from daskstack.user_code.install import image_has, lacking
from daskstack.user_code.manifest import Manifest
from daskstack.user_code.store import CodeStore, is_image_mutable

logger = logging.getLogger("distributed.daskstack")

# After a restart for one job's code, that job has this long to return before another's may take its place.
PROMISE_SECONDS = 5
# The end of a job reaches the scheduler within this time of the same program's next `connect`.
_PARTING_SECONDS = 0.1
_NAMES_KEPT = 32
# For the answer to leave before the process starts over.
_FLUSH_SECONDS = 0.005


class Generation:
    """Stands between the agent and its link, and adds to each `Demand` what it knows."""

    def __init__(
        self,
        scheduler: Scheduler,
        link: Link,
        store: CodeStore,
        clock: Clock,
        start_over: Callable[[], object],
    ) -> None:
        self._scheduler, self._link, self._store = scheduler, link, store
        self._clock, self._start_over = clock, start_over
        self.on_change: Callable[[], None] = lambda: None
        self._manifest = store.manifest()
        # Each `Join.code` that has turned out to be this code.
        self._names: deque[str] = deque(maxlen=_NAMES_KEPT)
        # The connections on which jobs have joined.
        self._holders: set[Comm] = set()
        self._promised_until = math.inf if store.active else 0
        self._is_restarting = self._has_served = self._is_outdated = False
        self._has_one_image = False
        rpc.register(scheduler, Join, self._join)
        rpc.register(scheduler, GetCode, self._give_code)
        joining.admit_workers(scheduler, self._has_this_code)

    @property
    def is_up(self) -> bool:
        return self._link.is_up

    async def run(self, on_supply: Callable[[Supply], None]) -> NoReturn:
        def take(supply: Supply) -> None:
            self._take_supply(supply)
            on_supply(supply)

        await self._link.run(take)

    async def tell(self, demand: Demand) -> None:
        is_used, codes = self._is_used(), [self._manifest.digest, *self._names]
        await self._link.tell(replace(demand, idle=demand.idle and not is_used, is_used=is_used, codes=codes))

    def _take_supply(self, supply: Supply) -> None:
        self._promised_until = min(self._promised_until, self._clock() + PROMISE_SECONDS)
        self._has_one_image = len({unit.image for unit in supply.units}) == 1
        timeout, was_outdated = supply.update_timeout, self._is_outdated
        self._is_outdated = timeout is not None
        if timeout is not None and not was_outdated and self._is_used():
            news = f"the model has a new version. This job goes on with the old one{for_up_to(timeout)}"
            News(self._scheduler).tell(news)

    def _is_used(self) -> bool:
        self._holders = {comm for comm in self._holders if not comm.closed()}
        scheduler = self._scheduler
        is_used = bool(self._holders or scheduler.tasks or users_clients(scheduler.clients))
        self._has_served |= is_used
        return is_used

    async def _join(self, request: Join, comm: Comm) -> JoinState:
        if request.code not in (self._manifest.digest, *self._names):
            if request.code and request.manifest is None:
                return "needs-manifest"
            manifest = from_data(Manifest, request.manifest) if request.code else Manifest()
            lacked = await asyncio.to_thread(lacking, manifest) if manifest.borrowed else []
            if lacked:
                return "lacks-files"
            if not manifest.matches(self._manifest) and await self._is_in_image(manifest):
                manifest = Manifest()
            if self._is_used() and not manifest.matches(self._manifest):
                await asyncio.sleep(_PARTING_SECONDS)
            if not manifest.matches(self._manifest) and (refusal := self._change(manifest, request)):
                return refusal
            self._names.append(request.code)
        if self._is_restarting:
            return "restarting"
        self._holders.add(comm)
        self._has_served, self._promised_until = True, 0
        self.on_change()
        return "joined"

    async def _is_in_image(self, manifest: Manifest) -> bool:
        """A group with an image of its own may have other files than this process sees."""
        return self._has_one_image and await asyncio.to_thread(
            image_has, manifest, is_mutable=is_image_mutable()
        )

    def _change(self, manifest: Manifest, request: Join) -> JoinState | None:
        """None if this process took the code as it ran. It never waits, so no job joins meanwhile."""
        if self._is_restarting:
            return "restarting"
        if self._is_used() or self._clock() < self._promised_until:
            return "busy"
        digest = manifest.digest
        if digest and digest not in self._store.digests():
            if request.archive is None:
                return "needs-archive"
            self._store.add(Code.from_archive(bytes(request.archive)))
        logger.info("Taking up %s", f"the code {digest}" if digest else "the image's own code")
        is_clean = self._store.choose(digest) and not self._has_served and not self._scheduler.workers
        if is_clean:
            self._manifest = self._store.manifest()
            self._names.clear()
            return None
        # The workers lose their scheduler, and so start over at the same time.
        self._is_restarting = True
        asyncio.get_running_loop().call_later(_FLUSH_SECONDS, self._start_over)
        return "restarting"

    async def _give_code(self, request: GetCode, comm: Comm) -> CurrentCode:
        digest = self._store.active
        if not digest or digest in request.stored:
            return CurrentCode(digest)
        # As a frame of its own, so that a thousand workers at once share one copy.
        return CurrentCode(digest, to_serialize(self._store.archive()))

    def _has_this_code(self, extra: Mapping[str, Any]) -> bool:
        """A worker that somebody started by hand is their own business."""
        is_ours = INTRODUCTION in extra
        return not is_ours or (
            not self._is_restarting and extra.get(WORKERS_CODE, "") == self._manifest.digest
        )
