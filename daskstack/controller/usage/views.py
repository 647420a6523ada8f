"""Usage by model, job or user, and by group. Each view divides the same total. Pure."""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from daskstack.controller.usage.days import Cell, Day
from daskstack.controller.usage.lives import JOB_PODS, SCHEDULERS
from daskstack.protocol.identity import Identity
from daskstack.protocol.usage import Size
from daskstack.protocol.usage_report import Amount, GroupUsage, Row, View

# Less than this is what rounding leaves.
_TRACE_SECONDS = 1e-6


def cells_since(days: Iterable[Day], since: float) -> Iterator[tuple[Day, Cell]]:
    """With the hour or day in which `since` lies."""
    for day in days:
        first = since - day.grain
        yield from ((day, cell) for cell in day.cells.values() if cell.start > first)


def rows(cells: Iterable[tuple[Day, Cell]], by: View) -> tuple[list[Row], Row]:
    """The rows, of which the dearest comes first, and their total."""
    found: dict[str, Row] = {}
    total, idle, schedulers = Row("total"), Row("idle"), Row("schedulers")
    for day, cell in cells:
        if cell.seconds < _TRACE_SECONDS:
            continue
        whole, claimed = _amount(cell), cell.claimed_seconds
        idle_part = max(1 - claimed / cell.seconds, 0) if _is_of_workers(cell) else 0
        _add(total, whole, idle_part, cell.peak.memory)
        if by == "model":
            if day.model not in found:
                found[day.model] = Row("model", day.model)
            _add(found[day.model], whole, idle_part, cell.peak.memory)
        elif cell.size.group == SCHEDULERS:
            schedulers.amount.add(whole)
        else:
            for share in cell.shares.values():
                row = _row_of(found, by, day.jobs[share.job], day.model)
                row.amount.add(whole, share.seconds / max(claimed, cell.seconds))
                row.peak_memory = max(row.peak_memory, share.memory)
            idle.amount.add(whole, idle_part)
    idle.idle = replace(idle.amount)
    listed = sorted(found.values(), key=_dearest_first)
    return listed + [row for row in (idle, schedulers) if row.amount != Amount()], total


def groups(cells: Iterable[tuple[Day, Cell]]) -> dict[tuple[str, Size], GroupUsage]:
    """By model and size."""
    found: dict[tuple[str, Size], GroupUsage] = {}
    for day, cell in cells:
        if not _is_of_workers(cell):
            continue
        size, peak = cell.size, cell.peak
        if (group := found.get((day.model, size))) is None:
            group = GroupUsage(day.model, size.group, size.cores, size.memory, size.gpus)
            found[day.model, size] = group
        group.worker_seconds += cell.seconds
        # Without a peak the time is no evidence, as under a scheduler of an earlier release.
        group.busy_seconds += min(cell.claimed_seconds, cell.seconds) if peak.memory else 0
        group.peak_memory = max(group.peak_memory, peak.memory)
        group.peak_cores = max(group.peak_cores, peak.cores)
        group.asked_memory = max(group.asked_memory, peak.asked_memory)
        group.ran_out_of_memory |= cell.ran_out
    return found


def _is_of_workers(cell: Cell) -> bool:
    return cell.size.group not in (SCHEDULERS, JOB_PODS)


def _amount(cell: Cell) -> Amount:
    unpriced = cell.seconds - cell.priced_seconds
    return Amount(
        worker_seconds=cell.seconds if _is_of_workers(cell) else 0,
        gpu_seconds=cell.seconds * cell.size.gpus,
        usd=cell.usd if cell.priced_seconds > _TRACE_SECONDS else None,
        unpriced_seconds=unpriced if unpriced > _TRACE_SECONDS else 0,
    )


def _add(row: Row, whole: Amount, idle_part: float, memory: int) -> None:
    row.amount.add(whole)
    row.peak_memory = max(row.peak_memory, memory)
    if idle_part:
        row.idle = row.idle or Amount()
        row.idle.add(whole, idle_part)


def _row_of(found: dict[str, Row], by: View, who: Identity, model: str) -> Row:
    key = who.job if by == "job" else who.user
    if (row := found.get(key)) is None:
        row = found[key] = Row(by, key, name=who.script if by == "job" else "", user=who.user)
    if model not in row.models:
        row.models = sorted([*row.models, model])
    return row


def _dearest_first(row: Row) -> tuple[float, float, float, str]:
    return -(row.amount.usd or 0), -row.amount.gpu_seconds, -row.amount.worker_seconds, row.key
