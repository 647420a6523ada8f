"""Reading the log files of a local stack's processes."""

import asyncio
import contextlib
import os
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from daskstack.host.stack_folder import CONTROLLER, StackFolder, read_recipes
from daskstack.operations.backend import LogQuery, Show
from daskstack.operations.log_order import Line, dated, in_order, stamped
from daskstack.protocol.units import Declaration

_POLL_SECONDS = 0.25


async def read(folder: StackFolder, query: LogQuery, show: Show) -> None:
    positions: dict[Path, int] = {}
    tail = query.tail
    while True:
        logs: list[deque[Line]] = []
        for log in sorted(
            log for unit in _units(folder, query) for log in (folder.logs / unit).glob("*.log")
        ):
            with contextlib.suppress(FileNotFoundError), log.open("rb") as file:
                file.seek(positions.get(log, 0))
                logs.append(deque(_lines(file, log.stem, query), maxlen=tail))
                positions[log] = file.tell()
        for line in in_order(logs):
            show(line)
        if not query.follow:
            return
        tail = None
        await asyncio.sleep(_POLL_SECONDS)


def _lines(file: BinaryIO, source: str, query: LogQuery) -> Iterator[Line]:
    whole = _whole_lines(file, query.follow)
    # Only a job's attempt has a dot in its name.
    if "." in source:
        return stamped(whole, source, query.since)
    texts = (line.decode(errors="replace").rstrip("\n") for line in whole)
    return dated(texts, source, os.fstat(file.fileno()).st_mtime, query.since)


def _whole_lines(file: BinaryIO, follow: bool) -> Iterator[bytes]:
    for line in file:
        if follow and not line.endswith(b"\n"):
            file.seek(-len(line), os.SEEK_CUR)  # the next look shows it whole
            return
        yield line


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
