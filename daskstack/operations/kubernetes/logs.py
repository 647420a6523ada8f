"""Reading the logs of a stack's pods."""

import asyncio
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from daskstack.loops import cancel
from daskstack.operations.backend import LogQuery, Show
from daskstack.operations.kubernetes.namespace import Log, Namespace, through_outages
from daskstack.operations.log_order import Line, in_order
from daskstack.plan.kubernetes.kinds import POD
from daskstack.plan.kubernetes.names import label_value
from daskstack.protocol.constants import CONTAINER, GROUP_LABEL, MODEL_LABEL, ROLE_LABEL
from daskstack.protocol.units import UnitKind

_POLL_SECONDS = 1
_FLUSHES_PER_POLL = 4
_MOST_AT_ONCE = 16


async def read(namespace: Namespace, query: LogQuery, show: Show) -> None:
    names = {MODEL_LABEL: query.model, GROUP_LABEL: query.group}
    labels = {key: label_value(name) for key, name in names.items() if name} or {
        ROLE_LABEL: UnitKind.CONTROLLER.value
    }
    # By pod and number of restarts.
    logs: dict[tuple[str, int], Log] = {}
    readers: dict[tuple[str, int], asyncio.Task[None]] = {}
    # What has been read and not yet shown, by its source.
    unshown: defaultdict[str, list[Line]] = defaultdict(list)
    at_once = asyncio.Semaphore(_MOST_AT_ONCE)

    async def copy(log: Log, suffix: str = "", **options: Any) -> None:
        async for line in log.read(**options):
            unshown[line.source + suffix].append(line._replace(source=line.source + suffix))

    async def copy_so_far(log: Log, suffix: str = "", **options: Any) -> None:
        async with at_once:
            await copy(log, suffix, **options)

    def flush() -> None:
        batch = [unshown.pop(source) for source in sorted(unshown)]
        for line in in_order(batch):
            show(line)

    tail = query.tail
    pods = await namespace.find(POD, labels)
    try:
        while True:
            containers, earlier = list(_started_containers(pods)), []
            for name, container in containers:
                if (key := (name, restarts := container["restartCount"])) in logs:
                    continue
                if restarts and "waiting" not in container["state"] and (name, restarts - 1) not in logs:
                    crashed = Log(namespace, name, tail, query.since)
                    earlier.append(copy_so_far(crashed, " (crashed)", previous="true"))
                logs[key] = Log(namespace, name, tail, query.since)
                earlier.append(copy_so_far(logs[key]))
            # A stream does not say when it has caught up, so what is there already is read apart.
            await asyncio.gather(*earlier)
            flush()
            if not query.follow:
                return
            for name, container in containers:
                key = name, container["restartCount"]
                # Only a stream that broke is read again.
                if key not in readers or (readers[key].done() and "running" in container["state"]):
                    readers[key] = asyncio.create_task(copy(logs[key], follow=True))
            tail = None  # whatever starts from now on is shown whole
            for _ in range(_FLUSHES_PER_POLL):
                await asyncio.sleep(_POLL_SECONDS / _FLUSHES_PER_POLL)
                flush()
            for reader in readers.values():
                if reader.done():
                    reader.result()  # raises if the reader was refused
            pods = await through_outages(namespace.find, POD, labels)
    finally:
        await cancel(*readers.values())


def _started_containers(pods: list[dict[str, Any]]) -> Iterator[tuple[str, dict[str, Any]]]:
    for pod in pods:
        for container in pod["status"].get("containerStatuses", []):
            has_run = "waiting" not in container["state"] or container.get("lastState")
            if container["name"] == CONTAINER and has_run:
                yield pod["metadata"]["name"], container
