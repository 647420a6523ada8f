"""Reading the log files of a local stack's processes."""

import asyncio
import contextlib
from collections import deque
from pathlib import Path

from daskstack.host.stack_folder import CONTROLLER, StackFolder, read_recipes
from daskstack.operations.backend import LogQuery, Show
from daskstack.protocol.units import Declaration

_POLL_SECONDS = 0.25


async def read(folder: StackFolder, query: LogQuery, show: Show) -> None:
    positions: dict[Path, int] = {}
    tail: int | None = query.tail
    while True:
        for log in sorted(
            log for unit in _units(folder, query) for log in (folder.logs / unit).glob("*.log")
        ):
            with contextlib.suppress(FileNotFoundError), log.open("rb") as file:
                file.seek(positions.get(log, 0))
                for line in deque(file, maxlen=tail):
                    show(log.stem, line.decode(errors="replace").rstrip("\n"))
                positions[log] = file.tell()
        if not query.follow:
            return
        tail = None
        await asyncio.sleep(_POLL_SECONDS)


def _units(folder: StackFolder, query: LogQuery) -> list[str]:
    if query.model is None:
        return [CONTROLLER]
    units = []
    for name, recipe in read_recipes(folder.units).items():
        declaration = Declaration.from_json(recipe.declaration)
        group = declaration.shape and declaration.shape.name
        if declaration.model == query.model and query.group in (None, group):
            units.append(name)
    return units
