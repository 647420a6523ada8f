"""Advice on a group's size, from what its workers have used. Pure."""

import math
from collections.abc import Iterator, Sequence

from daskstack.errors import count
from daskstack.protocol.quantities import GIB
from daskstack.protocol.usage_report import Advice, GroupUsage, format_memory

# Advice draws on this many days, whatever period is shown, so that a quiet day hides no heavy one.
EVIDENCE_DAYS = 30
# A group is not told to shrink before its workers have run tasks for this long at its present size.
LEAST_BUSY_SECONDS = 300
# Dask spills to disk from 60% of a worker's memory, and pauses it at 80%.
_MEMORY_AIM, _MEMORY_TIGHT = 0.55, 0.8
_CORES_AIM = 0.8
# A smaller saving is not worth a change.
_WORTH_SHRINKING = 0.65


def advise(present: GroupUsage, earlier: Sequence[GroupUsage] = ()) -> Iterator[Advice]:
    """`earlier` is what the same group used at its other sizes."""
    group, memory = present, format_memory(present.memory)

    def advice(finding: str, key: str, value: str) -> Advice:
        path = f"models.{group.model}.groups.{group.group}.{key}"
        return Advice(group.model, group.group, path, value, f"`{group.group}` {finding}")

    if group.ran_out_of_memory:
        yield advice(f"ran out of memory at {memory}", "memory", format_memory(_rounded(2 * group.memory)))
        return
    enough = _rounded(max(group.peak_memory / _MEMORY_AIM, group.asked_memory))
    if group.peak_memory >= _MEMORY_TIGHT * group.memory:
        finding = f"used {format_memory(group.peak_memory)} of {memory}, where Dask pauses a worker"
        yield advice(finding, "memory", format_memory(enough))
        return
    if group.busy_seconds < LEAST_BUSY_SECONDS or not group.peak_memory:
        return
    # What it needed at another size, it may need again.
    needed = (2 * one.memory if one.ran_out_of_memory else one.peak_memory / _MEMORY_AIM for one in earlier)
    enough = max(enough, _rounded(max(needed, default=0)))
    if enough <= _WORTH_SHRINKING * group.memory:
        finding = f"never used over {format_memory(group.peak_memory)} of {memory}"
        yield advice(finding, "memory", format_memory(enough))
    cores = math.ceil(group.peak_cores / _CORES_AIM)
    if 0 < cores <= _WORTH_SHRINKING * group.cores:
        peak = math.ceil(round(group.peak_cores * 10, 6)) / 10
        yield advice(f"never used over {peak:g} of {count(group.cores, 'core')}", "cpu", str(cores))


def _rounded(size: float) -> int:
    """Up to a size that somebody would write."""
    step = GIB if size <= 16 * GIB else 4 * GIB if size <= 128 * GIB else 16 * GIB
    return max(math.ceil(size / step), 1) * step
