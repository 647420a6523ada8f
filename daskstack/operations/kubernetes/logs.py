"""Reading the logs of a stack's pods."""

import asyncio
from collections.abc import Iterator
from typing import Any

from daskstack.operations.backend import LogQuery, Show
from daskstack.operations.kubernetes.namespace import Log, Namespace, through_outages
from daskstack.plan.kubernetes.kinds import POD
from daskstack.plan.kubernetes.names import label_value
from daskstack.protocol.constants import CONTAINER, GROUP_LABEL, MODEL_LABEL, ROLE_LABEL
from daskstack.protocol.units import UnitKind

_POLL_SECONDS = 1


async def read(namespace: Namespace, query: LogQuery, show: Show) -> None:
    names = {MODEL_LABEL: query.model, GROUP_LABEL: query.group}
    labels = {key: label_value(name) for key, name in names.items() if name} or {
        ROLE_LABEL: UnitKind.CONTROLLER.value
    }
    # By pod and number of restarts.
    logs: dict[tuple[str, int], Log] = {}
    readers: dict[tuple[str, int], asyncio.Task[None]] = {}

    async def copy(log: Log, source: str, **options: Any) -> None:
        async for line in log.read(**options):
            show(source, line)

    tail: int | None = query.tail
    pods = await namespace.find(POD, labels)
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
        for reader in readers.values():
            if reader.done():
                reader.result()  # raises if the reader was refused
        pods = await through_outages(namespace.find, POD, labels)


def _started_containers(pods: list[dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    for pod in pods:
        for container in pod["status"].get("containerStatuses", []):
            has_run = "waiting" not in container["state"] or container.get("lastState")
            if container["name"] == CONTAINER and has_run:
                yield pod["metadata"]["name"], container
