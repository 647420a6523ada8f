"""Takes back a file of `upload_file`, which Dask would leave importable for ever."""

import contextlib
import importlib
import importlib.util
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from distributed import Scheduler, Worker
from distributed.diagnostics.plugin import SchedulerUploadFile, UploadFile


def filename_of(plugin: object) -> str | None:
    return plugin.filename if isinstance(plugin, SchedulerUploadFile | UploadFile) else None


async def withdraw(server: Scheduler | Worker, plugin: object, remaining: Iterable[Any]) -> None:
    """The latest of the `remaining` plugins with a file of that name takes its place."""
    if (filename := filename_of(plugin)) is None:
        return
    path = Path(server.local_directory, filename)
    latest = next((one for one in reversed(list(remaining)) if filename_of(one) == filename), None)
    if latest and path.exists() and path.read_bytes() == latest.data:
        return
    _unload(path)
    if latest:
        await server.upload_file(filename, latest.data, load=latest.load)


def _unload(path: Path) -> None:
    def is_inside(location: object) -> bool:
        return isinstance(location, str) and f"{location}/".startswith(f"{path}/")

    for name, module in list(sys.modules.items()):
        # Through __dict__, since a lazy module loads when it is asked for an attribute.
        with contextlib.suppress(AttributeError):
            if is_inside(object.__getattribute__(module, "__dict__").get("__file__")):
                del sys.modules[name]
    path.unlink(missing_ok=True)
    if path.suffix == ".py":
        Path(importlib.util.cache_from_source(str(path))).unlink(missing_ok=True)
    # While an archive's importers are still listed, since this is what makes them forget its contents.
    importlib.invalidate_caches()
    while str(path) in sys.path:
        sys.path.remove(str(path))
    for location in list(filter(is_inside, sys.path_importer_cache)):
        del sys.path_importer_cache[location]
