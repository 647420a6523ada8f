"""The stack's figures in Prometheus' text format, on a port of their own."""

import asyncio
import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from daskstack.protocol.channel import CONNECT_SECONDS
from daskstack.protocol.reports import ModelStatus

# Name, type, help, and the field of GroupStatus.
_GROUP_METRICS = (
    ("daskstack_demand_workers", "gauge", "Workers that the group's work calls for.", "demand"),
    ("daskstack_wanted_workers", "gauge", "Workers that the group should have.", "wanted"),
    ("daskstack_starting_workers", "gauge", "Workers that have yet to join.", "starting"),
    ("daskstack_queued_workers", "gauge", "Workers that wait for room in their pool.", "queued"),
    ("daskstack_running_workers", "gauge", "Workers that take work.", "running"),
    ("daskstack_blocked_workers", "gauge", "Workers that have joined and cannot take work.", "blocked"),
    ("daskstack_draining_workers", "gauge", "Workers that are being drained.", "draining"),
    ("daskstack_waiting_tasks", "gauge", "Ready tasks that have not started.", "waiting_tasks"),
    (
        "daskstack_worker_start_seconds",
        "gauge",
        "Recent time from wanting a worker to having it.",
        "start_seconds",
    ),
    ("daskstack_drains_total", "counter", "Drains completed since the scheduler started.", "drains"),
    (
        "daskstack_worker_seconds_total",
        "counter",
        "Time that the group's workers have existed.",
        "worker_seconds",
    ),
)


@dataclass(frozen=True)
class Metric:
    name: str
    kind: str
    meaning: str
    labels: tuple[str, ...]
    # By a tuple of the labels' values.
    samples: Mapping[Any, float]


def of_models(models: Mapping[str, ModelStatus]) -> Iterator[Metric]:
    awake = {(name,): int(one.state != "asleep") for name, one in models.items()}
    yield Metric("daskstack_model_awake", "gauge", "Whether the model has a scheduler.", ("model",), awake)
    silent = {(name,): int(one.state == "unresponsive") for name, one in models.items()}
    meaning = "Whether the model's scheduler runs and does not answer."
    yield Metric("daskstack_scheduler_unresponsive", "gauge", meaning, ("model",), silent)
    groups = {(name, group): one for name, model in models.items() for group, one in model.groups.items()}
    for name, kind, meaning, figure in _GROUP_METRICS:
        samples = {labels: getattr(one, figure) for labels, one in groups.items()}
        yield Metric(name, kind, meaning, ("model", "group"), samples)


def of_certificate(expiry: float) -> Metric:
    meaning = "When the stack's certificates expire, or 0 if they have."
    return Metric("daskstack_certificate_expiry_timestamp_seconds", "gauge", meaning, (), {(): expiry})


def render(metrics: Iterable[Metric]) -> str:
    """Labels need no escaping: the spec allows no quote, backslash or line break in a name."""
    lines = []
    for metric in metrics:
        lines += [f"# HELP {metric.name} {metric.meaning}", f"# TYPE {metric.name} {metric.kind}"]
        for values, figure in metric.samples.items():
            labels = ",".join(f'{key}="{value}"' for key, value in zip(metric.labels, values, strict=True))
            lines.append(f"{metric.name}{{{labels}}} {figure}" if labels else f"{metric.name} {figure}")
    return "\n".join(lines) + "\n"


async def serve(host: str | None, port: int, collect: Callable[[], Iterable[Metric]]) -> asyncio.Server:
    async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        malformed = (OSError, EOFError, asyncio.LimitOverrunError, asyncio.TimeoutError)
        with contextlib.closing(writer), contextlib.suppress(*malformed):
            request = await asyncio.wait_for(reader.readuntil(b"\r\n\r\n"), CONNECT_SECONDS)
            is_scrape = request.startswith(b"GET /metrics")
            body = render(collect()).encode() if is_scrape else b""
            head = f"HTTP/1.1 {'200 OK' if is_scrape else '404 Not Found'}\r\nContent-Length: {len(body)}\r\n"
            writer.write(
                f"{head}Content-Type: text/plain; version=0.0.4\r\nConnection: close\r\n\r\n".encode() + body
            )
            await asyncio.wait_for(writer.drain(), CONNECT_SECONDS)

    return await asyncio.start_server(answer, host, port)
