"""A stack's usage as text and as JSON. Pure."""

import time
from collections.abc import Callable, Sequence
from dataclasses import asdict
from typing import Any

from daskstack.errors import count, printable
from daskstack.protocol.usage import HOUR
from daskstack.protocol.usage_report import Amount, GroupUsage, Row, UsageReport, View, format_memory
from daskstack.runtime.tables import text_table

MOST_ROWS = 30
_MOST_MODELS = 3


def document(report: UsageReport, env: str, by: View) -> dict[str, Any]:
    """What `usage --json` prints."""
    return {
        "env": env,
        "by": by,
        "since": _stamp(report.since, "%Y-%m-%dT%H:%M:%SZ"),
        "until": _stamp(report.until, "%Y-%m-%dT%H:%M:%SZ"),
        "rows": [{"kind": row.kind, **_names(row, by), **_figures(row)} for row in report.rows],
        "total": _figures(report.total),
        "groups": list(map(_group_figures, report.groups)),
        "advice": list(map(asdict, report.advice)),
    }


def render(report: UsageReport, env: str, by: View, *, everything: bool = False) -> str:
    title = f"{env}: usage since {_stamp(report.since, '%Y-%m-%d %H:%M UTC')}"
    parts = [title, _table(report, by, everything) if report.rows else "Nothing has run in that time."]
    if by == "model" and report.groups:
        parts.append(_group_table(report.groups))
    if report.advice:
        lines = (f"  {one.model}: {one.text}. Set {one.key} to {one.value}." for one in report.advice)
        parts.append("\n".join(["Advice", *lines]))
    if (total := report.total.amount).usd is not None:
        gaps = " + marks time without a price." if total.unpriced_seconds else ""
        parts.append(f"Dollars are each pod's share of its node, without nodes' empty room.{gaps}")
    return printable("\n\n".join(parts))


def _table(report: UsageReport, by: View, everything: bool) -> str:
    total = report.total
    own = [row for row in report.rows if row.kind == by]
    if by != "model" and not everything and len(own) > MOST_ROWS + 1:
        own[MOST_ROWS:] = [_together(own[MOST_ROWS:], by)]
    rows = [*own, *(row for row in report.rows if row.kind != by), total]
    columns: dict[str, Callable[[Row], str]] = {by.upper(): lambda row: row.key or f"({row.kind})"}
    if by == "job":
        columns |= {"NAME": lambda row: row.name, "USER": lambda row: row.user}
    if by != "model":
        columns["MODELS"] = lambda row: _models(row.models)
    columns["WORKER-HOURS"] = lambda row: _hours(row.amount.worker_seconds)
    if by == "model":
        columns["OF THEM IDLE"] = lambda row: _hours((row.idle or Amount()).worker_seconds)
    if total.amount.gpu_seconds:
        columns["GPU-HOURS"] = lambda row: _hours(row.amount.gpu_seconds)
    if total.amount.usd is not None:
        columns["DOLLARS"] = lambda row: _dollars(row.amount)
        if by == "model":
            columns["IDLE DOLLARS"] = lambda row: _dollars(row.idle or Amount())
    columns["PEAK MEMORY"] = lambda row: format_memory(row.peak_memory) if row.peak_memory else "-"
    shown = (row for row in rows if row.kind != "schedulers" or row.amount.usd or row.amount.gpu_seconds)
    return text_table([list(columns), *([cell(row) for cell in columns.values()] for row in shown)])


def _group_table(groups: Sequence[GroupUsage]) -> str:
    rows = [("MODEL", "GROUP", "WORKER-HOURS", "PEAK MEMORY", "PEAK CORES")]
    for one in groups:
        peak = "ran out" if one.ran_out_of_memory else one.peak_memory and format_memory(one.peak_memory)
        memory = f"{peak or '-'} of {format_memory(one.memory)}"
        cores = f"{f'{one.peak_cores:.1f}' if one.peak_cores else '-'} of {one.cores:g}"
        rows.append((one.model, one.group, _hours(one.worker_seconds), memory, cores))
    return text_table(rows)


def _together(rows: Sequence[Row], by: View) -> Row:
    rest = Row(f"{len(rows):,} more {by}s: --all", peak_memory=max(row.peak_memory for row in rows))
    for row in rows:
        rest.amount.add(row.amount)
    return rest


def _names(row: Row, by: View) -> dict[str, Any]:
    """Every row has the view's key, so that a reader need not tell the kinds apart."""
    key = row.key or f"({row.kind})"
    if by == "job":
        return {"job": key, "name": row.name, "user": row.user, "models": row.models}
    return {"user": key, "models": row.models} if by == "user" else {"model": key}


def _figures(row: Row) -> dict[str, Any]:
    amount, idle = row.amount, row.idle or Amount(usd=None if row.amount.usd is None else 0)
    return {
        "worker_hours": _in_hours(amount.worker_seconds),
        "gpu_hours": _in_hours(amount.gpu_seconds),
        "usd": None if amount.usd is None else round(amount.usd, 8),
        "unpriced_hours": _in_hours(amount.unpriced_seconds),
        "idle_worker_hours": _in_hours(idle.worker_seconds),
        "idle_gpu_hours": _in_hours(idle.gpu_seconds),
        "idle_usd": None if idle.usd is None else round(idle.usd, 8),
        "peak_memory_bytes": row.peak_memory or None,
    }


def _group_figures(group: GroupUsage) -> dict[str, Any]:
    return {
        "model": group.model,
        "group": group.group,
        "cpu": group.cores,
        "memory_bytes": group.memory,
        "gpus": group.gpus,
        "worker_hours": _in_hours(group.worker_seconds),
        "peak_memory_bytes": group.peak_memory or None,
        "peak_cores": group.peak_cores or None,
        "ran_out_of_memory": group.ran_out_of_memory,
    }


def _in_hours(seconds: float) -> float:
    return round(seconds / HOUR, 8)


def _hours(seconds: float) -> str:
    """With more places for little time, so that a first small job does not read as nothing."""
    hours = seconds / HOUR
    if 0 < hours < 0.0001:
        return "<0.0001"
    return f"{hours:,.{2 if hours >= 0.1 else 4}f}" if seconds else "0"


def _dollars(amount: Amount) -> str:
    if amount.usd is None:
        return "?" if amount.unpriced_seconds else "0"
    return f"{amount.usd:,.2f}{'+' if amount.unpriced_seconds else ''}"


def _models(names: Sequence[str]) -> str:
    return ", ".join(names) if len(names) <= _MOST_MODELS else count(len(names), "model")


def _stamp(seconds: float, layout: str) -> str:
    return time.strftime(layout, time.gmtime(seconds))
