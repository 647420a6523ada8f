"""In a worker: notes the plugins that failed, and keeps from running the tasks that count on them."""

import logging
from typing import Any

from distributed import Worker

from daskstack.agent import missing_modules
from daskstack.agent.dask_internals import execution, failures
from daskstack.agent.dask_internals.execution import Execute, Key, Outcome
from daskstack.agent.jobs import uploads
from daskstack.errors import WorkerStartError, printable
from daskstack.protocol import rpc
from daskstack.protocol.jobs import PLUGIN_TOPIC, CheckPlugins, PluginFailure
from daskstack.protocol.messages import to_data

logger = logging.getLogger("distributed.daskstack")

_LONGEST_ERROR = 2000


class WorkerPlugins:
    def __init__(self, worker: Worker, group: str) -> None:
        self._worker, self._group = worker, group
        self._add_by_dask, self._remove_by_dask = worker.plugin_add, worker.plugin_remove
        # Errors by plugin.
        self._failures: dict[str, str] = {}
        worker.plugin_add = self._add_on_joining  # type: ignore[method-assign]
        worker.handlers |= {"plugin-add": self._add, "plugin-remove": self._remove}
        execution.around_tasks(worker, self._execute)

    async def _add_on_joining(self, plugin: Any, name: str | None = None, catch_errors: bool = True) -> Any:
        """Dask would only log a failed setup, and would end the worker for a plugin that it cannot load."""
        if name is None or not catch_errors:
            return await self._add_by_dask(plugin, name, catch_errors)
        reply = await self._add(plugin, name)
        if name in self._failures:
            self._worker.log_event(PLUGIN_TOPIC, to_data(PluginFailure(name, self._failures[name])))
        return reply

    async def _add(self, plugin: Any, name: str) -> Any:
        try:
            reply = await self._add_by_dask(plugin, name, catch_errors=False)
        except Exception as error:
            missing_modules.explain(error, self._group)
            self._failures[name] = printable(f"{type(error).__name__}: {error}"[:_LONGEST_ERROR])
            return failures.as_reply(error)
        self._failures.pop(name, None)
        return reply

    async def _remove(self, name: str) -> Any:
        plugin, has_failed = self._worker.plugins.get(name), self._failures.pop(name, None) is not None
        reply = await self._remove_by_dask(name) if plugin is not None or not has_failed else None
        try:
            await uploads.withdraw(self._worker, plugin, self._worker.plugins.values())
        except Exception:
            logger.exception("The upload %s could not be taken back", name)
        # A teardown that follows a failed setup is likely to fail too.
        return {"status": "OK"} if has_failed else reply

    async def _execute(self, key: Key, execute: Execute) -> Outcome:
        if self._failures:
            request = CheckPlugins(self._worker.address, key, dict(self._failures))
            try:
                refusal = await rpc.call(self._worker.scheduler, request)
            except OSError:
                return execution.rescheduled(key)
            if refusal:
                return execution.failed(self._worker, key, WorkerStartError(refusal))
        return await execute()
