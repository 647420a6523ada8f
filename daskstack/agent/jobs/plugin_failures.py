"""In a scheduler: tells a job that its plugin failed on a worker which joined later."""

from typing import Any

from distributed import Scheduler
from distributed.comm.core import Comm

from daskstack.agent.dask_internals import job_hooks
from daskstack.agent.instances.registry import group_of
from daskstack.agent.jobs.owners import Owners
from daskstack.agent.jobs.plugins import WORKERS, JobPlugins
from daskstack.agent.news import News
from daskstack.protocol import rpc
from daskstack.protocol.jobs import PLUGIN_TOPIC, CheckPlugins, PluginFailure
from daskstack.protocol.messages import from_data


class PluginFailures:
    def __init__(self, scheduler: Scheduler, owners: Owners, plugins: JobPlugins, news: News) -> None:
        self._scheduler, self._owners, self._plugins, self._news = scheduler, owners, plugins, news

    def register(self) -> None:
        job_hooks.divert_events(self._scheduler, PLUGIN_TOPIC, self._hear)
        rpc.register(self._scheduler, CheckPlugins, self._check)

    def _hear(self, address: str, message: Any) -> None:
        failure, group = from_data(PluginFailure, message), self._group_at(address)
        text = _wording(group, failure.name, failure.error)
        registration = self._plugins.in_force(WORKERS, failure.name)
        if registration is None or registration.jobs is None:
            self._news.tell_incident(text)
        elif group not in registration.told:
            registration.told.add(group)
            self._news.repeat(text, [job.client for job in registration.jobs if job.is_connected])

    async def _check(self, request: CheckPlugins, comm: Comm) -> str | None:
        """Other jobs' tasks run on, since they never asked for the plugin."""
        owners = set(self._owners.of(request.key))
        for name, error in request.failures.items():
            plugin = self._plugins.in_force(WORKERS, name)
            if plugin and plugin.is_certain and owners and owners <= (plugin.jobs or set()):
                return (
                    f"{_wording(self._group_at(request.address), name, error)}\n"
                    f"Register one that works under that name, or call unregister_worker_plugin({name!r})."
                )
        return None

    def _group_at(self, address: str) -> str:
        worker = self._scheduler.workers.get(address)
        return (group_of(worker) if worker else None) or address


def _wording(group: str, name: str, error: str) -> str:
    return f"{group}: the setup of the plugin {name!r} failed on a worker. {error}"
