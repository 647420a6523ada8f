"""Gives joblib's name `dask` to daskstack's backend, without importing joblib for a job that does not."""

import contextlib
import functools
import sys
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

from distributed import get_client

from daskstack.runtime.cluster import ModelHandle


@functools.cache
def install() -> None:
    if joblib := sys.modules.get("joblib"):
        _register(joblib)
    else:
        sys.meta_path.insert(0, _AfterImport())


class _AfterImport:
    def find_spec(self, name: str, path: Any, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != "joblib":
            return None
        others = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (one.find_spec(name, path, target) for one in others)), None)
        loader: Any = spec and spec.loader
        if execute := getattr(loader, "exec_module", None):

            def execute_and_register(module: ModuleType) -> None:
                execute(module)
                # A zip file has one loader for all its modules.
                if module.__name__ == name:
                    _register(module)

            loader.exec_module = execute_and_register
        return spec


def _register(joblib: ModuleType) -> None:
    # A user's own module may have that name.
    if hasattr(joblib, "register_parallel_backend"):
        joblib.register_parallel_backend("dask", _backend)


def _backend(**options: Any) -> Any:
    """Clients of other clusters keep joblib's own backend."""
    from daskstack.runtime.dask_internals.joblib_parts import stock_backend
    from daskstack.runtime.libraries.joblib_backend import backend_for

    client = options.get("client")
    if client is None and not options.get("scheduler_host"):
        with contextlib.suppress(ValueError):
            client = get_client()
    if client is not None and isinstance(client.cluster, ModelHandle):
        return backend_for(**options | {"client": client})
    return stock_backend(**options)
