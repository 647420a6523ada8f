"""Takes over a scheduler's registration of plugins, for which Dask keeps no owner."""

import contextlib
import inspect
from collections.abc import Callable
from typing import Any, Protocol

from distributed import Scheduler, SchedulerPlugin
from distributed.comm.core import Comm
from distributed.protocol import pickle


class Registrar(Protocol):
    """Has the signatures of Dask's methods."""

    def serving(self, comm: Comm) -> contextlib.AbstractContextManager[None]:
        """Surrounds a client's request, and so all that a plugin registers as it starts."""

    async def add_to_scheduler(self, plugin: Any, name: str | None, idempotent: bool) -> None: ...

    async def add_to_workers(self, plugin: bytes, name: str, idempotent: bool) -> Any: ...

    async def add_to_nannies(self, plugin: bytes, name: str, idempotent: bool) -> Any: ...

    async def remove_from_scheduler(self, name: str) -> None: ...

    async def remove_from_workers(self, name: str) -> Any: ...


class DasksPlugins:
    """Dask's own ways to add and remove plugins, which `hand_to` replaces."""

    def __init__(self, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._add_to_scheduler = scheduler.register_scheduler_plugin
        self._add_to_workers = scheduler.register_worker_plugin
        self._add_to_nannies = scheduler.register_nanny_plugin
        self._remove_from_workers = scheduler.unregister_worker_plugin

    def hand_to(self, registrar: Registrar) -> None:
        async def add_to_scheduler(plugin: Any, name: str | None = None, idempotent: bool = False) -> None:
            await registrar.add_to_scheduler(plugin, name, idempotent)

        async def add_to_workers(comm: Any, plugin: bytes, name: str, idempotent: bool = False) -> Any:
            return await registrar.add_to_workers(plugin, name, idempotent)

        async def add_to_nannies(comm: Any, plugin: bytes, name: str, idempotent: bool = False) -> Any:
            return await registrar.add_to_nannies(plugin, name, idempotent)

        async def remove_from_workers(comm: Any, name: str) -> Any:
            return await registrar.remove_from_workers(name)

        def handler(method: Callable[..., Any]) -> Callable[..., Any]:
            takes_comm = "comm" in inspect.signature(method).parameters

            async def handle(comm: Comm, **request: Any) -> Any:
                with registrar.serving(comm):
                    return await (method(comm, **request) if takes_comm else method(**request))

            return handle

        methods: dict[str, Callable[..., Any]] = {
            "register_scheduler_plugin": add_to_scheduler,
            "register_worker_plugin": add_to_workers,
            "register_nanny_plugin": add_to_nannies,
            "unregister_scheduler_plugin": registrar.remove_from_scheduler,
            "unregister_worker_plugin": remove_from_workers,
        }
        for name, method in methods.items():
            setattr(self._scheduler, name, method)
            self._scheduler.handlers[name] = handler(method)

    async def add_to_scheduler(self, plugin: Any, name: str | None, idempotent: bool = False) -> None:
        await self._add_to_scheduler(plugin, name, idempotent=idempotent)

    async def add_to_workers(self, plugin: bytes, name: str, idempotent: bool = False) -> dict[str, Any]:
        return await self._add_to_workers(None, plugin, name, idempotent=idempotent)

    async def add_to_nannies(self, plugin: bytes, name: str, idempotent: bool) -> dict[str, Any]:
        return await self._add_to_nannies(None, plugin, name, idempotent=idempotent)

    async def remove_from_workers(self, name: str) -> dict[str, Any]:
        return await self._remove_from_workers(None, name)

    def on_workers(self, name: str) -> bytes | None:
        return self._scheduler.worker_plugins.get(name)


def load(plugin: Any) -> Any:
    return plugin if isinstance(plugin, SchedulerPlugin) else pickle.loads(plugin)
