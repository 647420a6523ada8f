"""Where Dask knows which client a graph, a request or an event belongs to."""

import logging
from collections.abc import Callable, Iterable
from typing import Any

from distributed import Scheduler, Worker
from distributed.comm.core import Comm

from daskstack.protocol.jobs import CLIENT_LABEL

logger = logging.getLogger("distributed.daskstack")


def watch_graphs(scheduler: Scheduler, submitted: Callable[[str, Any, Iterable[Any]], None]) -> None:
    """`submitted` gets the client, the submitting task, of which plugins are not told, and the keys."""
    patched: Any = scheduler
    create = patched._create_taskstate_from_graph

    def create_and_tell(**graph: Any) -> Any:
        keys = [*graph["dsk"], *graph["keys"]]  # Dask may empty the graph as it reads it
        result = create(**graph)
        submitted(graph["client"], graph["submitting_task"], keys)
        return result

    patched._create_taskstate_from_graph = create_and_tell


def divert_events(scheduler: Scheduler, diverted: str, hear: Callable[[str, Any], None]) -> None:
    """`hear` gets each worker's event of one topic, which Dask would store and send to every subscriber."""
    log_event = scheduler.stream_handlers["log-event"]

    def log_or_divert(**event: Any) -> None:
        if event["topic"] != diverted:
            log_event(**event)
            return
        try:
            hear(event["worker"], event["msg"])
        except Exception:
            # An error here would end the worker's connection.
            logger.exception("An event of %s was not understood", diverted)

    scheduler.stream_handlers["log-event"] = log_or_divert


def is_subscribed(scheduler: Scheduler, client: str, topic: str) -> bool:
    known = scheduler._broker._topics.get(topic)
    return known is not None and client in known.subscribers


def batches_sent(scheduler: Scheduler, client: str) -> int:
    """Stands still while the client does not read."""
    stream = scheduler.client_comms.get(client)
    return stream.batch_count if stream is not None else 0


def client_behind(comm: Comm) -> str | None:
    """None for a worker's client, and for one of an older release."""
    client: str | None = comm.remote_info.get(CLIENT_LABEL)
    return client


def heartbeat_seconds(worker: Worker) -> float:
    return float(worker.periodic_callbacks["heartbeat"].callback_time) / 1000
