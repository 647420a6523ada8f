"""A worker's registration with its scheduler: preparing for it, and turning it down."""

import time
from collections.abc import Awaitable, Callable, Mapping
from typing import Any

from distributed import Scheduler, Worker
from distributed.comm.core import Comm

_TRY_AGAIN = "the scheduler has changed its code, so this worker prepares again"


def before_joining(
    worker: Worker, prepare: Callable[[], Awaitable[None]], key: str, describe: Callable[[], str]
) -> None:
    """The scheduler finds what `describe` returns in the worker's `extra[key]`."""
    register = worker._register_with_scheduler
    worker.startup_information[key] = lambda _: describe()

    async def prepare_and_register() -> None:
        while True:
            await prepare()
            try:
                return await register()
            except ValueError as refusal:
                if _TRY_AGAIN not in str(refusal):
                    raise

    worker._register_with_scheduler = prepare_and_register  # type: ignore[method-assign]


def admit_workers(scheduler: Scheduler, is_prepared: Callable[[Mapping[str, Any]], bool]) -> None:
    """`is_prepared` gets a worker's `extra`. A plugin would learn of the worker only once it has tasks."""
    add_worker = scheduler.handlers["register-worker"]

    async def add_if_prepared(comm: Comm, **message: Any) -> Any:
        if is_prepared(message.get("extra") or {}):
            return await add_worker(comm, **message)
        return await comm.write({"status": "error", "message": _TRY_AGAIN, "time": time.time()})

    scheduler.handlers["register-worker"] = add_if_prepared
