"""The workers that a `with on(...)` block means, for a client's calls that are not tasks."""

from collections.abc import Mapping
from typing import Any

from daskstack.marks import Mark
from daskstack.runtime import on_blocks


def block_mark() -> Mark | None:
    return block.mark if (block := on_blocks.current()) else None


def scatter_groups(mark: Mark | None) -> list[str] | None:
    """None leaves data on the default group. A mark with a fallback must not wait for its first choice."""
    return list(mark.groups) if mark and mark.groups and not mark.fallback else None


def workers_of(mark: Mark, workers: Mapping[str, Any]) -> dict[str, Any]:
    """Of the workers in `scheduler_info`, those that may run the mark's tasks."""

    def may_run(worker: Mapping[str, Any]) -> bool:
        group = str(worker["name"]).rpartition("-worker-")[0]
        has_enough = all(worker["resources"].get(name, 0) >= amount for name, amount in mark.resources)
        return has_enough and (not mark.groups or group in (*mark.groups, *mark.fallback))

    return {address: worker for address, worker in workers.items() if may_run(worker)}
