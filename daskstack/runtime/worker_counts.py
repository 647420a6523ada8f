"""From cores, memory and GPUs to a number of workers. Pure."""

import math
from collections.abc import Mapping
from datetime import timedelta

from dask.utils import parse_timedelta

from daskstack.errors import ScaleError, suggest
from daskstack.marks import Mark
from daskstack.protocol.constants import MOST_WORKERS
from daskstack.protocol.resources import read_amount, read_size, shown
from daskstack.protocol.units import Shape

Memory = str | float


def pick_group(shapes: Mapping[str, Shape], name: str | None, *, needs_gpus: bool = False) -> Shape:
    """The group named, or else the default one. For GPUs, the smallest group that has any."""
    if name is not None:
        if not isinstance(name, str):
            raise ScaleError(f"group={shown(name)} is not the name of one group: {', '.join(shapes)}.")
        if name not in shapes:
            raise ScaleError(f"This model has no group {name!r}. {suggest(name, shapes)}")
        return shapes[name]
    candidates = [shape for shape in shapes.values() if shape.gpus or not needs_gpus]
    if not candidates:
        raise ScaleError(f"None of this model's groups has GPUs: {', '.join(shapes)}.")
    return min(candidates, key=lambda shape: (not shape.default, shape.size))


def group_for(shapes: Mapping[str, Shape], mark: Mark) -> str:
    """The group that grows first for the mark's tasks."""
    if mark.groups:
        return mark.groups[0]
    for shape in sorted(shapes.values(), key=lambda one: (not one.default, one.size, one.name)):
        if shape.max and all(shape.resources.get(name, 0) >= amount for name, amount in mark.resources):
            return shape.name
    raise ScaleError(f"No group of this model can run {mark}. Ask for less, or add a group.")


def whole_number(count: object) -> int:
    amount = None if isinstance(count, str | bool) else read_amount(count, float)
    if not amount or amount % 1 or amount > MOST_WORKERS:
        raise ScaleError(
            f"Cannot reserve {shown(count)} workers. Give a whole number from 1 to the group's max."
        )
    return int(amount)


def seconds_in(timeout: object) -> float | None:
    if timeout is None or timeout == math.inf:
        return None
    seconds = read_amount(
        timeout.total_seconds() if isinstance(timeout, timedelta) else timeout, parse_timedelta
    )
    if seconds is None:
        raise ScaleError(f'timeout={shown(timeout)} is not a time. Write it like 600 or "10m".')
    return seconds


def workers_for(
    shape: Shape,
    count: float | None,
    cores: float | None = None,
    memory: Memory | None = None,
    gpus: float | None = None,
) -> int | None:
    """The fewest workers that give at least all that is asked. None if nothing is."""
    return max(
        (math.ceil(one - 1e-9) for one in _in_workers(shape, count, cores, memory, gpus)), default=None
    )


def workers_within(
    shape: Shape, count: float | None, cores: float | None, memory: Memory | None
) -> int | None:
    """The most workers that stay within every limit given."""
    return min(
        (math.floor(one + 1e-9) for one in _in_workers(shape, count, cores, memory, None)), default=None
    )


def check_range(shape: Shape, floor: int, ceiling: int) -> None:
    if max(floor, ceiling) > shape.max:
        raise ScaleError(
            f"That takes {max(floor, ceiling):.10g} workers, and the max of {shape.name!r} is {shape.max}. "
            "Ask for less, or raise max in the stack file and run `daskstack up`."
        )
    if floor > ceiling:
        raise ScaleError(f"The minimum ({floor} workers) is above the maximum ({ceiling}).")
    if floor * shape.processes > MOST_WORKERS:
        raise ScaleError(
            f"That takes {floor * shape.processes:,} Dask workers, and a model may have {MOST_WORKERS:,}. "
            "Use fewer and larger workers, or split the work between models."
        )


def spread(shapes: Mapping[str, Shape], expected: Mapping[str, int], total: int) -> dict[str, int]:
    """Per group, the workers to wait for: those expected anyway, and the rest from the default group."""
    default = pick_group(shapes, None)
    counts, missing = {}, workers_for(default, total) or 0
    for name in sorted(expected, key=lambda name: name != default.name):
        counts[name] = min(expected[name], missing)
        missing -= counts[name]
    counts[default.name] += missing
    check_range(default, counts[default.name], default.max)
    return {name: count for name, count in counts.items() if count}


def _in_workers(
    shape: Shape, count: float | None, cores: float | None, memory: Memory | None, gpus: float | None
) -> list[float]:
    if gpus is not None and not shape.gpus:
        raise ScaleError(f"The group {shape.name!r} has no GPUs.")
    size = read_size(memory) if isinstance(memory, str) else memory
    if size is None and memory is not None:
        raise ScaleError(f"{shown(memory)} is not a size. Write it like '1 TB' or '512 GiB'.")
    workers = []
    for asked, each in ((count, 1), (cores, shape.cores), (size, shape.memory), (gpus, shape.gpus)):
        if asked is None:
            continue
        amount = None if isinstance(asked, str) else read_amount(asked, float)
        if amount is None or amount / each == math.inf:
            raise ScaleError(f"{shown(asked)} is not an amount. Give a number, zero or above.")
        workers.append(amount / each)
    return workers
