"""In a scheduler: a job's plugins and uploads last as long as the job."""

import asyncio
import contextlib
import inspect
import logging
import weakref
from collections.abc import Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NoReturn

from distributed import Scheduler
from distributed.comm.core import Comm

from daskstack.agent import missing_modules
from daskstack.agent.dask_internals import job_hooks, plugin_hooks
from daskstack.agent.jobs import refusals, uploads
from daskstack.agent.jobs.owners import Job, Owners
from daskstack.errors import DaskStackError
from daskstack.loops import supervise

logger = logging.getLogger("distributed.daskstack")

SCHEDULER, WORKERS = "scheduler", "workers"
_OWN_PLUGINS = ("daskstack", "daskstack-tasks")
_POLL_SECONDS = 0.25
# How long a new job waits for the teardown of an earlier one's plugins.
_SETTLE_SECONDS = 5
_MOST_FAILED_UPLOADS = 100


@dataclass(eq=False)
class Registration:
    place: str
    name: str
    # For workers, its pickle.
    plugin: Any
    # None for a plugin of Dask's or of the image's, which a job's has displaced for now.
    jobs: set[Job] | None
    # False if it is unknown which of `jobs` registered it.
    is_certain: bool = True
    # Those that it made as it started.
    children: list["Registration"] = field(default_factory=list)
    # The groups whose failure to set it up has been told.
    told: set[str] = field(default_factory=set)


@dataclass(frozen=True)
class _Request:
    jobs: frozenset[Job]
    is_certain: bool
    parent: Registration | None = None


# None for what Dask and the image's preloads register, which stays.
_request: ContextVar[_Request | None] = ContextVar("daskstack_plugin_request", default=None)


class JobPlugins:
    def __init__(self, scheduler: Scheduler, owners: Owners) -> None:
        self._scheduler, self._owners = scheduler, owners
        # Oldest first. Of those with one place and name, the last is in force.
        self._registrations: list[Registration] = []
        self._locks: weakref.WeakValueDictionary[str, asyncio.Lock] = weakref.WeakValueDictionary()
        self._failed_uploads: list[str] = []
        self._endings: dict[Job, asyncio.Task[None]] = {}
        self._dask = plugin_hooks.DasksPlugins(scheduler)
        self._dask.hand_to(self)

    def in_force(self, place: str, name: str) -> Registration | None:
        return next(reversed(self._named(place, name)), None)

    async def run(self) -> NoReturn:
        """For the jobs whose tasks outlast their clients."""
        while True:
            await asyncio.sleep(_POLL_SECONDS)
            self.end_finished_jobs()

    def end_finished_jobs(self) -> None:
        for job in {job for one in self._registrations for job in one.jobs or ()} - self._endings.keys():
            if self._owners.is_over(job):
                self._begin_ending(job)

    async def settle(self) -> None:
        """Wait until nothing is left of the jobs that are over, unless a teardown hangs."""
        self.end_finished_jobs()
        if self._endings:
            await asyncio.wait(self._endings.values(), timeout=_SETTLE_SECONDS)

    @contextlib.contextmanager
    def serving(self, comm: Comm) -> Iterator[None]:
        connected = self._owners.connected
        if client := job_hooks.client_behind(comm):
            request = _Request(frozenset([connected.get(client) or Job(client, is_connected=False)]), True)
        else:
            jobs = frozenset(self._owners.at_work() or [Job("", is_connected=False)])
            request = _Request(jobs, is_certain=len(jobs) == 1)
        token = _request.set(request)
        try:
            yield
        finally:
            _request.reset(token)

    async def add_to_scheduler(self, plugin: Any, name: str | None, idempotent: bool) -> None:
        if (request := _request.get()) is None or name is None:
            await self._dask.add_to_scheduler(plugin, name, idempotent)
            return
        _protect(name)
        try:
            plugin = plugin_hooks.load(plugin)
            refusals.check_scheduler_plugin(plugin)
            await self._start(request, plugin, name, idempotent)
        except Exception as error:
            missing_modules.explain(error, None)
            if uploads.filename_of(plugin):
                # The upload's other half, for the workers, comes before or after this one.
                self._failed_uploads = [*self._failed_uploads[-_MOST_FAILED_UPLOADS:], name]
                await self._release(self._named(WORKERS, name), request.jobs)
            raise
        if filename := uploads.filename_of(plugin):
            earlier = {one.name for one in self._registrations if uploads.filename_of(one.plugin) == filename}
            superseded = [one for one in self._registrations if one.name in earlier - {name}]
            await self._release(superseded if request.is_certain else [], request.jobs)

    async def add_to_workers(self, plugin: bytes, name: str, idempotent: bool) -> Any:
        if (request := _request.get()) is None:
            return await self._dask.add_to_workers(plugin, name, idempotent)
        async with self._lock(WORKERS, name):
            present = self._dask.on_workers(name)
            if name in self._failed_uploads:
                return {}
            if idempotent and present is not None:
                _share(self.in_force(WORKERS, name), request.jobs)
                return {}
            registration = self._record(request, WORKERS, name, plugin, present)
            replies = await self._dask.add_to_workers(plugin, name)
            # The client raises this error, so it must not be left with half a plugin.
            if any(reply["status"] == "error" for reply in replies.values()):
                await self._remove(registration)
            return replies

    async def add_to_nannies(self, plugin: bytes, name: str, idempotent: bool) -> Any:
        if _request.get() is None:
            return await self._dask.add_to_nannies(plugin, name, idempotent)
        loaded = None
        with contextlib.suppress(Exception):
            loaded = plugin_hooks.load(plugin)
        raise refusals.nanny_refusal(name, loaded)

    async def remove_from_scheduler(self, name: str) -> None:
        _protect(name)
        if not await self._leave_to_others(SCHEDULER, name):
            self._forget(SCHEDULER, name)
            self._scheduler.remove_plugin(name)

    async def remove_from_workers(self, name: str) -> Any:
        if await self._leave_to_others(WORKERS, name):
            return {}
        self._forget(WORKERS, name)
        return await self._dask.remove_from_workers(name)

    async def _start(self, request: _Request, plugin: Any, name: str, idempotent: bool) -> None:
        async with self._lock(SCHEDULER, name):
            present = self._scheduler.plugins.get(name)
            if idempotent and present is not None:
                _share(self.in_force(SCHEDULER, name), request.jobs)
                return
            registration = self._record(request, SCHEDULER, name, plugin, present)
            token = _request.set(_Request(request.jobs, request.is_certain, registration))
            try:
                await self._dask.add_to_scheduler(plugin, name)
            except Exception:
                await self._remove(registration, has_started=False)
                await self._release(registration.children, request.jobs)
                raise
            finally:
                _request.reset(token)

    def _record(self, request: _Request, place: str, name: str, plugin: Any, present: Any) -> Registration:
        if present is not None and not self._named(place, name):
            self._registrations.append(Registration(place, name, present, None))
        for earlier in self._named(place, name) if place == WORKERS and request.is_certain else ():
            if earlier.jobs == set(request.jobs):
                self._registrations.remove(earlier)
        registration = Registration(place, name, plugin, set(request.jobs), request.is_certain)
        self._registrations.append(registration)
        if request.parent:
            request.parent.children.append(registration)
        return registration

    async def _leave_to_others(self, place: str, name: str) -> bool:
        """A job that unregisters a plugin withdraws only its own claim, if another job has one."""
        request, named = _request.get(), self._named(place, name)
        claimants = {job for one in named for job in one.jobs or ()}
        if request is None or not request.is_certain or not request.jobs < claimants:
            return False
        await self._release(named, request.jobs)
        return True

    def _begin_ending(self, job: Job) -> None:
        async def end() -> None:
            _request.set(None)
            # The scheduler's plugins go first, since they may unregister what they gave the workers.
            for place in (SCHEDULER, WORKERS):
                await self._release(
                    [one for one in self._registrations if one.place == place], frozenset([job])
                )
            del self._endings[job]

        self._endings[job] = supervise("The teardown of a job's plugins", end)

    async def _release(self, registrations: list[Registration], jobs: frozenset[Job]) -> None:
        for one in reversed(registrations):
            if one.jobs and not one.jobs.isdisjoint(jobs):
                async with self._lock(one.place, one.name):
                    one.jobs -= jobs
                    if not one.jobs and one in self._registrations:
                        await self._remove(one)

    async def _remove(self, registration: Registration, *, has_started: bool = True) -> None:
        """The one that it displaced comes back into force."""
        place, name = registration.place, registration.name
        was_in_force = self.in_force(place, name) is registration
        with contextlib.suppress(ValueError):
            self._registrations.remove(registration)
        earlier = self.in_force(place, name)
        try:
            if place == SCHEDULER:
                await self._stop(registration, earlier, has_started=has_started)
            elif was_in_force and earlier is None:
                await self._dask.remove_from_workers(name)
            elif was_in_force and earlier and earlier.plugin != registration.plugin:
                await self._dask.add_to_workers(earlier.plugin, name)
        except Exception:
            logger.exception("The teardown of the plugin %s failed", name)

    async def _stop(
        self, registration: Registration, earlier: Registration | None, has_started: bool
    ) -> None:
        plugins, plugin = self._scheduler.plugins, registration.plugin
        if plugins.get(registration.name) is plugin and earlier:
            plugins[registration.name] = earlier.plugin
        elif plugins.get(registration.name) is plugin:
            del plugins[registration.name]
        await uploads.withdraw(self._scheduler, plugin, [one.plugin for one in self._registrations])
        for ending in (plugin.before_close, plugin.close) if has_started else ():
            if inspect.isawaitable(result := ending()):
                await result

    def _forget(self, place: str, name: str) -> None:
        for one in self._named(place, name):
            self._registrations.remove(one)

    def _named(self, place: str, name: str) -> list[Registration]:
        return [one for one in self._registrations if (one.place, one.name) == (place, name)]

    def _lock(self, place: str, name: str) -> asyncio.Lock:
        """One job's teardown must reach the workers before another's setup of the same name."""
        return self._locks.setdefault(f"{place} {name}", asyncio.Lock())


def _share(registration: Registration | None, jobs: frozenset[Job]) -> None:
    if registration and registration.jobs is not None:
        registration.jobs |= jobs
        for child in registration.children:
            _share(child, jobs)


def _protect(name: str) -> None:
    if name in _OWN_PLUGINS:
        raise DaskStackError(f"The plugin {name!r} is daskstack's own, and cannot be replaced or removed.")
