"""Dask on GKE from one file. ML jobs start at `connect`; platform code at `daskstack.components`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from daskstack.errors import (
    CodeError,
    ConnectError,
    DaskStackError,
    EnvironmentMismatchError,
    EnvironmentMismatchWarning,
    JobError,
    JobTimeoutError,
    OutOfMemoryError,
    PayloadError,
    RefError,
    RemoteError,
    RoutingError,
    ScaleError,
    SpecError,
    StackNotUpError,
    UnknownJobError,
    UnknownModelError,
    WorkerLostError,
    WorkerStartError,
    WorkerTimeoutError,
)

if TYPE_CHECKING:
    from daskstack.runtime.by_name.futures import Ref
    from daskstack.runtime.calls import model
    from daskstack.runtime.client import connect
    from daskstack.runtime.jobs.handle import Job, job, run
    from daskstack.runtime.report import report
    from daskstack.runtime.routing import current_group, on
    from daskstack.runtime.worker_cache import per_worker

__version__ = "0.2.0"
__all__ = [
    "CodeError",
    "ConnectError",
    "DaskStackError",
    "EnvironmentMismatchError",
    "EnvironmentMismatchWarning",
    "Job",
    "JobError",
    "JobTimeoutError",
    "OutOfMemoryError",
    "PayloadError",
    "Ref",
    "RefError",
    "RemoteError",
    "RoutingError",
    "ScaleError",
    "SpecError",
    "StackNotUpError",
    "UnknownJobError",
    "UnknownModelError",
    "WorkerLostError",
    "WorkerStartError",
    "WorkerTimeoutError",
    "connect",
    "current_group",
    "job",
    "model",
    "on",
    "per_worker",
    "report",
    "run",
]

# Loaded on first use, so the controller and most commands never pay for importing Dask.
_LAZY = {
    "Ref": "daskstack.runtime.by_name.futures",
    "Job": "daskstack.runtime.jobs.handle",
    "connect": "daskstack.runtime.client",
    "current_group": "daskstack.runtime.routing",
    "job": "daskstack.runtime.jobs.handle",
    "model": "daskstack.runtime.calls",
    "on": "daskstack.runtime.routing",
    "per_worker": "daskstack.runtime.worker_cache",
    "report": "daskstack.runtime.report",
    "run": "daskstack.runtime.jobs.handle",
}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'daskstack' has no attribute {name!r}")
    try:
        return getattr(import_module(_LAZY[name]), name)
    except ImportError:
        from daskstack.runtime.dask_internals import contract

        contract.require(contract.TASKS)
        raise
