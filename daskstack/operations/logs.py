"""Reading the logs of a stack's pods, or of its local processes."""

import asyncio
import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from daskstack.host.stack_folder import CONTROLLER, Layout, Recipe
from daskstack.protocol.constants import CONTAINER, GROUP_LABEL, MODEL_LABEL, ROLE_LABEL, Declaration
from daskstack.runtime.transport.discovery import Outputs

# Takes a line's source, and the line.
Show = Callable[[str, str], None]

_POLL_SECONDS = 1


@dataclass(frozen=True)
class Query:
    """Without a model, the controller's log."""

    model: str | None
    group: str | None
    tail: int
    follow: bool


async def read(outputs: Outputs, query: Query, show: Show) -> None:
    if outputs.kubernetes:
        await _read_pods(outputs, query, show)
    else:
        await _read_files(Layout(Path(outputs.document["local"]["folder"])), query, show)


async def _read_pods(outputs: Outputs, query: Query, show: Show) -> None:
    from daskstack.operations.kubernetes.namespace import Log, Namespace, through_outages
    from daskstack.plan.kubernetes.names import label_value

    namespace = await Namespace.open(outputs)
    names = {MODEL_LABEL: query.model, GROUP_LABEL: query.group}
    labels = {key: label_value(name) for key, name in names.items() if name} or {ROLE_LABEL: "controller"}
    # By pod and number of restarts.
    logs: dict[tuple[str, int], Log] = {}
    readers: dict[tuple[str, int], asyncio.Task[None]] = {}

    async def copy(log: Log, source: str, **options: Any) -> None:
        async for line in log.read(**options):
            show(source, line)

    tail: int | None = query.tail
    pods = await namespace.find("pods", labels)
    while True:
        for name, container in _started_containers(pods):
            key = name, (restarts := container["restartCount"])
            if key not in logs:
                if restarts and "waiting" not in container["state"] and (name, restarts - 1) not in logs:
                    await copy(Log(namespace, name, tail), f"{name} (crashed)", previous="true")
                logs[key] = Log(namespace, name, tail)
            elif not (readers[key].done() and "running" in container["state"]):
                continue  # only a stream that broke is read again
            readers[key] = asyncio.create_task(copy(logs[key], name, follow=query.follow))
            if not query.follow:
                await readers[key]
        if not query.follow:
            return
        tail = None  # whatever starts from now on is shown whole
        await asyncio.sleep(_POLL_SECONDS)
        pods = await through_outages(namespace.find, "pods", labels)


def _started_containers(pods: list[dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    for pod in pods:
        for container in pod["status"].get("containerStatuses", []):
            has_run = "waiting" not in container["state"] or container.get("lastState")
            if container["name"] == CONTAINER and has_run:
                yield pod["metadata"]["name"], container


async def _read_files(layout: Layout, query: Query, show: Show) -> None:
    positions: dict[Path, int] = {}
    tail: int | None = query.tail
    while True:
        for log in sorted(
            log for unit in _units(layout, query) for log in (layout.logs / unit).glob("*.log")
        ):
            with contextlib.suppress(FileNotFoundError), log.open("rb") as file:
                file.seek(positions.get(log, 0))
                for line in deque(file, maxlen=tail):
                    show(log.stem, line.decode(errors="replace").rstrip("\n"))
                positions[log] = file.tell()
        if not query.follow:
            return
        tail = None
        await asyncio.sleep(_POLL_SECONDS / 4)


def _units(layout: Layout, query: Query) -> list[str]:
    if query.model is None:
        return [CONTROLLER]
    units = []
    for path in layout.units.glob("*.json"):
        declaration = Declaration.from_json(Recipe.read(path).declaration)
        group = declaration.shape and declaration.shape.name
        if declaration.model == query.model and query.group in (None, group):
            units.append(path.stem)
    return units
